"""Find where the end of a reply occurs in other tokens, since what follows it there is a likely draft."""

from collections.abc import Sequence

import numpy as np

LONGEST_MATCH = 32
ALIGNED = 4  # tokens in a row. Fewer often match by chance.
_FEW_PLACES = 64  # that are compared whole. More are first thinned out, a token at a time.


def agreement(expected: list[int], written: list[int]) -> int:
    """How many tokens are the same, from the first on."""
    count = min(len(expected), len(written))
    if expected[:count] == written[:count]:
        return count
    return next(index for index in range(count) if expected[index] != written[index])


def longest_matches(tokens: np.ndarray, history: np.ndarray) -> tuple[np.ndarray, int]:
    """The places in `tokens` that follow the longest match of the history's end, and the length of that match."""
    return longest_among(tokens, (tokens == history[-1]).nonzero()[0] + 1, history)


def longest_among(tokens: np.ndarray, ends: np.ndarray, history: np.ndarray) -> tuple[np.ndarray, int]:
    """The same, among places that are known to follow the history's last token."""
    if not len(ends):
        return ends, 0
    backwards = history[-LONGEST_MATCH:][::-1]
    length = 1
    while len(ends) > _FEW_PLACES:
        if length == len(backwards):
            return ends, length
        longer = ends[(ends > length) & (tokens.take(ends - length - 1, mode="clip") == backwards[length])]
        if not len(longer):
            return ends, length
        ends = longer
        length = length + 1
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
        followed = len(self._recent)
        while followed < len(history):
            if self.is_aligned:
                followed += self._go_along(history[followed:])
            if followed < len(history):
                # A shorter match than one of its runs matters only after the last token.
                ends = range(max(followed + 1, ALIGNED), len(history))
                followed = next(
                    (end for end in ends if tuple(history[end - ALIGNED : end]) in self._runs), len(history)
                )
                self._realign(np.array(history[max(followed - LONGEST_MATCH, 0) : followed]))
        self._recent = history[-LONGEST_MATCH:]
        return int(np.count_nonzero(self._appeared) - before)

    def _go_along(self, written: list[int]) -> int:
        """Returns how many of them were the expected ones."""
        count = agreement(self.rest[: len(written)].tolist(), written)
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
