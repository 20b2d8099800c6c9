"""Reduce a JSON Schema to the form in which the model reads tools, losing nothing that it could use."""

from collections.abc import Iterable
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest
from serve_app.gemma.json_schema.dialects import is_no_bound, normalise, resolve_reference
from serve_app.gemma.json_schema.keywords import as_list

MAX_SCHEMA_CHARACTERS = 2**21
MAX_SCHEMA_DEPTH = 48

_NODE_CHARACTERS = 24  # what the smallest schema counts for
_NOISE = {"$comment", "$anchor", "$defs", "definitions", "title", "strict", "discriminator"}
_SUBSCHEMAS = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_SCHEMA_LISTS = {"anyOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_TYPE_NAMES = {str: "STRING", bool: "BOOLEAN", int: "INTEGER", float: "NUMBER", list: "ARRAY", dict: "OBJECT"}


def simplify(schema: JsonObject) -> JsonObject:
    """Resolves references, merges `allOf`, and writes null as `nullable` and types in capitals."""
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
            if key == "oneOf":
                key = "anyOf"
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
        if isinstance(schema.get("allOf"), list):
            for part in schema["allOf"]:
                result = _merge(child(part), result)
        return _without_empties(_with_plain_alternatives(result))

    def _follow(self, reference: str, open_references: tuple[str, ...], depth: int) -> JsonObject:
        self._count(len(reference), depth)
        target = resolve_reference(self._root, reference)
        if target is None:
            return {"$ref": reference}
        if reference in open_references:
            stand_in: JsonObject = {"description": "Recursive: shaped like the value that holds it."}
            if isinstance(target, dict):
                stand_in["type"] = target.get("type")
            return _with_plain_type(stand_in)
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
    """Gives the schema a single `type` where it can. Null becomes `nullable`, and several types become `anyOf`."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    declared = as_list(schema.pop("type", None))
    names = [name.upper() for name in declared if isinstance(name, str)]
    if not names:
        names = _implied_types(schema)
    if isinstance(schema.get("enum"), list):
        schema["enum"] = [value for value in schema["enum"] if value is not None]
    if "NULL" in names:
        schema["nullable"] = True
    types = [name for name in dict.fromkeys(names) if name != "NULL"]
    if len(types) > 1:
        schema.setdefault("anyOf", [{"type": name} for name in types])
    elif types:
        schema["type"] = types[0]
    elif names:
        schema["type"] = "NULL"
    return schema


def _implied_types(schema: JsonObject) -> list[str]:
    values = schema.get("enum")
    if isinstance(values, list) and values:
        return [_TYPE_NAMES.get(type(value), "NULL") for value in values]
    if "properties" in schema:
        return ["OBJECT"]
    if "items" in schema or "prefixItems" in schema:
        return ["ARRAY"]
    return []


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
    if len(types) != 1 or None in types:
        return schema | {"anyOf": options}
    schema = {"type": types.pop()} | schema
    if all(map(_is_only_an_enum, options)):
        return schema | {"enum": [value for option in options for value in option["enum"]]}
    return schema | {"anyOf": options}


def _is_only_an_enum(option: JsonObject) -> bool:
    return option.keys() == {"enum", "type"} and isinstance(option["enum"], list)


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
