"""Translate a JSON Schema into Lark rules for its values, with keys in any order.

The rules use the names that grammar.py defines: `quote` and `WS`.
"""

import json
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import regex
from llguidance import LLMatcher

from serve_app.conversation import JsonObject
from serve_app.gemma.constraints.key_order import COUNTED_KEYS, Member, in_any_order
from serve_app.gemma.constraints.schema_validation import Validator
from serve_app.gemma.constraints.string_patterns import LONGEST, repeats, without_assertions
from serve_app.gemma.constraints.value_syntax import CallSyntax, Syntax, json_rule, literal
from serve_app.gemma.json_schema.alternatives import Alternatives, Unenforceable
from serve_app.gemma.json_schema.keywords import types_of

_MAX_RULES = 20_000
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The digits and exponents are bounded, so that every number is one that a float can hold.
_WHOLE_PART = r"-?(?:0|[1-9][0-9]{0,39})"
_FRACTION = r"(?:\.[0-9]{1,40})?"
_EXPONENT_BELOW_200 = r"(?:[eE](?:-[0-9]{1,3}|\+?1?[0-9]?[0-9]))?"
_HUGE = r"-?[0-9](?:\.[0-9]+)?[eE]\+?(?:2[0-9]{2}|30[0-7])"  # A larger exponent allows only one whole digit.
_UNBOUNDED = {"integer": f"/{_WHOLE_PART}/", "number": f"/{_WHOLE_PART}{_FRACTION}{_EXPONENT_BELOW_200}|{_HUGE}/"}


class ValueRules:
    """`start` is the rule for the whole value, and `lines` are the definitions. Names begin with `prefix`."""

    def __init__(self, alternatives: Alternatives, schema: Any, syntax: Syntax, prefix: str) -> None:
        self.lines: list[str] = []
        self._alternatives = alternatives
        self._syntax = syntax
        self._prefix = prefix
        self._names: dict[str, str] = {}  # of the rule for each schema, by the schema's JSON
        self._defined: dict[str, str] = {}  # the names of all other definitions, by their bodies
        self._pending: deque[tuple[str, Any]] = deque()  # rules that have a name but no definition yet
        self.start = self._required(self._rule(schema), "type")
        while self._pending:  # A schema may refer to itself, so this is a queue and not a recursion.
            self._define_rule(*self._pending.popleft())
            if len(self.lines) > _MAX_RULES:
                raise Unenforceable("$ref", f"or others make the schema too large: over {_MAX_RULES} rules")

    def _rule(self, schema: Any) -> str | None:
        """The name of the rule for this schema's values, or None if it allows none."""
        key = json.dumps(schema)
        if key not in self._names:
            if not self._alternatives.of(schema):
                return None
            self._names[key] = f"{self._prefix}v{len(self._names)}"
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _required(self, rule: str | None, keyword: str) -> str:
        """Where a value must stand but none is allowed, a lenient grammar allows any."""
        if rule:
            return rule
        self._alternatives.refuse(keyword, "asks for a value that the schema forbids")
        return self._required(self._rule(True), keyword)

    def _define_rule(self, name: str, schema: Any) -> None:
        forms: list[str] = []
        for option in self._alternatives.of(schema):
            forms += self._forms(option)
        if not forms:
            self._alternatives.refuse("type", f"and the others leave no value for {json.dumps(schema)[:120]}")
            forms = [self._required(self._rule(True), "type")]
        self.lines.append(f"{name}: {' | '.join(dict.fromkeys(forms))}")

    def _define(self, body: str, terminal: bool = False) -> str:
        if body not in self._defined:
            name = f"{self._prefix}d{len(self.lines)}"
            if terminal:  # Lark tells a terminal from a rule by its capitals.
                name = name.upper()
            self._defined[body] = name
            self.lines.append(f"{name}: {body}")
        return self._defined[body]

    def _forms(self, option: JsonObject) -> Iterator[str]:
        if "enum" in option:
            yield from self._choices(option)
            return
        types = types_of(option)
        if "string" in types and option.get("minLength", 0) <= option.get("maxLength", LONGEST):
            yield self._string(option)
        if "number" in types:
            yield from self._numbers(option, "number")
        elif "integer" in types:
            yield from self._numbers(option, "integer")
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
        words = []
        other_values = []
        for value in values:
            if isinstance(value, str) and value:
                words.append(self._syntax.constant(value))
            else:
                other_values.append(value)
        # The words make one terminal, since a parser slows down with each alternative and an enum may have thousands.
        if words:
            yield self._quoted(self._define(" | ".join(words), terminal=True))
        yield from map(self._constant, other_values)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(self._syntax.constant(value))
        if isinstance(value, list):
            return _bracketed("[", list(map(self._constant, value)), "]")
        if isinstance(value, dict):
            properties = {key: {"const": each} for key, each in value.items()}
            return self._object({"required": list(value), "additionalProperties": False, "properties": properties})
        return literal(json.dumps(value))

    def _quoted(self, inner: str) -> str:
        return f"{self._syntax.quote} {inner} {self._syntax.quote}"

    def _string(self, option: JsonObject) -> str:
        if "pattern" in option:
            given = option["pattern"]
            option = option | {"pattern": without_assertions(given)}
            if option["pattern"] != given:
                self._alternatives.exact = False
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
        if not bounds:
            yield _UNBOUNDED[kind]
            return
        bounded = json_rule({"type": kind, **bounds})  # A call spells its numbers as JSON does.
        problem = _problem_with(bounded)
        if not problem:
            yield self._define(bounded)
        elif "Unsatisfiable" not in problem:  # llguidance cannot enforce these bounds, so the validator must.
            self._alternatives.exact = False
            yield _UNBOUNDED[kind]

    def _arrays(self, option: JsonObject) -> Iterator[str]:
        """One form for each length that needs no repetition, and one for all the longer lists."""
        least = max(option.get("minItems", 0), 0)
        most = min(option.get("maxItems", LONGEST), LONGEST)
        firsts, rest = self._item_rules(option)
        if rest is None:
            most = min(most, len(firsts))
        elif not firsts:  # The first item is apart from the rest in any case, since no comma comes before it.
            firsts = [rest]
        for count in range(least, min(most, len(firsts)) + 1):
            yield _bracketed("[", firsts[:count], "]")
        if most > len(firsts) and least <= most:
            least_more = max(least - len(firsts), 1)
            most_more = most - len(firsts) if most < LONGEST else LONGEST
            yield _bracketed("[", firsts, "]", then=f'("," WS? {rest} WS?){repeats(least_more, most_more)}')

    def _item_rules(self, option: JsonObject) -> tuple[list[str], str | None]:
        """The rules for a list's first items, and the rule for any after them. An impossible item ends the list."""
        firsts: list[str] = []
        for schema in option.get("prefixItems", []):
            rule = self._rule(schema)
            if rule is None:
                return firsts, None
            firsts.append(rule)
        return firsts, self._rule(option.get("items", True))

    def _object(self, option: JsonObject) -> str:
        additional = option.get("additionalProperties", True)
        schemas = dict(option.get("properties", {}))
        for key in option.get("required", []):
            schemas.setdefault(key, additional)
        required, optional = self._members(schemas, set(option.get("required", [])))
        undeclared = self._undeclared_member(list(schemas), additional)
        if len(required) > COUNTED_KEYS:
            return self._with_required_in_order(required, _rules_of(optional, undeclared))

        members = required + optional
        uncounted = self._any_of(_rules_of(members[COUNTED_KEYS:], undeclared))
        name = f"{self._prefix}o{len(self.lines)}"
        inside, lines = in_any_order(name, members[:COUNTED_KEYS], len(required), uncounted)
        self.lines += lines
        return f'"{{" WS? {inside} "}}"'

    def _members(self, schemas: JsonObject, required_keys: set[str]) -> tuple[list[Member], list[Member]]:
        """The required members, and the optional ones that can have a value."""
        required = []
        optional = []
        for key, schema in schemas.items():
            rule = self._rule(schema)
            if key in required_keys:
                required.append(self._member(key, self._required(rule, "required")))
            elif rule:
                optional.append(self._member(key, rule))
        return required, optional

    def _member(self, key: str, value_rule: str) -> Member:
        return Member(key, self._define(f"{self._syntax.key(key)} WS? {value_rule} WS?"))

    def _any_of(self, rules: list[str]) -> str | None:
        if not rules:
            return None
        if len(rules) == 1:
            return rules[0]
        return self._define(" | ".join(rules))

    def _with_required_in_order(self, required: list[Member], optional_rules: list[str]) -> str:
        """These are too many to count, so they must come as the prompt lists them. The rest may stand anywhere."""
        if isinstance(self._syntax, CallSyntax):  # The prompt sorts a tool's keys, but not those of an answer.
            required = sorted(required, key=lambda member: member.key.lower())
        before = ""
        after = ""
        if optional_rules:
            optional = self._define(" | ".join(optional_rules))
            before = f'({optional} "," WS?)*'
            after = f'("," WS? {optional})*'
        listed = ' "," WS? '.join(f"{before} {member.rule}" for member in required)
        return f'"{{" WS? {listed} {after} "}}"'

    def _undeclared_member(self, declared: list[str], schema: Any) -> str | None:
        rule = self._rule(schema)
        if rule is None:
            return None
        keys = [form.format(self._define(body, terminal=True)) for form, body in self._syntax.other_keys(declared)]
        return self._define(f"({' | '.join(keys)}) WS? {rule} WS?")


def _rules_of(members: list[Member], undeclared: str | None) -> list[str]:
    rules = [member.rule for member in members]
    if undeclared:
        rules.append(undeclared)
    return rules


@lru_cache(1024)
def _problem_with(definition: str) -> str:
    name = "part" if definition.startswith("%json") else "PART"
    return LLMatcher.validate_grammar(f"start: {name}\n{name}: {definition}")


def _bracketed(opener: str, items: list[str], closer: str, then: str = "") -> str:
    listed = ' "," WS? '.join(f"{item} WS?" for item in items)
    return f'"{opener}" WS? {listed} {then} "{closer}"'
