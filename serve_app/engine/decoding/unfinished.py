"""Where a reply stands when its model wants to stop too soon. That decides what may be written in the stop's place."""

from collections.abc import Sequence
from copy import copy

from serve_app.jobs import Constraint

# What comes next inside an open bracket.
_KEY = "key"
_VALUE = "value"
_ITEM = "item"

_OPENERS = {ord("{"): _KEY, ord("["): _ITEM}
_CLOSERS = b"}]"
_SEPARATORS = {ord(":"): _VALUE, ord(","): _KEY}  # in an object
_JSON_QUOTE = ord('"')
_BACKSLASH = ord("\\")


class Unfinished:
    """It reads a call in Gemma's syntax, and anything else as JSON. Text that is neither counts as one value."""

    def __init__(self, tokens: Sequence[int], pieces: Sequence[bytes], constraint: Constraint) -> None:
        self._pieces = pieces
        self._constraint = constraint
        self.in_call = False
        self.has_just_opened = True  # a string, an array, an object or the reply
        self._in_string = False
        self._is_escaped = False
        self._places: tuple[str, ...] = ()
        for token in tokens:
            self._read(token)

    def deciding_part(self, token: int) -> bytes:
        """The token up to its last byte that says something of a value. Keys and punctuation say nothing."""
        return self._pieces[token][: copy(self)._read(token)]

    @property
    def _in_key(self) -> bool:
        return self._places[-1:] == (_KEY,)

    def _read(self, token: int) -> int:
        """Returns the length of the deciding part."""
        constraint = self._constraint
        piece = self._pieces[token]
        if token in (constraint.open_call, constraint.end_call, constraint.end_thought):
            self.in_call = token == constraint.open_call
            self.has_just_opened = False
            self._in_string = False
            self._places = ()
            return len(piece) if self.in_call else 0
        if self.in_call and token == constraint.quote:
            return len(piece) if self._read_quote() else 0
        deciding = 0
        for length, byte in enumerate(piece, 1):
            if self._read_byte(byte):
                deciding = length
        return deciding

    def _read_quote(self) -> bool:
        """To end a string is to decide its value."""
        closes = self._in_string
        self._in_string = not closes
        self.has_just_opened = not closes
        return closes and not self._in_key

    def _read_byte(self, byte: int) -> bool:
        """Returns whether it says something of a value."""
        is_quote = byte == _JSON_QUOTE and not self.in_call and not self._is_escaped
        self._is_escaped = self._in_string and byte == _BACKSLASH and not self._is_escaped
        if is_quote:
            return self._read_quote()
        if self._in_string:
            self.has_just_opened = False
            return not self._in_key
        if chr(byte).isspace():
            return False
        return self._read_outside_strings(byte)

    def _read_outside_strings(self, byte: int) -> bool:
        was_empty = self.has_just_opened
        self.has_just_opened = byte in _OPENERS
        if byte in _OPENERS:
            self._places += (_OPENERS[byte],)
            return False
        if byte in _CLOSERS:
            self._places = self._places[:-1]
            ends_the_arguments = self.in_call and not self._places
            return was_empty and not ends_the_arguments
        if byte in _SEPARATORS and self._places:
            if self._places[-1] != _ITEM:
                self._places = (*self._places[:-1], _SEPARATORS[byte])
            return False
        return not self._in_key
