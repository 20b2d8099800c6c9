"""Take a schema apart into plain alternatives, with no `$ref`, `allOf`, `anyOf` or `oneOf` at the top.

They hold only what a grammar can enforce. A keyword that it cannot is left out, and loosens nothing else.
"""

import json
from itertools import chain, combinations, product
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.dialects import is_no_bound, normalise, resolve_reference

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_MAX_ALTERNATIVES = 256
_MAX_VISITS = 300_000
_MAX_COMPARISONS = 50_000
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
_ENFORCED: dict[str, type | tuple[type, ...]] = {
    "type": (str, list), "enum": list, "const": object, "$ref": str, "allOf": list, "anyOf": list, "oneOf": list,
    "properties": dict, "required": list, "additionalProperties": _SCHEMA,
    "items": _SCHEMA, "prefixItems": list, "minItems": int, "maxItems": int,
    "pattern": str, "format": str, "minLength": int, "maxLength": int,
    "minimum": _NUMBER, "maximum": _NUMBER, "exclusiveMinimum": _NUMBER, "exclusiveMaximum": _NUMBER,
    "multipleOf": _NUMBER,
}  # fmt: skip
_UNENFORCED = {
    "not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "minProperties", "maxProperties",
    "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef",
}  # fmt: skip


class Unenforceable(Exception):
    """The schema is malformed, or no value could meet it."""

    def __init__(self, keyword: str, reason: str) -> None:
        super().__init__(f"the keyword {keyword!r} {reason}")


class Alternatives:
    """If `lenient`, even a malformed keyword is only left out."""

    def __init__(self, schema: JsonObject, lenient: bool) -> None:
        self.root = normalise(schema)
        self._lenient = lenient
        self.exact = True  # until something has been left out
        self._visits = 0

    def of(self, schema: Any, references: tuple[str, ...] = ()) -> list[JsonObject]:
        """For a part of `root`. Empty if nothing meets it."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        self._visits += 1
        if self._visits > _MAX_VISITS:
            raise Unenforceable("$ref", "or allOf expands too far")
        own = self._keywords(schema)
        combined = {key: own.pop(key) for key in ("$ref", "allOf", "anyOf", "oneOf") if key in own}
        factors = [self.of(part, references) for part in combined.get("allOf", [])]
        if "$ref" in combined:
            factors.append(self._follow(combined["$ref"], references))
        for keyword in (each for each in ("anyOf", "oneOf") if each in combined):
            branches = [self.of(option, references) for option in combined[keyword]]
            self.exact &= keyword == "anyOf" or _exclusive(branches)
            factors.append(_with_enums_joined([option for branch in branches for option in branch]))
        options = [own]
        for factor in factors:
            if len(options) > 1 and len(options) * len(factor) > _MAX_ALTERNATIVES:
                self.exact = False
            else:
                options = [self._both(first, second) for first in options for second in factor]
        return [option for option in options if option.get("enum") != []]

    def refuse(self, keyword: str, reason: str) -> None:
        self.exact = False
        if not self._lenient:
            raise Unenforceable(keyword, reason)

    def _follow(self, reference: str, references: tuple[str, ...]) -> list[JsonObject]:
        target = resolve_reference(self.root, reference)
        if target is None or reference in references:
            self.refuse("$ref", "must point at another part of the same schema")
            return [{}]
        return self.of(target, (*references, reference))

    def _keywords(self, schema: Any) -> JsonObject:
        if not isinstance(schema, dict):
            self.refuse("properties", f"or another keyword holds {json.dumps(schema)[:40]}, not a schema")
            return {}
        self.exact &= _UNENFORCED.isdisjoint(schema)
        own = {}
        for key, value in schema.items():
            if key in _ENFORCED and (fault := _fault(key, value)):
                self.refuse(key, fault)
            elif key in _ENFORCED and not is_no_bound(key, value):
                own[key] = [value] if key == "type" and isinstance(value, str) else value
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            own["additionalProperties"] = {"anyOf": [*by_pattern.values(), own.get("additionalProperties", True)]}
        if names := [name for name in _constants(schema.get("propertyNames")) if isinstance(name, str)]:
            own |= {"properties": {name: member_of(own, name) for name in names}, "additionalProperties": False}
        return self._both({"enum": [own.pop("const")]}, own) if "const" in own else own

    def _both(self, first: JsonObject, second: JsonObject) -> JsonObject:
        merged = first | second
        for key in first.keys() & second.keys() - {"properties"}:
            a = first[key]
            b = second[key]
            if key == "type":
                merged[key] = [name for name in types_of(first) if name in types_of(second)]
            elif key == "enum":
                allowed = set(map(json.dumps, b))
                merged[key] = [value for value in a if json.dumps(value) in allowed]
            elif key == "required":
                merged[key] = list(dict.fromkeys(a + b))
            elif key.lower().startswith(("min", "exclusivemin", "max", "exclusivemax")):
                merged[key] = max(a, b) if "min" in key.lower() else min(a, b)
            elif key in ("items", "additionalProperties"):
                merged[key] = a and b if isinstance(a, bool) and isinstance(b, bool) else _all_of(a, b)
            elif key != "prefixItems":
                self.exact &= a == b  # A grammar holds a value to only one pattern, format or divisor.
        if first and second and "properties" in merged:
            names = first.get("properties", {}) | second.get("properties", {})
            merged["properties"] = {name: _all_of(member_of(first, name), member_of(second, name)) for name in names}
        if first and second and "prefixItems" in merged:
            places = range(max(len(each.get("prefixItems", ())) for each in (first, second)))
            merged["prefixItems"] = [_all_of(item_of(first, index), item_of(second, index)) for index in places]
        return merged


def types_of(option: JsonObject) -> list[str]:
    listed = option.get("type", TYPES)
    return [name for name in TYPES if name in listed or (name == "integer" and "number" in listed)]


def member_of(option: JsonObject, name: str) -> Any:
    return option.get("properties", {}).get(name, option.get("additionalProperties", True))


def item_of(option: JsonObject, index: int) -> Any:
    firsts = option.get("prefixItems", ())
    return firsts[index] if index < len(firsts) else option.get("items", True)


def _fault(key: str, value: Any) -> str | None:
    if not issubclass(type(value), _ENFORCED[key]):
        return "has a value of the wrong type"
    if key == "type" and not all(name in TYPES for name in ([value] if isinstance(value, str) else value)):
        return "names no JSON type"
    if key == "multipleOf" and value <= 0:
        return "must be above zero"
    return "must list names" if key == "required" and not all(isinstance(name, str) for name in value) else None


def _all_of(*schemas: Any) -> Any:
    """Flat and without repeats, or a schema that refers to itself would make a new one at each depth."""
    nested = (
        each["allOf"] if isinstance(each, dict) and isinstance(each.get("allOf"), list) and len(each) == 1 else [each]
        for each in schemas
    )
    distinct = {json.dumps(each): each for group in nested for each in group if each is not True}
    strict = [distinct[key] for key in sorted(distinct)]
    return strict[0] if len(strict) == 1 else {"allOf": strict}


def _exclusive(branches: list[list[JsonObject]]) -> bool:
    """False also where it would take too long to tell, which leaves the matter to the validator."""
    options = [(index, option) for index, branch in enumerate(branches) for option in branch]
    listed = [(index, option) for index, option in options if _lists_scalars(option)]
    owners: dict[Any, int] = {}
    if any(owners.setdefault(value, index) != index for index, option in listed for value in option["enum"]):
        return False
    others = [(index, option) for index, option in options if not _lists_scalars(option)]
    if len(others) * len(options) > _MAX_COMPARISONS:
        return False
    pairs = chain(combinations(others, 2), product(others, listed))
    return all(index == other or _disjoint(first, second) for (index, first), (other, second) in pairs)


def _lists_scalars(option: JsonObject) -> bool:
    return "enum" in option and not any(isinstance(value, list | dict) for value in option["enum"])


def _with_enums_joined(options: list[JsonObject]) -> list[JsonObject]:
    """Generators write a choice of titled constants as one option each. As one list they make one terminal."""
    joined: dict[str, JsonObject] = {}
    for option in options:
        if "enum" in option:
            rest: JsonObject = option | {"enum": []}
            joined.setdefault(json.dumps(rest), rest)["enum"].extend(option["enum"])
    return [*joined.values(), *(option for option in options if "enum" not in option)]


def _disjoint(first: JsonObject, second: JsonObject) -> bool:
    shared = set(types_of(first)) & set(types_of(second))
    if not shared or ("enum" in first and "enum" in second and not any(v in second["enum"] for v in first["enum"])):
        return True
    tags = {*first.get("required", []), *second.get("required", [])} if shared == {"object"} else set()
    pairs = [(_constants(member_of(first, tag)), _constants(member_of(second, tag))) for tag in tags]
    return any(a and b and not any(value in b for value in a) for a, b in pairs)


def _constants(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []
