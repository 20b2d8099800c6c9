"""Take a schema apart into plain alternatives, with no `$ref`, `allOf`, `anyOf` or `oneOf` at the top.

They hold only what a grammar can enforce. A keyword that it cannot is left out, and loosens nothing else.
"""

import json
from itertools import chain, combinations, product
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.dialects import is_no_bound, normalise, resolve_reference
from serve_app.gemma.json_schema.keywords import (
    ENFORCED,
    UNENFORCED,
    as_list,
    constants_of,
    fault_in,
    item_of,
    member_of,
    types_of,
)

_MAX_ALTERNATIVES = 256
_MAX_VISITS = 300_000
_MAX_COMPARISONS = 50_000
_LOWER_BOUNDS = {"minimum", "exclusiveMinimum", "minLength", "minItems"}
_UPPER_BOUNDS = {"maximum", "exclusiveMaximum", "maxLength", "maxItems"}


class Unenforceable(Exception):
    """The schema is malformed, or no value could meet it."""

    def __init__(self, keyword: str, reason: str) -> None:
        super().__init__(f"the keyword {keyword!r} {reason}")


class Alternatives:
    """If `lenient`, even a malformed keyword is only left out. Otherwise it raises `Unenforceable`."""

    def __init__(self, schema: JsonObject, lenient: bool) -> None:
        self.root = normalise(schema)
        self._lenient = lenient
        self.exact = True  # until something has been left out
        self._visits = 0

    def of(self, schema: Any, references: tuple[str, ...] = ()) -> list[JsonObject]:
        """The alternatives of a part of `root`. There are none if no value meets it."""
        if schema is True:
            return [{}]
        if schema is False:
            return []
        self._visits += 1
        if self._visits > _MAX_VISITS:
            raise Unenforceable("$ref", "or allOf expands too far")
        own = self._keywords(schema)
        # A value must meet the schema's own keywords, and one alternative from each of these lists.
        demands = [self.of(part, references) for part in own.pop("allOf", [])]
        if "$ref" in own:
            demands.append(self._follow(own.pop("$ref"), references))
        for keyword in ("anyOf", "oneOf"):
            if keyword in own:
                branches = [self.of(option, references) for option in own.pop(keyword)]
                if keyword == "oneOf" and not _exclusive(branches):
                    self.exact = False  # A grammar cannot refuse a value for meeting two branches.
                demands.append(_with_enums_joined(list(chain.from_iterable(branches))))
        return self._combinations(own, demands)

    def refuse(self, keyword: str, reason: str) -> None:
        self.exact = False
        if not self._lenient:
            raise Unenforceable(keyword, reason)

    def _combinations(self, own: JsonObject, demands: list[list[JsonObject]]) -> list[JsonObject]:
        options = [own]
        for choices in demands:
            if len(options) > 1 and len(options) * len(choices) > _MAX_ALTERNATIVES:
                self.exact = False
            else:
                options = [self._both(first, second) for first, second in product(options, choices)]
        return [option for option in options if option.get("enum") != []]

    def _follow(self, reference: str, references: tuple[str, ...]) -> list[JsonObject]:
        target = resolve_reference(self.root, reference)
        if target is None or reference in references:
            self.refuse("$ref", "must point at another part of the same schema")
            return [{}]
        return self.of(target, (*references, reference))

    def _keywords(self, schema: Any) -> JsonObject:
        """The keywords that a grammar can enforce, with `type` as a list and `const` as an `enum`."""
        if not isinstance(schema, dict):
            self.refuse("properties", f"or another keyword holds {json.dumps(schema)[:40]}, not a schema")
            return {}
        if not UNENFORCED.isdisjoint(schema):
            self.exact = False
        own = {}
        for key, value in schema.items():
            if key not in ENFORCED:
                continue
            if fault := fault_in(key, value):
                self.refuse(key, fault)
            elif key == "type":
                own[key] = as_list(value)
            elif not is_no_bound(key, value):
                own[key] = value
        _approximate_rules_for_keys(own, schema)
        if "const" in own:
            constant = own.pop("const")
            return self._both({"enum": [constant]}, own)
        return own

    def _both(self, first: JsonObject, second: JsonObject) -> JsonObject:
        """One alternative that demands all that these two do."""
        merged = first | second
        if not first or not second:
            return merged
        for key in first.keys() & second.keys():
            if key == "type":
                merged[key] = [name for name in types_of(first) if name in types_of(second)]
            elif key not in ("properties", "prefixItems"):
                merged[key] = self._stricter(key, first[key], second[key])
        if "properties" in merged:
            names = first.get("properties", {}) | second.get("properties", {})
            merged["properties"] = {name: _all_of(member_of(first, name), member_of(second, name)) for name in names}
        if "prefixItems" in merged:
            count = max(len(first.get("prefixItems", ())), len(second.get("prefixItems", ())))
            merged["prefixItems"] = [_all_of(item_of(first, index), item_of(second, index)) for index in range(count)]
        return merged

    def _stricter(self, keyword: str, first: Any, second: Any) -> Any:
        """Combines two values of the same keyword."""
        if keyword == "enum":
            allowed = set(map(json.dumps, second))
            return [value for value in first if json.dumps(value) in allowed]
        if keyword == "required":
            return list(dict.fromkeys(first + second))
        if keyword in _LOWER_BOUNDS:
            return max(first, second)
        if keyword in _UPPER_BOUNDS:
            return min(first, second)
        if keyword in ("items", "additionalProperties"):
            if isinstance(first, bool) and isinstance(second, bool):
                return first and second
            return _all_of(first, second)
        if first != second:  # A grammar holds a value to only one pattern, format or divisor.
            self.exact = False
        return second


def _approximate_rules_for_keys(own: JsonObject, schema: JsonObject) -> None:
    """Adds to `own` as much of `patternProperties` and `propertyNames` as enforced keywords can say."""
    by_pattern = schema.get("patternProperties")
    if isinstance(by_pattern, dict):
        own["additionalProperties"] = {"anyOf": [*by_pattern.values(), own.get("additionalProperties", True)]}
    names = [name for name in constants_of(schema.get("propertyNames")) if isinstance(name, str)]
    if names:
        own["properties"] = {name: member_of(own, name) for name in names}
        own["additionalProperties"] = False


def _all_of(*schemas: Any) -> Any:
    """The result is flat and has no repeats. Otherwise a schema that refers to itself would grow at each depth."""
    parts = []
    for schema in schemas:
        if isinstance(schema, dict) and len(schema) == 1 and isinstance(schema.get("allOf"), list):
            parts += schema["allOf"]
        else:
            parts.append(schema)
    by_text = {json.dumps(part): part for part in parts if part is not True}
    distinct = [by_text[text] for text in sorted(by_text)]
    if len(distinct) == 1:
        return distinct[0]
    return {"allOf": distinct}


def _exclusive(branches: list[list[JsonObject]]) -> bool:
    """Whether no value can meet two branches. If it would take too long to tell, the validator is left to check."""
    listed = []  # Options that list their values need no comparing in pairs, since a dict finds any overlap.
    others = []
    branch_of: dict[Any, int] = {}
    for branch, options in enumerate(branches):
        for option in options:
            if not _lists_scalars(option):
                others.append((branch, option))
                continue
            listed.append((branch, option))
            for value in option["enum"]:
                if branch_of.setdefault(value, branch) != branch:
                    return False
    if len(others) * (len(others) + len(listed)) > _MAX_COMPARISONS:
        return False
    for (branch, option), (other_branch, other) in chain(combinations(others, 2), product(others, listed)):
        if branch != other_branch and not _disjoint(option, other):
            return False
    return True


def _lists_scalars(option: JsonObject) -> bool:
    return "enum" in option and not any(isinstance(value, list | dict) for value in option["enum"])


def _with_enums_joined(options: list[JsonObject]) -> list[JsonObject]:
    """Generators write a choice of titled constants as one option each. As one list they make one terminal."""
    joined: dict[str, JsonObject] = {}  # by their other keywords
    others = []
    for option in options:
        if "enum" in option:
            emptied: JsonObject = option | {"enum": []}
            group = joined.setdefault(json.dumps(emptied), emptied)
            group["enum"] += option["enum"]
        else:
            others.append(option)
    return [*joined.values(), *others]


def _disjoint(first: JsonObject, second: JsonObject) -> bool:
    """Whether it is certain that no value meets both."""
    shared_types = set(types_of(first)) & set(types_of(second))
    if not shared_types or _list_different_values(first, second):
        return True
    if shared_types != {"object"}:
        return False
    # Objects may be told apart by a tag: a required key whose values differ.
    tags = {*first.get("required", []), *second.get("required", [])}
    return any(_list_different_values(member_of(first, tag), member_of(second, tag)) for tag in tags)


def _list_different_values(first: Any, second: Any) -> bool:
    first_values = constants_of(first)
    second_values = constants_of(second)
    if not first_values or not second_values:
        return False
    return not any(value in second_values for value in first_values)
