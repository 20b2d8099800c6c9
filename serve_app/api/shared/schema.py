"""Pieces that the protocols' request schemas share."""

import json
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    StrictInt,
    model_validator,
)
from pydantic_core import CoreSchema

from serve_app.api.shared.vllm_fields import RefusedFields
from serve_app.conversation import JsonObject, OnIncomplete, Options, TextGrammar
from serve_app.errors import InvalidRequest
from serve_app.jobs import Decoding, DraftSource, SamplingParams

MAX_CHOICES = 16
MAX_STEPS = 256
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20
_UNLIMITED = -1


def _fail_fast(schema: Any) -> None:
    """Otherwise pydantic describes every bad entry of a list, and half a million of them take seconds."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict") and {"items_schema", "values_schema"} & schema.keys():
            schema["fail_fast"] = True
        schema = [part for name, part in schema.items() if name != "default"]
    for part in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


class RequestModel(BaseModel):
    """Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _fail_fast(handler.resolve_ref_schema(schema))
        return schema


def string_as(convert: Callable[[str], Any]) -> BeforeValidator:
    """Many fields may be a bare string, short for a list."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def text_as_part(kind: str) -> BeforeValidator:
    return string_as(lambda text: [{"type": kind, "text": text}])


Name = Annotated[str, Field(min_length=1, max_length=512)]
TokenLimit = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Tokens = list[Annotated[StrictInt, Field(ge=0)]]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS), string_as(lambda stop: [stop])
]


class SampledRequest(RequestModel, RefusedFields):
    """The sampler's settings, which every protocol takes at the top level."""

    model: str = ""
    stream: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1, le=2**20), AfterValidator(lambda top_k: max(top_k, 0))] = 0
    min_p: float = Field(0, ge=0, le=1)
    max_steps: int | None = Field(
        None, ge=1, le=MAX_STEPS, validation_alias=AliasChoices("num_inference_steps", "max_denoising_steps")
    )
    canvas_length: int | None = Field(None, ge=1)
    entropy_bound: float | None = Field(None, ge=0, le=100)
    confidence_threshold: float | None = Field(None, ge=0, le=100)
    late_confidence_threshold: float | None = Field(None, ge=0, le=100)
    decoding: Annotated[Decoding, AnyCase] | None = None
    draft_sources: list[Annotated[DraftSource, AnyCase]] | None = None
    on_incomplete: Annotated[OnIncomplete, AnyCase] | None = None
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    stop_token_ids: Annotated[Tokens, Field(max_length=MAX_STOPS)] = []
    thinking_token_budget: int = Field(_UNLIMITED, ge=_UNLIMITED)
    truncate_prompt_tokens: int = Field(_UNLIMITED, ge=_UNLIMITED)
    cache_salt: str = Field("", max_length=1024)
    # Diffusion ignores these, so their ranges are checked once the decoding is known.
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = Field(1, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"))

    def sampling_params(self, **changes: Any) -> SamplingParams:
        """`changes` are what only the protocol can work out."""
        return SamplingParams(**self._sampling_fields(SampledRequest) | changes)

    def options(self, sampling: SamplingParams | None = None, **own: Any) -> Options:
        """With those of the protocol's `own` that are set."""
        shared = Options(
            sampling=sampling or self.sampling_params(),
            model=self.model,
            streams=self.stream,
            on_incomplete=self.on_incomplete,
            thinking_budget=None if self.thinking_token_budget == _UNLIMITED else self.thinking_token_budget,
            longest_prompt=self.truncate_prompt_tokens if self.truncate_prompt_tokens > 0 else None,
        )
        return replace(shared, **{name: value for name, value in own.items() if value is not None})

    def _sampling_fields(self, schema: type[BaseModel]) -> dict[str, Any]:
        """The fields that `schema` and `SamplingParams` both have."""
        names = schema.model_fields.keys() & {field.name for field in fields(SamplingParams)}
        values = {name: getattr(self, name) for name in names}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_drafts: bool = False


class TemplateOptions(RequestModel):
    """vLLM's `chat_template_kwargs`. Gemma 4's template has these two switches."""

    enable_thinking: bool | None = None
    preserve_thinking: bool = False


class CustomFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @property
    def grammar(self) -> TextGrammar | None:
        return TextGrammar(self.syntax, self.definition) if self.type == "grammar" else None


def answer_schema(kind: str, schema: JsonObject | None, description: str | None, param: str) -> JsonObject | None:
    if kind == "json_schema" and schema is None:
        raise InvalidRequest(f"{param}: the type json_schema needs a schema.", param)
    if description and schema is not None:
        schema = schema | {"description": f"{description}\n{schema.get('description') or ''}".strip()}
    return {"text": None, "json_object": {"type": "object"}}.get(kind, schema)


def with_examples(description: str, examples: list[Any]) -> str:
    return description + "".join(f"\nExample input: {json.dumps(each, ensure_ascii=False)}" for each in examples)


def has_failed(status: str) -> bool:
    """Of a tool's result."""
    return status.lower() in ("failed", "error", "incomplete")


def refuse_fields(**given: object) -> None:
    """For fields that would change the reply, and that nothing here can honour."""
    for name, value in given.items():
        if value:
            raise InvalidRequest(f"{name} is not supported.", name)


def effort_thinks(effort: str) -> bool:
    return effort.lower() not in ("none", "minimal", "off", "false", "disabled")
