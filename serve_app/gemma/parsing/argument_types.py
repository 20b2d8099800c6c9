"""What a tool's schema says about one of its values, as far as reading a call needs it."""

import json
import re
from functools import cached_property
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.alternatives import Alternatives
from serve_app.gemma.json_schema.keywords import TYPES, item_of, member_of, types_of

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
NO_MATCH = "(?!)"  # a pattern that matches nothing
_UNDECLARED_KEY_COST = 2


class Expected:
    """What a value may be: any of `options`, which are the plain alternatives of one part of a schema.

    Each part is made only once, since a schema may refer to itself.
    """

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
        """Expects a value that meets any of `schemas`, which are parts of the same tool's schema."""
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
        if not self.keys:
            return NO_MATCH
        choices = "|".join(map(re.escape, self.keys))
        return f"(?:{choices})"

    def key_cost(self, key: str) -> int:
        """What this key adds to the cost of a mended reading."""
        if self.keys and key not in self.keys:
            return _UNDECLARED_KEY_COST
        return 0

    def member(self, key: str) -> "Expected":
        """What the value under `key` may be. The result has no options if the key is forbidden."""
        if key not in self._members:
            objects = self._options_of_type("object")
            declaring = [option for option in objects if key in option.get("properties", ())]
            self._members[key] = self.part(*(member_of(option, key) for option in declaring or objects))
        return self._members[key]

    def item(self, index: int) -> "Expected":
        index = min(index, self._distinct_items)
        if index not in self._items:
            arrays = self._options_of_type("array")
            self._items[index] = self.part(*(item_of(option, index) for option in arrays))
        return self._items[index]

    def _options_of_type(self, name: str) -> list[JsonObject]:
        """If the schema expects no such container, then anything may be in it."""
        return [option for option in self.options if name in likely_types(option)] or [{}]

    @cached_property
    def _distinct_items(self) -> int:
        """From this index on, all the items of a list have the same schema."""
        return max((len(option.get("prefixItems", ())) for option in self.options), default=0)


def likely_types(option: JsonObject) -> list[str]:
    """The declared types or, where `type` is missing, the ones that the prompt shows the model."""
    if "type" in option:
        return types_of(option)
    if "enum" in option:
        return types_of({"type": list(map(type_name, option["enum"]))})
    if "properties" in option:
        return ["object"]
    if "items" in option or "prefixItems" in option:
        return ["array"]
    return list(TYPES)


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
