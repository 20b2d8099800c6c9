"""Read each entry of a history by its `type`, including a type that this release has never heard of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Discriminator, GetCoreSchemaHandler, Tag
from pydantic_core import CoreSchema

from serve_app.api.shared.request_model import RequestModel
from serve_app.api.shared.schema import Name
from serve_app.conversation import JsonObject


class Other(RequestModel):
    """An entry whose type has no model of its own. It keeps all of its fields."""

    model_config = RequestModel.model_config | {"extra": "allow"}

    type: Name

    @property
    def fields(self) -> JsonObject:
        return self.model_extra or {}


def _own_type(entry: JsonObject) -> Any:
    return entry.get("type")


@dataclass(frozen=True)
class ByType:
    """Annotates a union of models, so that an entry's `type` picks the model that reads it.

    Each model lists its types as a Literal, except one `Other`, which reads the entries of every other type.
    """

    type_of: Callable[[JsonObject], Any] = _own_type

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        models = get_args(union)
        (other,) = (model for model in models if issubclass(model, Other))
        by_type = {}
        for model in models:
            for kind in get_args(model.model_fields["type"].annotation):
                by_type[kind] = model

        def model_name(entry: Any) -> str | None:
            if isinstance(entry, models):
                return type(entry).__name__
            if not isinstance(entry, dict):
                return None
            kind = self.type_of(entry)
            if not isinstance(kind, str):
                return None
            return by_type.get(kind, other).__name__

        tagged_models = [Annotated[model, Tag(model.__name__)] for model in models]
        tagged_union = reduce(or_, tagged_models)
        choice = Discriminator(
            model_name, custom_error_type="untyped", custom_error_message="Input should be an object with a type"
        )
        return handler.generate_schema(Annotated[tagged_union, choice])


def strings_as_parts(kind: str) -> BeforeValidator:
    """Content may be a string, and so may each of its parts."""

    def as_part(part: Any) -> Any:
        if isinstance(part, str):
            return {"type": kind, "text": part}
        return part

    def as_parts(content: Any) -> Any:
        if isinstance(content, str):
            return [as_part(content)]
        if isinstance(content, list):
            return [as_part(part) for part in content]
        return content

    return BeforeValidator(as_parts)
