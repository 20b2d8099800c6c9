"""Find a short way to finish a reply that its grammar accepts.

A matcher says only what may come next, so this is a search: a greedy walk that closes whatever can be closed, and at
each narrow choice a trial of the alternatives, for as long as a fixed amount of work lasts.
"""

import string
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

from llguidance import LLMatcher, LLTokenizer

from serve_app.blocks import Constraint

_LONGEST_ENDING = 1024
_TRIAL_STEPS = 1500
_NARROW_CHOICE = 24
_FREE_CHOICE = 90  # nearly all of ASCII
_MAX_PATTERNS = 32
# In order of preference. Whitespace comes last because it is never progress.
_ASCII = '0"[{' + string.ascii_lowercase + string.digits + string.ascii_uppercase + string.punctuation + " \n\t\r"


class EndingFinder:
    def __init__(self, tokenizer: LLTokenizer, pieces: list[bytes]) -> None:
        self._tokenizer = tokenizer
        self.byte_tokens = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.sample_of = lru_cache(1024)(self._sample_of)

    def find(self, matcher: LLMatcher, constraint: Constraint) -> list[int]:
        """Valid tokens, which fall short of an ending only if none was found. `matcher` is left as it is."""
        tokens = [token for token in _Search(self, constraint).run(matcher) if token != constraint.signpost]
        merged = list(self._merged(tokens))
        return merged if matcher.validate_tokens(merged) == len(merged) else tokens

    def _sample_of(self, pattern: str) -> list[int]:
        matcher = LLMatcher(self._tokenizer, f"start: /{pattern}/", log_level=0)
        return [] if matcher.is_error() else _Search(self, Constraint("")).run(matcher)

    def _merged(self, tokens: list[int]) -> Iterator[int]:
        """The search goes byte by byte, which would use up the request's tokens."""
        for special, group in groupby(tokens, self._tokenizer.is_special_token):
            run = list(group)
            yield from run if special else self._tokenizer.tokenize_bytes(self._tokenizer.decode_bytes(run))


class _Search:
    def __init__(self, finder: EndingFinder, constraint: Constraint) -> None:
        def tokens_of(text: bytes) -> list[int]:
            return [finder.byte_tokens[byte] for byte in dict.fromkeys(text) if byte in finder.byte_tokens]

        signpost = [] if constraint.signpost is None else [constraint.signpost]
        self._closers = [*constraint.closers, *tokens_of(b'"}]')]
        self._connectors = [*signpost, *tokens_of(b":,")]
        self._alphanumeric = tokens_of((string.ascii_letters + string.digits).encode())
        self._blanks = tokens_of(b" \n\t\r")
        self._common = list(dict.fromkeys([*signpost, *constraint.closers, *tokens_of(_ASCII.encode())]))
        self._rare = tokens_of(bytes([*range(128, 256), *range(32)]))
        self._signpost = constraint.signpost
        self._sample_of, self._patterns = finder.sample_of, constraint.patterns[:_MAX_PATTERNS]
        self._steps = 0

    def run(self, matcher: LLMatcher) -> list[int]:
        best, finished = self._walk(matcher.deep_copy(), _LONGEST_ENDING)
        state, index, self._steps = matcher.deep_copy(), 0, 0
        while index < len(best) and self._steps < _TRIAL_STEPS:
            options = [token for token in self._allowed(state) if token not in (best[index], *self._blanks)]
            for option in options if len(options) < _NARROW_CHOICE else []:
                rest, ends = self._walk(_after(state, option), min(len(best) - index - 2, _TRIAL_STEPS // 8))
                if ends and (not finished or index + 1 + len(rest) < len(best)):
                    best, finished = [*best[:index], option, *rest], True
            state.consume_token(best[index])
            index += 1
        return best

    def _walk(self, state: LLMatcher, limit: int) -> tuple[list[int], bool]:
        tokens: list[int] = []
        taken: Counter[tuple[tuple[int, ...], int]] = Counter()
        while not state.is_accepting() and len(tokens) < limit and (allowed := self._allowed(state)):
            token = self._obvious(state, allowed)
            if token is None and len(allowed) >= _FREE_CHOICE and (sample := self._satisfying_sample(state)):
                state.consume_tokens(sample)
                tokens += sample
                continue
            if token is None:
                # Inside a pattern the same choice may lead in a circle, so the least tried goes first.
                candidates = [token for token in allowed if token not in self._blanks] or allowed
                unconstrained = len(allowed) >= _FREE_CHOICE
                token = candidates[0] if unconstrained else min(candidates, key=lambda each: taken[allowed, each])
                taken[allowed, token] += 1
            state.consume_token(token)
            tokens.append(token)
        return tokens, state.is_accepting()

    def _obvious(self, state: LLMatcher, allowed: tuple[int, ...]) -> int | None:
        """A token that closes something, or else one that leads on to what is required."""
        for closer in self._closers:
            # Within a string the same characters are just more text.
            if closer in allowed and not self._within_text(_after(state, closer)):
                return closer
        for connector in self._connectors:
            if connector in allowed and (
                connector == self._signpost or not _allows(_after(state, connector), connector)
            ):
                return connector
        return None

    def _satisfying_sample(self, state: LLMatcher) -> list[int]:
        """A string that must contain something allows anything meanwhile, so the matcher gives no hint of what."""
        for sample in filter(None, map(self._sample_of, self._patterns)):
            if state.validate_tokens(sample) == len(sample):
                after = state.deep_copy()
                after.consume_tokens(sample)
                if any(
                    _allows(after, closer) and not self._within_text(_after(after, closer)) for closer in self._closers
                ):
                    return sample
        return []

    def _within_text(self, state: LLMatcher) -> bool:
        return any(_allows(state, token) for token in self._alphanumeric)

    def _allowed(self, state: LLMatcher) -> tuple[int, ...]:
        self._steps += 1
        common = tuple(token for token in self._common if _allows(state, token))
        if any(token not in self._blanks for token in common):
            return common
        return tuple(token for token in self._rare if _allows(state, token)) or common


def _allows(state: LLMatcher, token: int) -> bool:
    return state.validate_tokens([token]) == 1


def _after(state: LLMatcher, token: int) -> LLMatcher:
    copy = state.deep_copy()
    copy.consume_token(token)
    return copy
