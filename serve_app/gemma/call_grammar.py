"""Translate a tool's JSON Schema into Lark rules for its arguments in Gemma's syntax, with keys in any order.

The rules use the names that gemma/grammar.py defines: `quote`, `signpost` and `WS`.
"""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator
from llguidance import LLMatcher

from serve_app.conversation import JsonObject
from serve_app.gemma.schema_parts import Alternatives, Unenforceable, types_of
from serve_app.gemma.string_patterns import LONGEST, string_terminal
from serve_app.gemma.values import BARE_KEY

_MAX_RULES = 10_000
_ANY_ORDER_KEYS = 64  # the bits of a Lark rule's parameter
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SCALAR_KEYWORDS = ("type", "minLength", "maxLength", "minItems", "maxItems", "required", *_NUMBER_KEYWORDS)
# Bounded, so that every number is one that a float can hold.
_INTEGER = r"/-?(?:0|[1-9][0-9]{0,39})/"
_NUMBER = r"/-?(?:0|[1-9][0-9]{0,39})(?:\.[0-9]{1,40})?(?:[eE][+-]?[0-9]{1,2})?/"
_BARE_KEY = r"""/[^\s\x1c-\x1f:=,{}\[\]()"']{1,128}/"""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ArgumentRules:
    """`start` is the rule for all the arguments, and `lines` are the definitions. Names begin with `prefix`."""

    def __init__(self, schema: JsonObject, prefix: str, lenient: bool) -> None:
        self.lines: list[str] = []
        self._prefix, self._alternatives = prefix, Alternatives(schema, lenient)
        self._names: dict[str, str] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self.start = self._required(self._rule({"allOf": [schema, {"type": "object"}]}), "type")
        while self._pending:  # not by recursion, since schemas may refer to themselves
            name, part = self._pending.popleft()
            forms = [form for option in self._alternatives.of(part) for form in self._forms(option)]
            if not forms:
                raise Unenforceable("type", f"and the others leave no value for {json.dumps(part)[:120]}")
            self.lines.append(f"{name}: {' | '.join(dict.fromkeys(forms))}")
            if len(self.lines) > _MAX_RULES:
                raise Unenforceable("$ref", f"or others make the schema too large: over {_MAX_RULES} rules")

    def _rule(self, schema: Any) -> str | None:
        """None if nothing is allowed there."""
        key = json.dumps(schema)
        if key not in self._names:
            if not self._alternatives.of(schema):
                return None
            self._names[key] = f"{self._prefix}v{len(self._names)}"
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _required(self, rule: str | None, keyword: str) -> str:
        if rule is None:
            raise Unenforceable(keyword, "asks for a value that the schema forbids")
        return rule

    def _define(self, body: str, terminal: bool = False) -> str:
        name = f"{self._prefix}d{len(self.lines)}"
        name = name.upper() if terminal else name
        self.lines.append(f"{name}: {body}")
        return name

    def _forms(self, option: JsonObject) -> Iterator[str]:
        if "enum" in option:
            yield from map(_constant, _enum_values(option))
            return
        types = types_of(option)
        if "string" in types and (terminal := string_terminal(option)):
            yield f"quote {self._define(terminal, terminal=True)} quote"
        if "integer" in types:
            yield from self._numbers(option, "number" if "number" in types else "integer")
        if "boolean" in types:
            yield from ('"true"', '"false"')
        if "null" in types:
            yield '"null"'
        if "array" in types:
            yield from self._arrays(option)
        if "object" in types:
            yield self._object(option)

    def _numbers(self, option: JsonObject, kind: str) -> Iterator[str]:
        bounds = {key: option[key] for key in _NUMBER_KEYWORDS if key in option}
        if not bounds:
            yield _NUMBER if kind == "number" else _INTEGER
            return
        body = f"%json {json.dumps({'type': kind, **bounds})}"  # Numbers are written as in JSON.
        if problem := LLMatcher.validate_grammar(f"start: {body}"):
            raise Unenforceable(next(iter(bounds)), f"cannot be met: {problem.splitlines()[0].rpartition(': ')[2]}")
        yield self._define(body)

    def _arrays(self, option: JsonObject) -> Iterator[str]:
        least, most = max(option.get("minItems", 0), 0), min(option.get("maxItems", LONGEST), LONGEST)
        firsts = [self._required(self._rule(schema), "prefixItems") for schema in option.get("prefixItems", [])]
        rest = self._rule(option.get("items", True))
        most = most if rest else min(most, len(firsts))
        firsts = firsts or [rest or ""]
        for count in range(least, min(most, len(firsts)) + 1):
            yield _bracketed("[", firsts[:count], "]")
        if most > len(firsts) and least <= most:
            repeats = f"{{{max(least - len(firsts), 1)},{most - len(firsts) if most < LONGEST else ''}}}"
            yield _bracketed("[", firsts, "]", then=f'("," WS? {rest} WS?){repeats}')

    def _object(self, option: JsonObject) -> str:
        required, additional = set(option.get("required", [])), option.get("additionalProperties", True)
        schemas = dict.fromkeys(required, additional) | option.get("properties", {})
        members = []
        for key in sorted(schemas, key=lambda key: (key not in required, key.lower())):
            rule = self._rule(schemas[key])
            if key in required:
                members.append((key, self._define(f"signpost? {_key(key)} WS? {self._required(rule, 'required')} WS?")))
            elif rule:
                members.append((key, self._define(f"{_key(key)} WS? {rule} WS?")))
        others = self._other_member(list(schemas), additional)
        walk = _in_any_order if len(members) <= _ANY_ORDER_KEYS else _in_sorted_order
        name = f"{self._prefix}o{len(self.lines)}"
        start, lines = walk(name, members, required, others)
        self.lines += lines
        return f'"{{" WS? {start} "}}"'

    def _other_member(self, declared: list[str], schema: Any) -> str | None:
        rule = self._rule(schema)
        if rule is None:
            return None
        undeclared = f" & ~({' | '.join(map(literal, declared))})" if declared else ""
        bare = self._define(f'({_BARE_KEY}{undeclared}) ":"', terminal=True)
        quoted = self._define(f"/(?s:.{{1,128}})/{undeclared}", terminal=True)
        return self._define(f'({bare} | quote {quoted} quote ":") WS? {rule} WS?')


Members = list[tuple[str, str]]  # each key, and the rule for it with its value; the required ones first


def _in_any_order(name: str, members: Members, required: set[str], others: str | None) -> tuple[str, list[str]]:
    """The rules' parameter has one bit for each key that has been written."""
    complete = f" %if is_ones([0:{len(required)}])" if required else ""
    choices = [f"{rule} {name}t::set_bit({bit}) %if bit_clear({bit})" for bit, (_, rule) in enumerate(members)]
    choices += [f"{others} {name}t::_"] if others else []
    if not members:
        return (f'({others} ("," WS? {others})*)?' if others else ""), []
    # A comma must not be allowed when no key is left to follow it.
    more = "" if others else f" %if not(is_ones([0:{len(members)}]))"
    lines = [f"{name}::_ : " + "\n | ".join(choices), f'{name}t::_ : ""{complete}\n | "," WS? {name}::_{more}']
    return (f"{name}::0x0" if required else f"({name}::0x0)?"), lines


def _in_sorted_order(name: str, members: Members, required: set[str], others: str | None) -> tuple[str, list[str]]:
    """Rule f{i} writes the first member, from key i on. Rule t{i} writes those that follow one."""
    members, lines = sorted(members, key=lambda member: member[0].lower()), []
    for index, (key, rule) in enumerate(members):
        first, tail = f"{name}f{index + 1}", f"{name}t{index + 1}"
        lines.append(f"{name}f{index}: {rule} {tail}" + ("" if key in required else f" | {first}"))
        lines.append(f'{name}t{index}: "," WS? {rule} {tail}' + ("" if key in required else f" | {tail}"))
    end = len(members)
    lines.append(f"{name}f{end}: " + (f"({others} {name}t{end})?" if others else '""'))
    lines.append(f"{name}t{end}: " + (f'("," WS? {others})*' if others else '""'))
    return f"{name}f0", lines


def _enum_values(option: JsonObject) -> list[Any]:
    nested = ("properties", "additionalProperties", "items", "prefixItems")
    for keyword in ("pattern", *(nested if any(isinstance(value, dict | list) for value in option["enum"]) else ())):
        if keyword in option:
            raise Unenforceable(keyword, "is not supported beside enum or const")
    if option.get("multipleOf", 1) <= 0:
        raise Unenforceable("multipleOf", "must be above zero")
    validator = Draft202012Validator({key: option[key] for key in _SCALAR_KEYWORDS if key in option})
    return [value for value in option["enum"] if validator.is_valid(value)]


def _constant(value: Any) -> str:
    if isinstance(value, str):
        return f"quote {literal(value) if value else ''} quote"
    if isinstance(value, list):
        return _bracketed("[", [_constant(item) for item in value], "]")
    if isinstance(value, dict):
        return _bracketed(
            "{", [f"{_key(key)} WS? {_constant(value[key])}" for key in sorted(value, key=str.lower)], "}"
        )
    return literal(json.dumps(value))


def _key(key: str) -> str:
    quoted = f'{_constant(key)} ":"'
    return f"({literal(key + ':')} | {quoted})" if BARE_KEY.fullmatch(key) else quoted


def _bracketed(opener: str, items: list[str], closer: str, then: str = "") -> str:
    return f'"{opener}" WS? ' + ' "," WS? '.join(f"{item} WS?" for item in items) + f' {then} "{closer}"'
