"""Translate a JSON Schema into Lark rules for its values, with keys in any order.

The rules use the names that gemma/grammar.py defines: `quote` and `WS`.
"""

import json
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any

import regex
from llguidance import LLMatcher

from serve_app.conversation import JsonObject
from serve_app.gemma.constraints.schema_validation import Validator
from serve_app.gemma.constraints.string_patterns import LONGEST, without_assertions
from serve_app.gemma.constraints.value_syntax import Syntax, json_rule, literal
from serve_app.gemma.json_schema.alternatives import Alternatives, Unenforceable, types_of

_MAX_RULES = 20_000
_COUNTED_KEYS = 64  # the bits of a Lark rule's parameter
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Bounded, so that every number is one that a float can hold.
_INTEGER = r"/-?(?:0|[1-9][0-9]{0,39})/"
_HUGE = r"-?[0-9](?:\.[0-9]+)?[eE]\+?(?:2[0-9]{2}|30[0-7])"
_NUMBER = r"/-?(?:0|[1-9][0-9]{0,39})(?:\.[0-9]{1,40})?(?:[eE](?:-[0-9]{1,3}|\+?1?[0-9]?[0-9]))?|" + _HUGE + "/"


class ValueRules:
    """`start` is the rule for the whole value, and `lines` are the definitions. Names begin with `prefix`."""

    def __init__(self, alternatives: Alternatives, schema: Any, syntax: Syntax, prefix: str) -> None:
        self.lines: list[str] = []
        self._alternatives = alternatives
        self._syntax = syntax
        self._prefix = prefix
        self._names: dict[str, str] = {}
        self._defined: dict[str, str] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self.start = self._required(self._rule(schema), "type")
        while self._pending:  # not by recursion, since schemas may refer to themselves
            name, part = self._pending.popleft()
            forms = [form for option in alternatives.of(part) for form in self._forms(option)]
            if not forms:
                alternatives.refuse("type", f"and the others leave no value for {json.dumps(part)[:120]}")
                forms = [self._required(self._rule(True), "type")]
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
            self._alternatives.refuse(keyword, "asks for a value that the schema forbids")
        return rule or self._required(self._rule(True), keyword)

    def _define(self, body: str, terminal: bool = False) -> str:
        if body not in self._defined:
            name = f"{self._prefix}d{len(self.lines)}"
            self._defined[body] = name.upper() if terminal else name
            self.lines.append(f"{self._defined[body]}: {body}")
        return self._defined[body]

    def _forms(self, option: JsonObject) -> Iterator[str]:
        if "enum" in option:
            yield from self._choices(option)
            return
        types = types_of(option)
        if "string" in types and option.get("minLength", 0) <= option.get("maxLength", LONGEST):
            yield self._string(option)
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

    def _choices(self, option: JsonObject) -> Iterator[str]:
        others = {key: value for key, value in option.items() if key != "enum"}
        validator = Validator(others, within=self._alternatives.root)
        values = [value for value in option["enum"] if not validator.miss(value)]
        values += [int(value) for value in values if isinstance(value, float) and value.is_integer()]
        # As one terminal, since a parser slows down with each alternative and an enum may have thousands.
        if words := [self._syntax.constant(value) for value in values if isinstance(value, str) and value]:
            yield self._quoted(self._define(" | ".join(words), terminal=True))
        yield from (self._constant(value) for value in values if not (isinstance(value, str) and value))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(self._syntax.constant(value))
        if isinstance(value, list):
            return _bracketed("[", list(map(self._constant, value)), "]")
        if isinstance(value, dict):
            closed = {"required": list(value), "additionalProperties": False}
            return self._object(closed | {"properties": {key: {"const": each} for key, each in value.items()}})
        return literal(json.dumps(value))

    def _quoted(self, inner: str) -> str:
        return f"{self._syntax.quote} {inner} {self._syntax.quote}"

    def _string(self, option: JsonObject) -> str:
        if "pattern" in option:
            given = option["pattern"]
            option = option | {"pattern": without_assertions(option["pattern"])}
            self._alternatives.exact &= option["pattern"] == given
            if _problem_with(self._syntax.string(option)):
                self._leave_to_validator(given)
                del option["pattern"]
        body = self._syntax.string(option)
        return self._quoted(self._define(body, terminal=not body.startswith("%json")))

    def _leave_to_validator(self, pattern: str) -> None:
        self._alternatives.exact = False
        try:
            regex.compile(pattern)
        except regex.error as error:
            self._alternatives.refuse("pattern", f"is malformed in {pattern[:80]!r}: {error}")

    def _numbers(self, option: JsonObject, kind: str) -> Iterator[str]:
        bounds = {key: option[key] for key in _NUMBER_KEYWORDS if key in option}
        problem = bounds and _problem_with(json_rule({"type": kind, **bounds}))  # Numbers are always as in JSON.
        if bounds and not problem:
            yield self._define(json_rule({"type": kind, **bounds}))
        elif not (problem and "Unsatisfiable" in problem):
            self._alternatives.exact &= not bounds
            yield _NUMBER if kind == "number" else _INTEGER

    def _arrays(self, option: JsonObject) -> Iterator[str]:
        least = max(option.get("minItems", 0), 0)
        most = min(option.get("maxItems", LONGEST), LONGEST)
        firsts = [rule for rule in takewhile(bool, map(self._rule, option.get("prefixItems", []))) if rule]
        rest = self._rule(option.get("items", True)) if len(firsts) == len(option.get("prefixItems", [])) else None
        most = most if rest else min(most, len(firsts))
        firsts = firsts or [rest or ""]
        for count in range(least, min(most, len(firsts)) + 1):
            yield _bracketed("[", firsts[:count], "]")
        if most > len(firsts) and least <= most:
            repeats = f"{{{max(least - len(firsts), 1)},{most - len(firsts) if most < LONGEST else ''}}}"
            yield _bracketed("[", firsts, "]", then=f'("," WS? {rest} WS?){repeats}')

    def _object(self, option: JsonObject) -> str:
        required = set(option.get("required", []))
        additional = option.get("additionalProperties", True)
        schemas = option.get("properties", {})
        schemas = schemas | {key: additional for key in option.get("required", []) if key not in schemas}
        members = []
        for key, schema in schemas.items():
            rule = self._rule(schema)
            spelt = self._syntax.key(key)
            if key in required:
                members.append((key, self._define(f"{spelt} WS? {self._required(rule, 'required')} WS?")))
            elif rule:
                members.append((key, self._define(f"{spelt} WS? {rule} WS?")))
        members.sort(key=lambda member: member[0] not in required)
        others = self._other_member(list(schemas), additional)
        if len(required) > _COUNTED_KEYS:
            return self._with_required_in_order(members, len(required), others)
        uncounted = [*(rule for _, rule in members[_COUNTED_KEYS:]), *filter(None, [others])]
        others = self._define(" | ".join(uncounted)) if len(uncounted) > 1 else next(iter(uncounted), None)
        start, lines = _in_any_order(f"{self._prefix}o{len(self.lines)}", members[:_COUNTED_KEYS], required, others)
        self.lines += lines
        return f'"{{" WS? {start} "}}"'

    def _with_required_in_order(self, members: "Members", required: int, others: str | None) -> str:
        """Too many to count, so they must come as the prompt lists them. The rest may stand anywhere."""
        firsts = sorted(members[:required], key=lambda member: member[0].lower()) if self._syntax.quote else members
        optional = [*(rule for _, rule in members[required:]), *filter(None, [others])]
        one = optional and self._define(" | ".join(optional))
        before, after = (f'({one} "," WS?)*', f'("," WS? {one})*') if one else ("", "")
        listed = ' "," WS? '.join(f"{before} {rule}" for _, rule in firsts[:required])
        return f'"{{" WS? {listed} {after} "}}"'

    def _other_member(self, declared: list[str], schema: Any) -> str | None:
        rule = self._rule(schema)
        if rule is None:
            return None
        keys = [form.format(self._define(body, terminal=True)) for form, body in self._syntax.other_keys(declared)]
        return self._define(f"({' | '.join(keys)}) WS? {rule} WS?")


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


@lru_cache(1024)
def _problem_with(definition: str) -> str:
    name = "part" if definition.startswith("%json") else "PART"
    return LLMatcher.validate_grammar(f"start: {name}\n{name}: {definition}")


def _bracketed(opener: str, items: list[str], closer: str, then: str = "") -> str:
    return f'"{opener}" WS? ' + ' "," WS? '.join(f"{item} WS?" for item in items) + f' {then} "{closer}"'
