"""Hold a reply to a grammar, through llguidance. Imported only when a request has one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from serve_app.engine.decoding.unfinished import Unfinished
from serve_app.errors import GenerationFailed, InvalidRequest
from serve_app.jobs import Constraint

Result = TypeVar("Result")
_LEXER_STATES = 250_000  # of about 1 KiB each
_DEEPEST_NESTING = 128


class _LexerFailed(Exception):
    pass


class GrammarMatcher:
    """Follows one reply through its grammar."""

    def __init__(self, constraint: Constraint, grammars: "Grammars") -> None:
        self._constraint = constraint
        self._grammars = grammars
        self._matcher = grammars.compile(constraint.grammar)
        self._taken: list[int] = []

    def accept(self, tokens: list[int]) -> int:
        """Take the longest valid beginning of `tokens`, of which only the last may be a stop token."""
        stops = bool(tokens) and tokens[-1] in self._grammars.stop_tokens
        body = tokens[:-1] if stops else tokens
        count = self._with_a_working_lexer(lambda: self._consume(body))
        self._taken += body[:count]
        if stops and count == len(body) and self.may_stop:
            return count + 1
        return count

    def best_allowed(self, logits: Tensor, avoid_blanks: bool) -> int:
        allowed = torch.from_numpy(self._allowed())
        blank = self._grammars.blank
        if avoid_blanks and allowed[~blank].any():
            allowed[blank] = 0
        return int(logits.masked_fill(allowed == 0, -torch.inf).argmax())

    def take_with_forced(self, token: int) -> list[int]:
        """Take an allowed token, and any that the grammar then forces."""
        if not self.accept([token]):
            raise GenerationFailed("The grammar refused a token that its mask allowed.")
        if token in self._grammars.stop_tokens:
            return [token]
        forced = [token for token in self._matcher.compute_ff_tokens() if token not in self._grammars.stop_tokens]
        return [token, *forced[: self.accept(forced)]]

    def masks_along(self, draft: list[int]) -> np.ndarray:
        """What may come next, and after each token of the draft for as far as that fits: a bit for each token."""
        return self._with_a_working_lexer(lambda: self._masks_along(draft))

    @property
    def may_stop(self) -> bool:
        return self._matcher.is_accepting()

    def allows(self, token: int) -> bool:
        if token in self._grammars.stop_tokens:
            return self.may_stop
        return bool(self._allowed()[token])

    def is_blank(self, token: int) -> bool:
        return bool(self._grammars.blank[token])

    def close_thought(self) -> list[int]:
        """Takes the token that ends a thought, if one is open."""
        if self._constraint.end_thought is None:
            return []
        closing = [self._constraint.end_thought]
        return closing[: self.accept(closing)]

    def close_what_is_open(self) -> list[int]:
        """Takes closing punctuation, if that alone completes the reply and leaves no value empty."""
        unfinished = self._unfinished()
        if unfinished.has_just_opened:
            return []
        brackets = list(self._grammars.closing_brackets)
        if self._constraint.end_call is not None:
            brackets.append(self._constraint.end_call)
        closing = self._closed_by([], brackets)
        # A client acts on a call unread, and half of a path or a command may do harm.
        if not closing and not unfinished.in_call:
            closing = self._closed_by(self._grammars.json_quote, brackets)
        return closing[: self.accept(closing)]

    def would_decide_a_call(self, token: int) -> bool:
        """Whether an allowed token would choose a tool, or something of an argument that the grammar leaves open."""
        unfinished = self._unfinished()
        if not unfinished.in_call and token != self._constraint.open_call:
            return False
        deciding = unfinished.deciding_part(token).lstrip()
        if not deciding:
            return False
        others = (self._grammars.pieces[each].lstrip() for each in np.flatnonzero(self._allowed()))
        is_forced = all(deciding.startswith(other) or other.startswith(deciding) for other in others)
        return not is_forced

    def _unfinished(self) -> Unfinished:
        return Unfinished(self._taken, self._grammars.pieces, self._constraint)

    def _closed_by(self, start: list[int], brackets: list[int]) -> list[int]:
        """Within a string brackets are only more text, so there this finds no end."""
        trial = self._matcher.deep_copy()
        closing = list(start)
        if trial.try_consume_tokens(start) < len(start):
            return []
        while not trial.is_accepting() and len(closing) < _DEEPEST_NESTING:
            fitting = [token for token in brackets if trial.validate_tokens([token])]
            if not fitting:
                return []
            trial.consume_token(fitting[0])
            closing.append(fitting[0])
        return closing if trial.is_accepting() else []

    def _allowed(self) -> np.ndarray:
        return np.unpackbits(self.masks_along([])[0], count=len(self._grammars.pieces), bitorder="little")

    def _masks_along(self, draft: list[int]) -> np.ndarray:
        matcher = self._matcher.deep_copy() if draft else self._matcher
        masks = []
        for token in [*draft, None]:
            masks.append(self._mask(matcher))
            if token is None or not _has_bit(masks[-1], token):
                break
            matcher.consume_token(token)
        return np.stack(masks)

    def _mask(self, matcher: LLMatcher) -> np.ndarray:
        mask = np.frombuffer(bytearray(matcher.compute_bitmask()), np.uint8)
        _check(matcher)
        may_stop = matcher.is_accepting()
        for token in self._grammars.stop_tokens:
            _set_bit(mask, token, may_stop)
        if not mask.any():
            raise GenerationFailed("The grammar could not be followed: no token fits it.")
        return mask

    def _consume(self, tokens: list[int]) -> int:
        count = self._matcher.try_consume_tokens(tokens)
        if count < len(tokens) and not self._matcher.is_stopped():
            self._matcher.compute_bitmask()  # A lexer that is full refuses every token, and says why only here.
        _check(self._matcher)
        return count

    def _with_a_working_lexer(self, work: Callable[[], Result]) -> Result:
        """A lexer keeps every state that a mask has tried. Some patterns fill it within 200 tokens."""
        try:
            return work()
        except _LexerFailed:
            written = sum(len(self._grammars.pieces[token]) for token in self._taken)
            self._matcher = self._grammars.compile(self._constraint.grammar, more_states=written)
            self._matcher.consume_tokens(self._taken)
        try:
            return work()
        except _LexerFailed as error:
            raise GenerationFailed(f"The grammar could not be followed: {error}") from None


def _has_bit(mask: np.ndarray, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return bool(mask[byte] & (1 << bit))


def _set_bit(mask: np.ndarray, token: int, value: bool) -> None:
    byte, bit = divmod(token, 8)
    others = int(mask[byte]) & ~(1 << bit)
    mask[byte] = others | (value << bit)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _LexerFailed(matcher.get_error().splitlines()[0])


class Grammars:
    """Compiles grammars, on the caller's thread."""

    def __init__(self, tokenizer_file: Path, vocabulary_size: int, stop_tokens: Sequence[int]) -> None:
        self.stop_tokens = frozenset(stop_tokens)
        described = tokenizer_file.read_text(encoding="utf-8-sig")
        self._tokenizer = LLTokenizer(described, n_vocab=vocabulary_size, eos_token=list(stop_tokens))
        self.pieces = [self._tokenizer.decode_bytes([token]) for token in range(vocabulary_size)]
        self.blank = torch.tensor([piece.isspace() for piece in self.pieces])
        self.closing_brackets = self._tokenizer.tokenize_bytes(b"}") + self._tokenizer.tokenize_bytes(b"]")
        self.json_quote = self._tokenizer.tokenize_bytes(b'"')

    def matcher(self, constraint: Constraint, produced: list[int]) -> GrammarMatcher:
        matcher = GrammarMatcher(constraint, self)
        if matcher.accept(produced) < len(produced):
            raise GenerationFailed("The reply so far does not fit its grammar.")
        return matcher

    def compile(self, grammar: str, more_states: int = 0) -> LLMatcher:
        """Anew for each reply, since the copies of a matcher share its lexer, and one reply could fill it for all."""
        limits = LLParserLimits(
            # Keys in any order make wide rows: an object with hundreds of them, or a union of many objects.
            max_items_in_row=50_000,
            step_max_items=2_000_000,
            step_lexer_fuel=4_000_000,
            # This must last until the first mask, which may never come. The ingress has bounded the compiling.
            initial_lexer_fuel=10**10,
            max_lexer_states=_LEXER_STATES + more_states,
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InvalidRequest(f"The schema or grammar cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher
