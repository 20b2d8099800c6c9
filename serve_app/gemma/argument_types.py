"""What a tool's schema says about one of its values, as far as mending a call needs it."""

from dataclasses import dataclass, field
from typing import Any

from serve_app.conversation import JsonObject

_TYPES = {str: "STRING", bool: "BOOLEAN", int: "NUMBER", float: "NUMBER", list: "ARRAY", dict: "OBJECT"}


@dataclass(frozen=True)
class Expected:
    """Over a simplified schema. Where that is unclear, anything is allowed, so a valid value is never changed."""

    schema: JsonObject = field(default_factory=dict)

    def allows(self, kind: type) -> bool:
        declared = self.schema.get("type")
        if kind is type(None) and self.schema.get("nullable"):
            return True
        if declared:
            return _TYPES.get(kind, "NULL") == {"INTEGER": "NUMBER"}.get(declared, declared)
        options = self.schema.get("anyOf")
        return not options or any(Expected(option).allows(kind) for option in options)

    @property
    def keys(self) -> list[str]:
        properties = self.schema.get("properties")
        return list(properties) if isinstance(properties, dict) else []

    def member(self, key: str) -> "Expected":
        properties = self.schema.get("properties")
        return _of(properties.get(key) if isinstance(properties, dict) else None)

    @property
    def item(self) -> "Expected":
        return _of(None if "prefixItems" in self.schema else self.schema.get("items"))


def _of(schema: Any) -> Expected:
    return Expected(schema if isinstance(schema, dict) else {})
