"""Where the end of a text last occurred in the text itself, in a time that does not grow with its length."""

from typing import Any, NamedTuple

import numpy as np

from serve_app.engine.decoding.matching import LONGEST_MATCH, longest_among

_BITS = 21  # for a token or a position
_POSITION = 2**_BITS - 1
_MOST_UNINDEXED = 4096  # tokens, which are searched one by one
_MOST_PLACES = 1024  # of a pair that are compared. A text that repeats itself has more, and the latest are enough.


class Match(NamedTuple):
    end: int
    length: int


class ContextIndex:
    def __init__(self, tokens: list[int], capacity: int) -> None:
        self._buffer = np.empty(capacity, np.int32)
        self._buffer[: len(tokens)] = tokens
        self._text = self._buffer[: len(tokens)]
        self._match: Match | None = None  # until it is searched for
        self._build_index()

    @property
    def matched(self) -> int:
        return self._found().length

    def extend(self, written: list[int]) -> None:
        length = len(self._text)
        self._buffer[length : length + len(written)] = written
        self._text = self._buffer[: length + len(written)]
        match = self._match
        self._match = None
        if match and match.length and self._text[match.end : match.end + len(written)].tolist() == written:
            self._match = Match(match.end + len(written), min(match.length + len(written), LONGEST_MATCH))

    def continuation(self, count: int) -> np.ndarray:
        """What followed the match. If that is near the end, the text is repeating itself and may go on so."""
        rest = self._text[self._found().end :][:count]
        return rest if len(rest) == count else rest.take(np.arange(count), mode="wrap")

    def _build_index(self) -> None:
        """Each position as one number, sorted by its token, the token before it, and then itself."""
        tokens = self._text[:-1].astype(np.int64)
        self._index = np.sort(_pair_key(np.roll(tokens, 1), tokens) | np.arange(len(tokens)))

    def _found(self) -> Match:
        self._match = self._match or self._search()
        return self._match

    def _search(self) -> Match:
        text = self._text
        if len(text) - len(self._index) > _MOST_UNINDEXED:
            self._build_index()
        if len(text) < 2:
            return Match(0, 0)
        before, last = text[-2:].tolist()
        pair = _pair_key(before, last)
        bounds = _pair_key(0, last), pair, pair + _POSITION, _pair_key(0, last + 1)
        token_start, pair_start, pair_stop, token_stop = self._index.searchsorted(bounds).tolist()
        indexed = self._index[max(pair_start, pair_stop - _MOST_PLACES) : pair_stop] & _POSITION
        recent = (text[len(self._index) : -1] == last).nonzero()[0][-_MOST_PLACES:] + len(self._index)
        ends, length = longest_among(text, np.concatenate([indexed, recent]) + 1, text)
        if length > 1 or len(recent):
            return Match(int(ends[-1]), length)
        if token_start == token_stop:
            return Match(0, 0)
        latest = (self._index[token_start:token_stop] & _POSITION).max()
        return Match(int(latest) + 1, 1)


def _pair_key(before: Any, token: Any) -> Any:
    return (token << _BITS | before) << _BITS
