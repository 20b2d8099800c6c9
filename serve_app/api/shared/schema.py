"""The fields that several protocols' requests have in common."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    StrictInt,
)

from serve_app.api.shared.caller_fields import CallerFields
from serve_app.api.shared.request_model import RequestModel, string_as, without_nulls
from serve_app.api.shared.vllm_fields import RefusedFields
from serve_app.conversation import OnIncomplete, Options, TextGrammar
from serve_app.jobs import Decoding, DraftSource, SamplingParams, TemperatureSchedule

MAX_CHOICES = 16
MAX_STEPS = 256
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20
MAX_NAME_LENGTH = 512
MIN_SEED = -(2**63)  # A seed has 64 bits, signed or not.
SEED_LIMIT = 2**64
_UNLIMITED = -1


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
TokenLimit = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Tokens = list[Annotated[StrictInt, Field(ge=0)]]
AnyCase = string_as(lambda text: text.strip().lower())
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS), string_as(lambda stop: [stop])
]


class SampledRequest(CallerFields, RefusedFields):
    """The sampler's settings, which every protocol takes at the top level."""

    stream: bool = False
    seed: int | None = Field(None, ge=MIN_SEED, lt=SEED_LIMIT)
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
    temperature_schedule: Annotated[TemperatureSchedule, AnyCase] | None = None
    freeze: bool | None = None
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
        """`own` are the protocol's own options. Each replaces the shared one, unless it is None."""
        shared = Options(
            sampling=sampling or self.sampling_params(),
            model=self.model,
            streams=self.stream,
            on_incomplete=self.on_incomplete,
            thinking_budget=None if self.thinking_token_budget == _UNLIMITED else self.thinking_token_budget,
            longest_prompt=self.truncate_prompt_tokens if self.truncate_prompt_tokens > 0 else None,
        )
        return replace(shared, **without_nulls(own))

    def _sampling_fields(self, schema: type[BaseModel]) -> dict[str, Any]:
        """The fields that `schema` and `SamplingParams` both have."""
        names = schema.model_fields.keys() & {field.name for field in fields(SamplingParams)}
        values = {}
        for name in names:
            value = getattr(self, name)
            if isinstance(value, list):
                value = tuple(value)
            values[name] = value
        return values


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
