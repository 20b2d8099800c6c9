"""The base class of every request schema, and the short forms that a field may take."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema

from serve_app.conversation import JsonObject


def without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _fail_fast(schema: Any) -> None:
    """Otherwise pydantic describes every bad entry of a list, and half a million of them take seconds."""
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)
    elif isinstance(schema, dict):
        has_entries = "items_schema" in schema or "values_schema" in schema
        if has_entries and schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for name, part in schema.items():
            if name != "default":
                _fail_fast(part)


class RequestModel(BaseModel):
    """Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return without_nulls(value)
        return value

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _fail_fast(handler.resolve_ref_schema(schema))
        return schema


def string_as(convert: Callable[[str], Any]) -> BeforeValidator:
    """Lets a client send a bare string as the short form of a list or an object."""

    def expand(value: Any) -> Any:
        if isinstance(value, str):
            return convert(value)
        return value

    return BeforeValidator(expand)


def text_as_part(kind: str) -> BeforeValidator:
    return string_as(lambda text: [{"type": kind, "text": text}])
