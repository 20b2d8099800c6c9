"""How keys and strings are spelt, in llguidance's Lark: in a call's arguments, and in a JSON answer."""

import json
from typing import Protocol

from serve_app.conversation import JsonObject
from serve_app.gemma.constraints.string_patterns import LONGEST, string_terminal
from serve_app.gemma.prompt.values import BARE_KEY

_BARE_KEY = r"""/[^\s\x1c-\x1f:=,{}\[\]()"']{1,128}/"""  # BARE_KEY, in llguidance's dialect
_QUOTED_KEY = "/(?s:.{1,128})/"
_JSON_CHARACTER = r"""(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})"""
_JSON_STRING = f'/"{_JSON_CHARACTER}*"/'
_JSON_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: JsonObject) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


class Syntax(Protocol):
    quote: str  # stands on each side of a string

    def string(self, option: JsonObject) -> str:
        """The definition of any string that meets the schema."""

    def constant(self, text: str) -> str:
        """What stands between the quotes for this string, as a terminal."""

    def key(self, name: str) -> str:
        """This key in any of its spellings, with its colon."""

    def other_keys(self, declared: list[str]) -> list[tuple[str, str]]:
        """Each form of an undeclared key with its colon, as a template, and the terminal that goes in it."""


class CallSyntax:
    quote = "quote"

    def string(self, option: JsonObject) -> str:
        return string_terminal(option)

    def constant(self, text: str) -> str:
        return literal(text) if text else ""

    def key(self, name: str) -> str:
        quoted = f'quote {self.constant(name)} quote ":"'
        if not BARE_KEY.fullmatch(name):
            return quoted
        bare = literal(f"{name}:")
        return f"({bare} | {quoted})"

    def other_keys(self, declared: list[str]) -> list[tuple[str, str]]:
        undeclared = _none_of(list(map(literal, declared)))
        bare = "{}", f'({_BARE_KEY}{undeclared}) ":"'
        quoted = 'quote {} quote ":"', f"{_QUOTED_KEY}{undeclared}"
        return [bare, quoted]


class JsonSyntax:
    quote = ""  # A string's own terminal has them.

    def string(self, option: JsonObject) -> str:
        demands: JsonObject = {key: option[key] for key in ("pattern", "minLength", "maxLength") if key in option}
        if option.get("format") in _JSON_FORMATS:
            demands["format"] = option["format"]
        if demands.get("maxLength", 0) >= LONGEST:
            del demands["maxLength"]
        if not demands:
            return _JSON_STRING
        return json_rule({"type": "string"} | demands)

    def constant(self, text: str) -> str:
        spellings = dict.fromkeys(literal(json.dumps(text, ensure_ascii=escaped)) for escaped in (False, True))
        return f"({' | '.join(spellings)})"

    def key(self, name: str) -> str:
        return f'{self.constant(name)} WS? ":"'

    def other_keys(self, declared: list[str]) -> list[tuple[str, str]]:
        undeclared = _none_of(list(map(self.constant, declared)))
        return [('{} WS? ":"', f"{_JSON_STRING}{undeclared}")]


def _none_of(terminals: list[str]) -> str:
    """What to append to a terminal so that it excludes these."""
    if not terminals:
        return ""
    return f" & ~({' | '.join(terminals)})"
