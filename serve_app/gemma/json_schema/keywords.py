"""Which keywords a grammar can enforce, and how to read those of one plain schema."""

from typing import Any

from serve_app.conversation import JsonObject

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# Each keyword, with the Python types that its value may have.
ENFORCED: dict[str, type | tuple[type, ...]] = {
    "type": (str, list), "enum": list, "const": object, "$ref": str, "allOf": list, "anyOf": list, "oneOf": list,
    "properties": dict, "required": list, "additionalProperties": _SCHEMA,
    "items": _SCHEMA, "prefixItems": list, "minItems": int, "maxItems": int,
    "pattern": str, "format": str, "minLength": int, "maxLength": int,
    "minimum": _NUMBER, "maximum": _NUMBER, "exclusiveMinimum": _NUMBER, "exclusiveMaximum": _NUMBER,
    "multipleOf": _NUMBER,
}  # fmt: skip
UNENFORCED = {
    "not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "minProperties", "maxProperties",
    "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef",
}  # fmt: skip


def fault_in(keyword: str, value: Any) -> str | None:
    """What is wrong with the value of an enforced keyword, if anything."""
    if not issubclass(type(value), ENFORCED[keyword]):
        return "has a value of the wrong type"
    if keyword == "type" and not all(name in TYPES for name in as_list(value)):
        return "names no JSON type"
    if keyword == "multipleOf" and value <= 0:
        return "must be above zero"
    if keyword == "required" and not all(isinstance(name, str) for name in value):
        return "must list names"
    return None


def as_list(declared: Any) -> list[Any]:
    """The keyword `type` may hold either one name or a list of them."""
    return declared if isinstance(declared, list) else [declared]


def types_of(option: JsonObject) -> list[str]:
    """The types that it allows. Every integer is also a number, so "number" brings "integer" with it."""
    listed = option.get("type", TYPES)
    return [name for name in TYPES if name in listed or (name == "integer" and "number" in listed)]


def member_of(option: JsonObject, name: str) -> Any:
    """The schema of an object's value under this key."""
    return option.get("properties", {}).get(name, option.get("additionalProperties", True))


def item_of(option: JsonObject, index: int) -> Any:
    """The schema of a list's item at this index."""
    firsts = option.get("prefixItems", ())
    if index < len(firsts):
        return firsts[index]
    return option.get("items", True)


def constants_of(schema: Any) -> list[Any]:
    """The values that `const` or `enum` lists, if the schema has either."""
    if not isinstance(schema, dict):
        return []
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return schema["enum"]
    return []
