"""Hold a reply to a grammar, through llguidance. Imported only when a request has one."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from serve_app.blocks import Constraint
from serve_app.engine.decoding.ending import EndingFinder
from serve_app.errors import GenerationFailed, InvalidRequest

_CACHED_GRAMMARS = 64
# Keys in any order make wide rows: an object with hundreds of them, or a union of many objects, passes the defaults.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000, step_max_items=2_000_000, step_lexer_fuel=4_000_000, initial_lexer_fuel=20_000_000
)


class GrammarMatcher:
    """Follows one reply through its grammar."""

    def __init__(self, matcher: LLMatcher, constraint: Constraint, grammars: "Grammars") -> None:
        self._matcher, self._constraint, self._grammars = matcher, constraint, grammars

    def accept(self, tokens: list[int]) -> int:
        """Take the longest valid beginning of `tokens`, of which only the last may be a stop token."""
        stops = bool(tokens) and tokens[-1] in self._grammars.stop_tokens
        body = tokens[:-1] if stops else tokens
        count = self._matcher.try_consume_tokens(body)
        _check(self._matcher)
        return count + (stops and count == len(body) and self._matcher.is_accepting())

    def best_allowed(self, logits: Tensor, avoid_blanks: bool) -> list[int]:
        """Take the likeliest token that fits, and any that the grammar then forces."""
        allowed = torch.from_numpy(np.unpackbits(self._mask(self._matcher), count=len(logits), bitorder="little"))
        blank = self._grammars.blank
        if avoid_blanks and allowed[~blank].any():
            allowed[blank] = 0
        token = int(logits.masked_fill(allowed == 0, -torch.inf).argmax())
        if token in self._grammars.stop_tokens:
            return [token]
        self._matcher.consume_token(token)
        forced = [token for token in self._matcher.compute_ff_tokens() if token not in self._grammars.stop_tokens]
        return [token, *forced[: self.accept(forced)]]

    def masks_along(self, draft: list[int]) -> np.ndarray:
        """What may come next, and after each token of the draft for as far as that fits: a bit for each token."""
        matcher, masks = self._matcher.deep_copy() if draft else self._matcher, []
        for token in [*draft, None]:
            masks.append(self._mask(matcher))
            if token is None or not masks[-1][token // 8] >> token % 8 & 1:
                break
            matcher.consume_token(token)
        return np.stack(masks)

    def _mask(self, matcher: LLMatcher) -> np.ndarray:
        mask = np.frombuffer(bytearray(matcher.compute_bitmask()), np.uint8)
        _check(matcher)
        overrides = dict.fromkeys(self._grammars.stop_tokens, matcher.is_accepting())
        overrides |= {} if self._constraint.signpost is None else {self._constraint.signpost: False}
        for token, allowed in overrides.items():
            mask[token // 8] = int(mask[token // 8]) & ~(1 << token % 8) | allowed << token % 8
        if not mask.any():
            raise GenerationFailed("The grammar could not be followed: no token fits it.")
        return mask

    @property
    def may_stop(self) -> bool:
        return self._matcher.is_accepting()

    def is_blank(self, token: int) -> bool:
        return bool(self._grammars.blank[token])

    def close_thought(self) -> list[int]:
        """Takes the token that ends a thought, if one is open."""
        closing = [] if self._constraint.end_thought is None else [self._constraint.end_thought]
        return closing[: self.accept(closing)]

    def shortest_ending(self, stop_token: int) -> list[int]:
        """Takes it, as far as one can be found."""
        ending = [*self._grammars.endings.find(self._matcher, self._constraint), stop_token]
        return ending[: self.accept(ending)]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GenerationFailed(f"The grammar could not be followed: {matcher.get_error().splitlines()[0]}")


class Grammars:
    """Compiles grammars, on the caller's thread."""

    def __init__(self, tokenizer_file: Path, vocabulary_size: int, stop_tokens: Sequence[int]) -> None:
        self.stop_tokens = frozenset(stop_tokens)
        described = tokenizer_file.read_text(encoding="utf-8-sig")
        self._tokenizer = LLTokenizer(described, n_vocab=vocabulary_size, eos_token=list(stop_tokens))
        pieces = [self._tokenizer.decode_bytes([token]) for token in range(vocabulary_size)]
        self.blank = torch.tensor([piece.isspace() for piece in pieces])
        self.endings = EndingFinder(self._tokenizer, pieces)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._lock = threading.Lock()

    def matcher(self, constraint: Constraint, produced: list[int]) -> GrammarMatcher:
        with self._lock:  # A matcher cannot be used from two threads at once.
            matcher = GrammarMatcher(self._compiled(constraint.grammar).deep_copy(), constraint, self)
        if matcher.accept(produced) < len(produced):
            raise GenerationFailed("The reply so far does not fit its grammar.")
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise InvalidRequest(f"The schema or grammar cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher
