"""What a tool's schema says about one of its values, as far as reading a call needs it."""

import json
from functools import cached_property
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.schema_parts import TYPES, Alternatives, item_of, member_of, types_of

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
UNDECLARED_KEY = 2  # its cost in a mended reading


class Expected:
    """A choice of plain alternatives. The parts of a schema are made once, since it may refer to itself."""

    def __init__(self, options: list[JsonObject], alternatives: Alternatives, known: dict[str, "Expected"]) -> None:
        self.options, self._alternatives, self._known = options, alternatives, known

    @classmethod
    def of(cls, schema: JsonObject) -> "Expected":
        alternatives = Alternatives(schema, lenient=True)
        return cls([], alternatives, {}).part(alternatives.root)

    def part(self, *schemas: Any) -> "Expected":
        """Any of these parts of the same schema."""
        key = json.dumps(schemas)
        if key not in self._known:
            options = [option for schema in schemas for option in self._alternatives.of(schema)]
            self._known[key] = Expected(options, self._alternatives, self._known)
        return self._known[key]

    @cached_property
    def types(self) -> set[str]:
        return {name for option in self.options for name in likely_types(option)} or set(TYPES)

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for option in self.options for key in option.get("properties", ())))

    def key_cost(self, key: str) -> int:
        return UNDECLARED_KEY if self.keys and key not in self.keys else 0

    def member(self, key: str) -> "Expected":
        """It has no options if the key is forbidden."""
        objects = [option for option in self.options if "object" in likely_types(option)] or [{}]
        declaring = [option for option in objects if key in option.get("properties", ())]
        return self.part(*(member_of(option, key) for option in declaring or objects))

    def item(self, index: int) -> "Expected":
        arrays = [option for option in self.options if "array" in likely_types(option)] or [{}]
        return self.part(*(item_of(option, index) for option in arrays))


def likely_types(option: JsonObject) -> list[str]:
    """Where `type` is missing, those that the prompt shows the model."""
    if "type" in option:
        return types_of(option)
    if "enum" in option:
        return types_of({"type": list(map(type_name, option["enum"]))})
    return ["object"] if "properties" in option else ["array"] if option.keys() & {"items", "prefixItems"} else [*TYPES]


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
