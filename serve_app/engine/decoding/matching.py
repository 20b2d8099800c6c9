"""Find where the end of a reply occurs in other tokens, since what follows it there is a likely draft."""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 32
ALIGNED = 4  # tokens in a row. Fewer often match by chance.


def longest_matches(tokens: np.ndarray, history: Sequence[int] | np.ndarray) -> tuple[np.ndarray, int]:
    """The places in `tokens` that follow the longest match of the history's end, and the length of that match."""
    ends, length = np.flatnonzero(tokens == history[-1]) + 1, 1
    while length < min(len(history), _LONGEST_MATCH):
        longer = ends[(ends > length) & (tokens[np.maximum(ends - length - 1, 0)] == history[-length - 1])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return ends, length if len(ends) else 0


class Guess:
    """Tokens that the reply is expected to follow, with its place in them. It is found again after any edit."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.array(tokens, np.int32)
        self._appeared = np.zeros(len(tokens), bool)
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
        before = np.count_nonzero(self._appeared)
        for token in written:
            self._recent = [*self._recent[1 - _LONGEST_MATCH :], token]
            if self.is_aligned and self._place < len(self._tokens) and self._tokens[self._place] == token:
                self._appeared[self._place] = True
                self._place = self._last_aligned = self._place + 1
            else:
                self._realign()
        return int(np.count_nonzero(self._appeared) - before)

    def _realign(self) -> None:
        ends, self._run = longest_matches(self._tokens, self._recent)
        if self._run:  # An edit usually goes on from where it was, or from a little further.
            ahead = ends[ends > self._last_aligned]
            self._place = int(ahead[0] if len(ahead) else ends[-1])
        if self.is_aligned:
            self._appeared[self._place - self._run : self._place] = True
