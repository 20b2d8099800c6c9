"""Reduce a JSON Schema to the form in which the model reads tools, losing nothing that it could use."""

from collections.abc import Iterable
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest
from serve_app.gemma.json_schema.dialects import is_no_bound, normalise, resolve_reference

MAX_SCHEMA_CHARACTERS = 2**21
MAX_SCHEMA_DEPTH = 48

_NODE_CHARACTERS = 24  # what the smallest schema counts for
_NOISE = {"$comment", "$anchor", "$defs", "definitions", "title", "strict", "discriminator"}
_SUBSCHEMAS = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_SCHEMA_LISTS = {"anyOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_TYPE_NAMES = {str: "STRING", bool: "BOOLEAN", int: "INTEGER", float: "NUMBER", list: "ARRAY", dict: "OBJECT"}


def simplify(schema: JsonObject) -> JsonObject:
    """References resolved, `allOf` merged, null as `nullable`, and types in capitals."""
    return _Simplifier().simplify(schema)


def check_size(schemas: Iterable[JsonObject]) -> None:
    """A few references can expand without end, so the limit is on what a request's schemas become, together."""
    simplifier = _Simplifier()
    for schema in schemas:
        simplifier.simplify(schema)


class _Simplifier:
    def __init__(self) -> None:
        self._characters = 0

    def simplify(self, schema: JsonObject) -> JsonObject:
        self._root = normalise(schema)
        return self.visit(self._root, ("#",), 0)

    def visit(self, schema: Any, open_references: tuple[str, ...], depth: int) -> JsonObject:
        self._count(_NODE_CHARACTERS, depth)
        if not isinstance(schema, dict):
            return {}

        def child(node: Any) -> JsonObject:
            return self.visit(node, open_references, depth + 1)

        result: JsonObject = {}
        for key, value in schema.items():
            key = "anyOf" if key == "oneOf" else key
            if key in _SCHEMA_MAPS and isinstance(value, dict):
                self._count(sum(map(len, value)), depth)
                result[key] = {name: child(node) for name, node in value.items() if node is not False}
            elif key in _SCHEMA_LISTS and isinstance(value, list):
                result[key] = [child(node) for node in value]
            elif key in _SUBSCHEMAS:
                result[key] = child(value)
            elif key not in ("$ref", "allOf") and not _is_noise(key, value):
                self._count(len(key) + len(str(value)), depth)
                result[key] = value
        result = _with_plain_type(result)
        if isinstance(schema.get("$ref"), str):
            result = _merge(self._follow(schema["$ref"], open_references, depth), result)
        for part in schema["allOf"] if isinstance(schema.get("allOf"), list) else []:
            result = _merge(child(part), result)
        return _without_empties(_with_plain_alternatives(result))

    def _follow(self, reference: str, open_references: tuple[str, ...], depth: int) -> JsonObject:
        self._count(len(reference), depth)
        target = resolve_reference(self._root, reference)
        if target is None:
            return {"$ref": reference}
        if reference in open_references:
            kind = target.get("type") if isinstance(target, dict) else None
            return _with_plain_type({"description": "Recursive: shaped like the value that holds it.", "type": kind})
        return self.visit(target, (*open_references, reference), depth + 1)

    def _count(self, characters: int, depth: int) -> None:
        self._characters += characters
        if self._characters > MAX_SCHEMA_CHARACTERS or depth > MAX_SCHEMA_DEPTH:
            raise InvalidRequest(
                f"The schemas are too large: with each $ref expanded they may have {MAX_SCHEMA_CHARACTERS:,} "
                f"characters in all, nested {MAX_SCHEMA_DEPTH} deep.",
                "tools",
            )


def _is_noise(key: str, value: Any) -> bool:
    return key in _NOISE or is_no_bound(key, value)


def _with_plain_type(schema: JsonObject) -> JsonObject:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    declared = schema.pop("type", None)
    names = [name.upper() for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)]
    if isinstance(schema.get("enum"), list):
        names = names or [_TYPE_NAMES.get(type(value), "NULL") for value in schema["enum"]]
        schema["enum"] = [value for value in schema["enum"] if value is not None]
    if not names:
        names = ["OBJECT"] if "properties" in schema else ["ARRAY"] if schema.keys() & {"items", "prefixItems"} else []
    types = [name for name in dict.fromkeys(names) if name != "NULL"]
    if "NULL" in names:
        schema["nullable"] = True
    if len(types) > 1:
        schema.setdefault("anyOf", [{"type": name} for name in types])
    elif names:
        schema["type"] = types[0] if types else "NULL"
    return schema


def _with_plain_alternatives(schema: JsonObject) -> JsonObject:
    listed = schema.pop("anyOf", None)
    if not isinstance(listed, list):
        return schema
    options = [option for option in listed if option.get("type") != "NULL"]
    if len(options) < len(listed):
        schema["nullable"] = True
    if len(options) == 1:
        return _merge(options[0], schema)
    types = {option.get("type") for option in options}
    shared = {"type": types.pop()} if len(types) == 1 and None not in types else {}
    if shared and all(option.keys() == {"enum", "type"} and isinstance(option["enum"], list) for option in options):
        return shared | schema | {"enum": [value for option in options for value in option["enum"]]}
    return shared | schema | {"anyOf": options}


def _merge(base: JsonObject, over: JsonObject) -> JsonObject:
    merged = base | over
    if isinstance(base.get("properties"), dict) and isinstance(over.get("properties"), dict):
        first = base["properties"]
        second = over["properties"]
        merged["properties"] = first | {name: _merge(first.get(name, {}), node) for name, node in second.items()}
    if isinstance(base.get("required"), list) and isinstance(over.get("required"), list):
        merged["required"] = list(dict.fromkeys(map(str, over["required"] + base["required"])))
    return merged


def _without_empties(schema: JsonObject) -> JsonObject:
    """An empty default or example says something; an empty description or list of properties does not."""
    return {key: value for key, value in schema.items() if value not in ({}, [], "", None) or key == "default"}
