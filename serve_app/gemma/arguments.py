"""Read a call's arguments: Gemma's own syntax, and the JSON and Python that the model drifts into."""

import json
import math
import re
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.argument_types import Expected
from serve_app.gemma.values import BARE_KEY
from serve_app.unicode import well_formed

QUOTE = "\ud800"  # Stands for the quote token. Decoded text never holds a lone surrogate.
_MAX_DEPTH = 100
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_KEY = rf"""(?:{QUOTE}[^{QUOTE}]*{QUOTE}|"[^"\n]*"|'[^'\n]*'|{BARE_KEY.pattern})"""
_NEXT_KEY = re.compile(rf"\s*{_KEY}\s*[:=]")
_KEY_AND_MARK = re.compile(rf"({_KEY})\s*[:=]")
_VALUE_END = re.compile(r"\s*(?:[,}\])]|\Z)")
_NOT_SPACE = re.compile(r"\S")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|\\'""")


class Unreadable(ValueError):
    pass


def read_arguments(text: str, expected: Expected, closed: bool) -> JsonObject:
    """Only a call that the model `closed` with its own token may lack its last quote or bracket."""
    reader = _Reader(text.strip(), closed)
    if not reader.text and closed:
        return {}
    if reader.next not in ("{", "("):
        raise Unreadable
    arguments = reader.members(expected, depth=1)
    if reader.text[reader.at :].strip(" \n\t})];"):
        raise Unreadable
    return arguments


class _Reader:
    def __init__(self, text: str, closed: bool) -> None:
        self.text, self.at, self._closed = text, 0, closed

    @property
    def next(self) -> str:
        """The next character that is not a space, or "" at the end."""
        self.at = _after_space(self.text, self.at)
        return self.text[self.at : self.at + 1]

    def members(self, expected: Expected, depth: int) -> JsonObject:
        closer, members = self._open(depth), {}
        while not self._close(closer):
            if key := _KEY_AND_MARK.match(self.text, self.at):
                self.at = key.end()
                name = _unquoted(key[1])
                members[name] = self._value(expected.member(name), expected, depth)
            elif depth == 1 and not members and self.next == "{":  # f({...}) or doubled braces
                members = self.members(expected, depth + 1)
            elif closer == ")" and len(expected.keys) == 1 and not members:  # With more, the order is a guess.
                members[expected.keys[0]] = self._value(expected.member(expected.keys[0]), expected, depth)
            else:
                raise Unreadable
            self._separate(closer)
        return members

    def whole_value(self, expected: Expected) -> Any:
        read = {"{": self.members, "[": self._items}.get(self.next)
        value = read(expected, 2) if read else _literal(self.text, Expected())
        if read and self.next:
            raise Unreadable
        return value

    def _items(self, expected: Expected, depth: int) -> list[Any]:
        closer, items = self._open(depth), []
        while not self._close(closer):
            items.append(self._value(expected.item, None, depth))
            self._separate(closer)
        return items

    def _open(self, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise Unreadable
        self.at += 1
        return _CLOSERS[self.text[self.at - 1]]

    def _close(self, closer: str) -> bool:
        if not self.next and not self._closed:
            raise Unreadable
        found = self.next in ("", closer) or {self.next, closer} == {"}", ")"}
        self.at += found and bool(self.next)
        return found

    def _separate(self, closer: str) -> None:
        if self.next == ",":
            self.at += 1
        elif self.next not in ("", "}", ")", closer) and (closer == "]" or not _NEXT_KEY.match(self.text, self.at)):
            raise Unreadable

    def _value(self, expected: Expected, owner: Expected | None, depth: int) -> Any:
        """`owner` is the object that holds the value; None in a list."""
        if self.next == "{":
            value: Any = self.members(expected, depth + 1)
        elif self.next == "[":
            value = self._items(expected, depth + 1)
        elif self.next == QUOTE:
            value = self._token_string(owner, depth)
        elif self.next in ('"', "'"):
            value = self._plain_string(owner)
        elif (value := self._unopened_string(owner)) is None:
            value = _literal(self._bare(owner), expected)
        return _coerced(value, expected)

    def _token_string(self, owner: Expected | None, depth: int) -> str:
        start = self.at + 1
        end = self.text.find(QUOTE, start)
        if end >= 0 and _VALUE_END.match(self.text, end + 1):
            self.at = end + 1
        elif end >= 0:
            # Either a comma is missing after it, or this is the next value's opening quote.
            key = _declared_key(self.text[start:end], owner, r"\s*\Z")
            end, self.at = (start + key.start(), start + key.start()) if key else (end, end + 1)
        else:
            tail = re.search(rf"""(?:[}}\])]\s*){{{depth}}}\Z""", self.text[start:])
            if not self._closed or not tail or _declared_key(self.text[start:], owner):
                raise Unreadable
            end = self.at = start + tail.start()
            end -= self.text.count('"', start, end) % 2 == 1 and self.text[end - 1] == '"'  # closed by a plain quote
        return self.text[start:end]

    def _plain_string(self, owner: Expected | None) -> str:
        """It ends at the first quote that a delimiter follows, so unescaped quotes inside survive."""
        mark = self.next * 3 if self.text.startswith(self.next * 3, self.at) else self.next
        start = self.at + len(mark)
        for found in re.compile(rf"\\[^{QUOTE}]|{mark}|{QUOTE}").finditer(self.text, start):
            if found[0] in (mark, QUOTE) and self._ends_value(found.end(), owner):
                self.at = found.end()
                return _unescaped(self.text[start : found.start()])
            if found[0] == QUOTE:
                break
        raise Unreadable

    def _unopened_string(self, owner: Expected | None) -> str | None:
        """Text up to a quote token that can only be a closing one."""
        end = self.text.find(QUOTE, self.at)
        if end < 0 or not _VALUE_END.match(self.text, end + 1):
            return None
        text = self.text[self.at : end]
        if text.rstrip().endswith((":", "=", "[", "{", ",")) or _declared_key(text, owner):
            return None
        if re.match(r"(?:true|false|null|[-0-9.eE+]+)\s*(?:[}\]]|,\s*\S+[:=])", text):  # a whole value comes first
            return None
        self.at = end + 1
        return text

    def _bare(self, owner: Expected | None) -> str:
        start, nesting = self.at, 0
        while self.at < len(self.text):
            character = self.text[self.at]
            if character == QUOTE:
                raise Unreadable
            if not nesting and (character in "}])" or (character in ",\n" and self._ends_value(self.at, owner))):
                break
            nesting += (character in _CLOSERS) - (character in "}])")
            self.at += 1
        if not (text := self.text[start : self.at].strip()):
            raise Unreadable
        return text

    def _ends_value(self, at: int, owner: Expected | None) -> bool:
        start, at = at, _after_space(self.text, at)
        if self.text.startswith(",", at):
            return owner is None or bool(_NEXT_KEY.match(self.text, at + 1) or _VALUE_END.match(self.text, at + 1))
        if "\n" in self.text[start:at] and owner and _NEXT_KEY.match(self.text, at):
            return True
        return at == len(self.text) or (self.text[at] in "}])" and bool(_VALUE_END.match(self.text, at + 1)))


def _after_space(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)


def _declared_key(text: str, owner: Expected | None, then: str = "") -> re.Match[str] | None:
    keys = "|".join(map(re.escape, owner.keys)) if owner else ""
    return re.search(rf",\s*(?:{keys})\s*[:=]{then}", text) if keys else None


def _unquoted(key: str) -> str:
    return key[1:-1] if key[0] == QUOTE else _unescaped(key[1:-1]) if key[0] in "\"'" else key


def _unescaped(text: str) -> str:
    """An escape that JSON lacks, such as a pattern's \\d, stays as it was written."""
    text = _ESCAPE.sub(lambda escape: "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"'), text)
    return well_formed(text)


def _literal(text: str, expected: Expected) -> Any:
    value: Any = _WORDS.get(text, text)
    if number := _NUMBER.fullmatch(text):
        value = float(text) if number[1] or number[2] else int(text)
    if isinstance(value, float) and not math.isfinite(value):
        return text
    return text if value is not None and expected.allows(str) and not expected.allows(type(value)) else value


def _coerced(value: Any, expected: Expected) -> Any:
    """The same value in the type that the schema wants, where there is only one way to read it."""
    if value is None or expected.allows(type(value)):
        return value
    if isinstance(value, str):
        try:
            parsed = _Reader(value.strip(), closed=False).whole_value(expected)
        except Unreadable:
            parsed = value
        if expected.allows(type(parsed)):
            return parsed
    elif isinstance(value, dict | list) and expected.allows(str):
        return json.dumps(value, ensure_ascii=False)
    return [value] if expected.allows(list) and expected.item.allows(type(value)) else value
