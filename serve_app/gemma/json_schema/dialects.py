"""Bring a JSON Schema, in whichever dialect its generator wrote, to draft 2020-12.

The prompt, the grammar, the reader of calls and the validator all start from this one form.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.keywords import as_list

SAFE_INTEGER = 2**53 - 1
_SUBSCHEMAS = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_DEMAND_NOTHING = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("minProperties", 0)]
_STAY_OUTSIDE = ("description", "title", "default", "examples", "$defs", "definitions")  # of a nullable's `anyOf`
# Steps of a reference that name a keyword of an old draft, and not a property that has the same name.
_STEP_INTO_A_TUPLE = re.compile(r"(?<!/properties)/items(?=/\d+(/|$))")
_STEP_INTO_ADDITIONAL_ITEMS = re.compile(r"(?<!/properties)/additionalItems(?=/|$)")


def normalise(schema: JsonObject) -> JsonObject:
    """What is malformed is left as it is, for whoever needs that part to refuse or to skip."""
    return _normalised(schema, dict(_named_places(schema, "#")))


def _named_places(node: Any, pointer: str) -> Iterator[tuple[str, str]]:
    """Each `$anchor` and `$id`, as a reference spells it, with the pointer to its place."""
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, dict):
        children = node.items()
        for keyword, mark in (("$anchor", "#"), ("$id", "")):
            if isinstance(node.get(keyword), str):
                yield mark + node[keyword].removesuffix("#"), pointer
    elif isinstance(node, list):
        children = enumerate(node)
    for key, child in children:
        if isinstance(child, dict | list):
            step = str(key).replace("~", "~0").replace("/", "~1")  # JSON Pointer's escapes
            yield from _named_places(child, f"{pointer}/{quote(step)}")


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
            value = _as_pointer(value, places)
        if (key, value) not in _DEMAND_NOTHING:
            result[key] = value
    _update_tuples(result)
    _update_exclusive_bounds(result)
    _update_dependencies(result)
    _update_required(result, schema.get("properties"))
    _lower_type_names(result)
    if result.pop("nullable", False) is True:  # OpenAPI's keyword
        return _allowing_null(result)
    return result


def _as_pointer(reference: str, places: dict[str, str]) -> str:
    """A reference by `$anchor` or `$id` becomes a pointer from the root."""
    if reference in places:
        return places[reference]
    base, _, rest = reference.partition("#")
    if base and base in places:
        return places[base] + rest
    return reference


def is_no_bound(key: str, value: Any) -> bool:
    """Generators put the range of a double or a 64-bit integer on every number."""
    if not isinstance(value, int | float):
        return False
    if key in ("maximum", "exclusiveMaximum"):
        return value >= SAFE_INTEGER
    if key in ("minimum", "exclusiveMinimum"):
        return value <= -SAFE_INTEGER
    return False


def resolve_reference(root: JsonObject, reference: str) -> Any:
    """The schema that a local `$ref` points at, or None. Remote references are never fetched."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict):
            return None
        node = node.get(step)
    return node


def _update_tuples(schema: JsonObject) -> None:
    """Older drafts list a tuple's schemas in `items`, and give the schema of the rest in `additionalItems`."""
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if rest is not None:
            schema["items"] = rest
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = _STEP_INTO_A_TUPLE.sub("/prefixItems", schema["$ref"])
        schema["$ref"] = _STEP_INTO_ADDITIONAL_ITEMS.sub("/items", schema["$ref"])


def _update_exclusive_bounds(schema: JsonObject) -> None:
    """In draft 4, `exclusiveMinimum` is a boolean that changes the meaning of `minimum`."""
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool):
            is_exclusive = schema.pop(exclusive)
            if is_exclusive and bound in schema:
                schema[exclusive] = schema.pop(bound)


def _update_dependencies(schema: JsonObject) -> None:
    """Later drafts split `dependencies` into two keywords."""
    if not isinstance(schema.get("dependencies"), dict):
        return
    for name, needs in schema.pop("dependencies").items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        entries = {name: needs}
        if isinstance(schema.get(keyword), dict):
            entries |= schema[keyword]
        schema[keyword] = entries


def _update_required(schema: JsonObject, given_properties: Any) -> None:
    """Draft 3 marks a property itself as required. Only the properties as they were given still have that mark."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    listed = schema.get("required", [])
    if not isinstance(given_properties, dict) or not isinstance(listed, list):
        return
    marked = [
        name for name, each in given_properties.items() if isinstance(each, dict) and each.get("required") is True
    ]
    if marked:
        schema["required"] = listed + [name for name in marked if name not in listed]


def _lower_type_names(schema: JsonObject) -> None:
    """Gemini's clients write them in capitals."""
    declared = schema.get("type")
    if isinstance(declared, str):
        schema["type"] = declared.lower()
    elif isinstance(declared, list):
        schema["type"] = [name.lower() if isinstance(name, str) else name for name in declared]


def _allowing_null(schema: JsonObject) -> JsonObject:
    if "properties" in schema:  # Were it wrapped in `anyOf`, references to its properties would break.
        schema.setdefault("type", "object")
    if "type" not in schema or schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        outside = {key: schema.pop(key) for key in _STAY_OUTSIDE if key in schema}
        return outside | {"anyOf": [schema, {"type": "null"}]}
    schema["type"] = as_list(schema["type"])
    if "null" not in schema["type"]:
        schema["type"] = [*schema["type"], "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema
