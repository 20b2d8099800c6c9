"""How keys and strings are spelt, in llguidance's Lark: in a call's arguments, and in a JSON answer."""

import json
from typing import Protocol

from serve_app.conversation import JsonObject
from serve_app.gemma.constraints.string_patterns import LONGEST, string_terminal
from serve_app.gemma.prompt.values import BARE_KEY

_BARE_KEY = r"""/[^\s\x1c-\x1f:=,{}\[\]()"']{1,128}/"""
_JSON_CHARACTER = r"""(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})"""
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
        """With its colon."""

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
        return f"({literal(name + ':')} | {quoted})" if BARE_KEY.fullmatch(name) else quoted

    def other_keys(self, declared: list[str]) -> list[tuple[str, str]]:
        undeclared = _none_of(list(map(literal, declared)))
        return [("{}", f'({_BARE_KEY}{undeclared}) ":"'), ('quote {} quote ":"', f"/(?s:.{{1,128}})/{undeclared}")]


class JsonSyntax:
    quote = ""  # A string's own terminal has them.

    def string(self, option: JsonObject) -> str:
        output_spec: JsonObject = {key: option[key] for key in ("pattern", "minLength", "maxLength") if key in option}
        output_spec |= {"format": option["format"]} if option.get("format") in _JSON_FORMATS else {}
        if output_spec.get("maxLength", 0) >= LONGEST:
            del output_spec["maxLength"]
        return json_rule({"type": "string"} | output_spec) if output_spec else f'/"{_JSON_CHARACTER}*"/'

    def constant(self, text: str) -> str:
        spellings = dict.fromkeys(literal(json.dumps(text, ensure_ascii=escaped)) for escaped in (False, True))
        return f"({' | '.join(spellings)})"

    def key(self, name: str) -> str:
        return f'{self.constant(name)} WS? ":"'

    def other_keys(self, declared: list[str]) -> list[tuple[str, str]]:
        return [('{} WS? ":"', f'/"{_JSON_CHARACTER}*"/{_none_of(list(map(self.constant, declared)))}')]


def _none_of(terminals: list[str]) -> str:
    return f" & ~({' | '.join(terminals)})" if terminals else ""
