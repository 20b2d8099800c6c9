"""What a tool's schema says about one of its values, as far as reading a call needs it."""

import json
import re
from functools import cached_property
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.alternatives import TYPES, Alternatives, item_of, member_of, types_of

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
NO_MATCH = "(?!)"
UNDECLARED_KEY = 2  # its cost in a mended reading


class Expected:
    """A choice of plain alternatives. The parts of a schema are made once, since it may refer to itself."""

    def __init__(self, options: list[JsonObject], alternatives: Alternatives, known: dict[str, "Expected"]) -> None:
        self.options = options
        self._alternatives = alternatives
        self._known = known
        self._members: dict[str, Expected] = {}
        self._items: dict[int, Expected] = {}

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

    @cached_property
    def key_pattern(self) -> str:
        """Matches any declared key."""
        return f"(?:{'|'.join(map(re.escape, self.keys))})" if self.keys else NO_MATCH

    def key_cost(self, key: str) -> int:
        return UNDECLARED_KEY if self.keys and key not in self.keys else 0

    def member(self, key: str) -> "Expected":
        """It has no options if the key is forbidden."""
        if key not in self._members:
            objects = [option for option in self.options if "object" in likely_types(option)] or [{}]
            declaring = [option for option in objects if key in option.get("properties", ())]
            self._members[key] = self.part(*(member_of(option, key) for option in declaring or objects))
        return self._members[key]

    def item(self, index: int) -> "Expected":
        index = min(index, self._distinct_items)
        if index not in self._items:
            arrays = [option for option in self.options if "array" in likely_types(option)] or [{}]
            self._items[index] = self.part(*(item_of(option, index) for option in arrays))
        return self._items[index]

    @cached_property
    def _distinct_items(self) -> int:
        """All the items after so many have the same schema."""
        return max((len(option.get("prefixItems", ())) for option in self.options), default=0)


def likely_types(option: JsonObject) -> list[str]:
    """Where `type` is missing, those that the prompt shows the model."""
    if "type" in option:
        return types_of(option)
    if "enum" in option:
        return types_of({"type": list(map(type_name, option["enum"]))})
    return ["object"] if "properties" in option else ["array"] if option.keys() & {"items", "prefixItems"} else [*TYPES]


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
