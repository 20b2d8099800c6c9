"""Find where the end of a reply occurs in other tokens, since what follows it there is a likely draft."""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 32
ALIGNED = 4  # tokens in a row. Fewer often match by chance.
_FEW_PLACES = 64  # that are compared whole. More are first thinned out, a token at a time.


def longest_matches(tokens: np.ndarray, history: Sequence[int] | np.ndarray) -> tuple[np.ndarray, int]:
    """The places in `tokens` that follow the longest match of the history's end, and the length of that match."""
    backwards = np.asarray(history[-_LONGEST_MATCH:])[::-1]
    return _longest_among(tokens, np.flatnonzero(tokens == backwards[0]) + 1, backwards)


def latest_longest_match(tokens: np.ndarray, history: np.ndarray) -> tuple[int, int]:
    """The last of `longest_matches`. A text that repeats itself has thousands, so the latest are tried first."""
    backwards = history[-_LONGEST_MATCH:][::-1]
    places = np.flatnonzero(tokens == backwards[0])
    ends, length = _longest_among(tokens, places[-_FEW_PLACES:] + 1, backwards)
    if len(places) > _FEW_PLACES and length < len(backwards):
        ends, length = _longest_among(tokens, places + 1, backwards)
    return int(ends[-1]) if length else 0, length


def _longest_among(tokens: np.ndarray, ends: np.ndarray, backwards: np.ndarray) -> tuple[np.ndarray, int]:
    """`backwards` is the history's end, last token first, and each of `ends` follows that token."""
    if not len(ends):
        return ends, 0
    length = 1
    while len(ends) > _FEW_PLACES:
        if length == len(backwards):
            return ends, length
        longer = ends[(ends > length) & (tokens.take(ends - length - 1, mode="clip") == backwards[length])]
        if not len(longer):
            return ends, length
        ends, length = longer, length + 1
    places = ends[:, None] - 1 - np.arange(len(backwards))
    same = (places >= 0) & (tokens.take(places, mode="clip") == backwards)
    lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
    longest = int(lengths.max())
    return ends[lengths == longest], longest


class Guess:
    """Tokens that the reply is expected to follow, with its place in them. It is found again after any edit."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.array(tokens, np.int32)
        self._appeared = np.zeros(len(tokens), bool)
        self._runs = set(zip(*(tokens[start:] for start in range(ALIGNED)), strict=False))
        self._recent: list[int] = []
        self._place = self._last_aligned = 0
        self._run = ALIGNED  # how many tokens before the place match. A reply is presumed to start at the start.

    @property
    def is_aligned(self) -> bool:
        return self._run >= ALIGNED

    @property
    def rest(self) -> np.ndarray:
        return self._tokens[self._place :] if self._run else self._tokens[:0]

    def follow(self, written: Sequence[int]) -> int:
        """Returns how many more of its tokens have now appeared in the reply."""
        if not len(self._tokens):
            return 0
        before = np.count_nonzero(self._appeared)
        history = [*self._recent, *written]
        as_array, followed = np.array(history), len(self._recent)
        while followed < len(history):
            followed += self._go_along(as_array[followed:]) if self.is_aligned else 0
            if followed < len(history):
                # A shorter match than one of its runs matters only after the last token.
                ends = range(max(followed + 1, ALIGNED), len(history))
                followed = next(
                    (end for end in ends if tuple(history[end - ALIGNED : end]) in self._runs), len(history)
                )
                self._realign(as_array[:followed])
        self._recent = history[-_LONGEST_MATCH:]
        return int(np.count_nonzero(self._appeared) - before)

    def _go_along(self, written: np.ndarray) -> int:
        """Returns how many of them were the expected ones."""
        expected = self.rest[: len(written)]
        wrong = np.flatnonzero(expected != written[: len(expected)])
        count = int(wrong[0]) if len(wrong) else len(expected)
        if count:
            self._appeared[self._place : self._place + count] = True
            self._place = self._last_aligned = self._place + count
        return count

    def _realign(self, recent: np.ndarray) -> None:
        ends, self._run = longest_matches(self._tokens, recent)
        if self._run:  # An edit usually goes on from where it was, or from a little further.
            ahead = ends[ends > self._last_aligned]
            self._place = int(ahead[0] if len(ahead) else ends[-1])
        if self.is_aligned:
            self._appeared[self._place - self._run : self._place] = True
