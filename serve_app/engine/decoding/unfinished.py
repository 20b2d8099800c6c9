"""Where a reply stands when its model wants to stop too soon. That decides what may be written in the stop's place."""

from collections.abc import Sequence

from serve_app.jobs import Constraint

_KEY = "key"
_VALUE = "value"
_ITEM = "item"
_OPENERS = b"{["
_CLOSERS = b"}]"


class Unfinished:
    def __init__(self, tokens: Sequence[int], pieces: Sequence[bytes], constraint: Constraint) -> None:
        self._pieces = pieces
        self._constraint = constraint
        self._in_call = self._in_string = False
        self._places: list[str] = []  # in each of a call's open brackets
        self._is_escaped = False  # by a backslash in a JSON string
        self.has_just_opened = True  # a string, an array, an object or the reply
        for token in tokens:
            self._read(token)

    def adds_to_an_argument(self, token: int) -> bool:
        """Rather than to a key, or to the punctuation around values that are there."""
        text = self._pieces[token].strip()
        if not self._in_call:
            return False
        if token == self._constraint.quote:
            return self._in_string and self.has_just_opened
        if self._in_string:
            return self._places[-1:] != [_KEY]
        if not self._places or not text:
            return False
        if text[0] in _CLOSERS:
            return self.has_just_opened and len(self._places) > 1
        if self._places[-1] == _KEY:
            return False
        return bool(text.strip(b",{["))

    def _read(self, token: int) -> None:
        constraint = self._constraint
        if token in (constraint.open_call, constraint.end_call, constraint.end_thought):
            self._in_call = token == constraint.open_call
            self._in_string = self.has_just_opened = False
            self._places = []
        elif not self._in_call:
            for byte in self._pieces[token]:
                self._read_json(byte)
        elif token == constraint.quote:
            self._in_string = self.has_just_opened = not self._in_string
        elif self._in_string:
            self.has_just_opened = False
        else:
            for byte in self._pieces[token].strip():
                self._read_call(byte)

    def _read_json(self, byte: int) -> None:
        if byte == ord('"') and not self._is_escaped:
            self._in_string = self.has_just_opened = not self._in_string
        elif self._in_string:
            self.has_just_opened = False
        elif not chr(byte).isspace():
            self.has_just_opened = byte in _OPENERS
        self._is_escaped = self._in_string and byte == ord("\\") and not self._is_escaped

    def _read_call(self, byte: int) -> None:
        self.has_just_opened = byte in _OPENERS
        if byte in _OPENERS:
            self._places.append(_KEY if byte == ord("{") else _ITEM)
        elif byte in _CLOSERS:
            del self._places[-1:]
        elif self._places[-1:] in ([_KEY], [_VALUE]) and byte in b":,":
            self._places[-1] = _VALUE if byte == ord(":") else _KEY
