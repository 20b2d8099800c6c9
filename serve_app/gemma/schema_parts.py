"""Take a JSON Schema apart into plain alternatives, with no `$ref`, `allOf`, `anyOf` or `oneOf` at the top."""

import json
from itertools import combinations
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.tool_schema import resolve_reference

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_MAX_ALTERNATIVES = 256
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
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties",
    "additionalItems", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
HARMLESS = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("minProperties", 0)]


class Unenforceable(Exception):
    def __init__(self, keyword: str, reason: str = "is not supported") -> None:
        super().__init__(f"the keyword {keyword!r} {reason}")


class Alternatives:
    """If `lenient`, what cannot be enforced is left out rather than refused."""

    def __init__(self, root: JsonObject, lenient: bool) -> None:
        self._root, self._lenient = root, lenient

    def of(self, schema: Any, references: tuple[str, ...] = ()) -> list[JsonObject]:
        """Empty for a schema that nothing meets."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        own = self._keywords(schema)
        combined = {key: own.pop(key) for key in ("$ref", "allOf", "anyOf", "oneOf") if key in own}
        factors = [self.of(part, references) for part in combined.get("allOf", [])]
        if "$ref" in combined:
            factors.append(self._follow(combined["$ref"], references))
        for keyword in ("anyOf", "oneOf"):
            if keyword in combined:
                branches = [self.of(option, references) for option in combined[keyword]]
                if keyword == "oneOf" and not self._lenient and not _exclusive(branches):
                    raise Unenforceable("oneOf", "needs options of different types, or a const that tells them apart")
                factors.append([option for branch in branches for option in branch])
        options = [own]
        for factor in factors:
            if len(options) * len(factor) > _MAX_ALTERNATIVES:
                raise Unenforceable("anyOf", f"expands to more than {_MAX_ALTERNATIVES} alternatives")
            options = [_both(first, second) for first in options for second in factor]
        return options

    def _follow(self, reference: str, references: tuple[str, ...]) -> list[JsonObject]:
        target = resolve_reference(self._root, reference)
        if target is None or reference in references:
            raise Unenforceable("$ref", "must point at another part of the same schema")
        return self.of(target, (*references, reference))

    def _keywords(self, schema: Any) -> JsonObject:
        if not isinstance(schema, dict):
            raise Unenforceable("properties", f"or another keyword holds {json.dumps(schema)[:40]}, not a schema")
        for key, value in schema.items():
            if key in _UNENFORCED and (key, value) not in HARMLESS and not self._lenient:
                raise Unenforceable(key)
            if key in _ENFORCED and not isinstance(value, _ENFORCED[key]):
                raise Unenforceable(key, "has a value of the wrong type")
        own = {key: value for key, value in schema.items() if key in _ENFORCED}
        if "const" in own:
            own = _both({"enum": [own.pop("const")]}, own)
        if "type" in own:
            own["type"] = [own["type"]] if isinstance(own["type"], str) else own["type"]
            if not all(name in TYPES for name in own["type"]):
                raise Unenforceable("type", "names no JSON type")
        if not all(isinstance(name, str) for name in own.get("required", [])):
            raise Unenforceable("required", "must list names")
        return own


def types_of(option: JsonObject) -> list[str]:
    listed = option.get("type", TYPES)
    return [name for name in TYPES if name in listed or (name == "integer" and "number" in listed)]


def _both(first: JsonObject, second: JsonObject) -> JsonObject:
    merged = first | second
    for key in first.keys() & second.keys() - {"properties"}:
        a, b = first[key], second[key]
        if key == "type":
            merged[key] = [name for name in types_of(first) if name in types_of(second)]
        elif key == "enum":
            merged[key] = [value for value in a if json.dumps(value) in map(json.dumps, b)]
        elif key == "required":
            merged[key] = list(dict.fromkeys(a + b))
        elif key.lower().startswith(("min", "exclusivemin", "max", "exclusivemax")):
            merged[key] = max(a, b) if "min" in key.lower() else min(a, b)
        elif key in ("items", "additionalProperties"):
            merged[key] = a and b if isinstance(a, bool) and isinstance(b, bool) else {"allOf": [a, b]}
        elif a != b:
            raise Unenforceable(key, "applies twice to one value")
    for one, other in ((first, second), (second, first)):
        if "prefixItems" in one and "items" in other:
            raise Unenforceable("prefixItems", "meets another schema's items")
    if first and second and "properties" in merged:
        names = first.get("properties", {}) | second.get("properties", {})
        merged["properties"] = {name: _all_of([_member(first, name), _member(second, name)]) for name in names}
    return merged


def _member(option: JsonObject, name: str) -> Any:
    return option.get("properties", {}).get(name, option.get("additionalProperties", True))


def _all_of(schemas: list[Any]) -> Any:
    strict = [schema for schema in schemas if schema is not True]
    return strict[0] if len(strict) == 1 else {"allOf": strict}


def _exclusive(branches: list[list[JsonObject]]) -> bool:
    return all(_disjoint(a, b) for first, second in combinations(branches, 2) for a in first for b in second)


def _disjoint(first: JsonObject, second: JsonObject) -> bool:
    shared = set(types_of(first)) & set(types_of(second))
    if not shared or ("enum" in first and "enum" in second and not any(v in second["enum"] for v in first["enum"])):
        return True
    tags = {*first.get("required", []), *second.get("required", [])} if shared == {"object"} else set()
    pairs = [(_constants(_member(first, tag)), _constants(_member(second, tag))) for tag in tags]
    return any(a and b and not any(value in b for value in a) for a, b in pairs)


def _constants(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []
