"""Hold a reply to a grammar, through llguidance. Imported only when a request has one."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from serve_app.blocks import Constraint
from serve_app.engine.decoding.ending import EndingFinder
from serve_app.errors import GenerationFailed, InvalidRequest

_CACHED_GRAMMARS = 64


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

    def best_allowed(self, logits: Tensor, previous: int | None) -> list[int]:
        """Take the likeliest token that fits, and any that the grammar then forces."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        _check(self._matcher)
        allowed[list(self._grammars.stop_tokens)] = self._matcher.is_accepting()
        # Whitespace fits nearly everywhere and settles nothing, so repairs would pile it up.
        blank = self._grammars.blank
        if previous is not None and blank[previous] and allowed[~blank].any():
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

    def wind_up(self, stop_token: int) -> list[int]:
        """The model wants to stop too soon. Close its thought, so that it can answer, or else close its answer."""
        end_thought = self._constraint.end_thought
        if end_thought is not None and self.accept([end_thought]):
            return [end_thought]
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
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidRequest(f"The schema or grammar cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher
