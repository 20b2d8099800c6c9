"""Bring a JSON Schema, in whichever dialect its generator wrote, to draft 2020-12.

The prompt, the grammar, the reader of calls and the validator all start from this one form.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from serve_app.conversation import JsonObject

SAFE_INTEGER = 2**53 - 1
_SUBSCHEMAS = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_DEMAND_NOTHING = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("minProperties", 0)]
_STAY_OUTSIDE = ("description", "title", "default", "examples", "$defs", "definitions")


def normalise(schema: JsonObject) -> JsonObject:
    """What is malformed is left as it is, for whoever needs that part to refuse or to skip."""
    return _normalised(schema, dict(_named_places(schema, "#")))


def _named_places(node: Any, pointer: str) -> Iterator[tuple[str, str]]:
    """Each `$anchor` and `$id`, as a reference spells it, with the pointer to its place."""
    if isinstance(node, dict):
        for keyword, mark in (("$anchor", "#"), ("$id", "")):
            if isinstance(node.get(keyword), str):
                yield mark + node[keyword].removesuffix("#"), pointer
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if isinstance(child, dict | list):
            yield from _named_places(child, f"{pointer}/{quote(str(key).replace('~', '~0').replace('/', '~1'))}")


def _normalised(schema: Any, places: dict[str, str]) -> Any:
    if not isinstance(schema, dict):
        return schema
    result: JsonObject = {}
    for key, value in schema.items():
        is_unset = value is None and key not in ("const", "default")  # as Go and Java write an empty list
        if is_unset or key in ("$schema", "$id"):
            continue
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            value = {name: _normalised(each, places) for name, each in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            value = [_normalised(each, places) for each in value]
        elif key in _SUBSCHEMAS:
            value = _normalised(value, places)
        elif key == "$ref" and isinstance(value, str):
            base, _, rest = value.partition("#")
            value = places.get(value) or (places[base] + rest if base and base in places else value)
        if (key, value) not in _DEMAND_NOTHING:
            result[key] = value
    _update_old_drafts(result, schema)
    return _from_openapi(result)


def is_no_bound(key: str, value: Any) -> bool:
    """Generators put the range of a double or a 64-bit integer on every number."""
    sign = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}.get(key, 0)
    return isinstance(value, int | float) and sign * value >= SAFE_INTEGER


def resolve_reference(root: JsonObject, reference: str) -> Any:
    """The schema that a local `$ref` points at, or None. Remote references are never fetched."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step) if isinstance(node, dict) else None
    return node


def _update_old_drafts(schema: JsonObject, given: JsonObject) -> None:
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema |= {} if rest is None else {"items": rest}
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"(?<!/properties)/items(?=/\d+(/|$))", "/prefixItems", schema["$ref"])
        schema["$ref"] = re.sub(r"(?<!/properties)/additionalItems(?=/|$)", "/items", schema["$ref"])
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), dict):
        for name, needs in schema.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            schema[keyword] = {name: needs} | (schema[keyword] if isinstance(schema.get(keyword), dict) else {})
    # Draft 3 marks a property itself as required.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    properties = given["properties"].items() if isinstance(given.get("properties"), dict) else ()
    marked = [name for name, each in properties if isinstance(each, dict) and each.get("required") is True]
    if marked and isinstance(listed := schema.get("required", []), list):
        schema["required"] = listed + [name for name in marked if name not in listed]


def _from_openapi(schema: JsonObject) -> JsonObject:
    """Types in capitals, as Gemini's clients write them, and `nullable`."""
    declared = schema.get("type")
    is_nullable = schema.pop("nullable", False) is True
    if isinstance(declared, str):
        schema["type"] = declared.lower()
    elif isinstance(declared, list):
        schema["type"] = [name.lower() if isinstance(name, str) else name for name in declared]
    if not is_nullable:
        return schema
    if "properties" in schema:  # Were it wrapped, references to its properties would break.
        schema.setdefault("type", "object")
    if "type" not in schema or schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        outside = {key: schema.pop(key) for key in _STAY_OUTSIDE if key in schema}
        return outside | {"anyOf": [schema, {"type": "null"}]}
    types = schema["type"] if isinstance(declared, list) else [schema["type"]]
    schema["type"] = types if "null" in types else [*types, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema
