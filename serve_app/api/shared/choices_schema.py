"""The fields that Chat Completions and Completions share, with vLLM's additions."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from serve_app.api.shared.request_model import RequestModel, string_as, text_as_part
from serve_app.api.shared.schema import (
    MAX_CHOICES,
    MAX_STEPS,
    SampledRequest,
    Stops,
    StreamOptions,
    Tokens,
    TopLogprobs,
)
from serve_app.api.shared.translation import refuse_fields
from serve_app.conversation import Options
from serve_app.jobs import SamplingParams, SeedCanvas

MAX_LOGPROB_TOKENS = 128


class PredictedText(RequestModel):
    text: str


class Prediction(RequestModel):
    type: Literal["content"] = "content"
    content: Annotated[list[PredictedText], text_as_part("text")] = []


class VllmExtras(RequestModel):
    diffusion_seed_canvas: Tokens | None = None
    diffusion_pinned: Tokens = []
    diffusion_canvas_length: int | None = Field(None, ge=1)
    diffusion_max_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    diffusion_read_only: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, value: Any) -> Any:
        """An unknown diffusion_ key is meant to change the reply. Other keys are for other models, and are ignored."""
        if not isinstance(value, dict):
            return value
        for key in value:
            if key.lower().startswith("diffusion_") and key not in cls.model_fields:
                raise ValueError(f"{key[:60]} is not supported. Supported: {', '.join(cls.model_fields)}.")
        return value

    @model_validator(mode="after")
    def _pins_need_tokens(self) -> "VllmExtras":
        if self.diffusion_pinned and self.diffusion_seed_canvas is None:
            raise ValueError("diffusion_pinned needs diffusion_seed_canvas, which has the tokens to pin.")
        return self

    @property
    def seed_canvas(self) -> SeedCanvas | None:
        if self.diffusion_seed_canvas is None:
            return None
        pinned = sorted(set(self.diffusion_pinned))
        return SeedCanvas(tuple(self.diffusion_seed_canvas), tuple(pinned))


class ChoicesRequest(SampledRequest):
    stop: Stops = []
    include_stop_str_in_output: bool = False  # refused
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[int, float] = {}
    prediction: Annotated[Prediction, string_as(lambda text: {"content": text})] = Prediction()
    prompt_logprobs: TopLogprobs | None = None
    logprob_token_ids: Annotated[Tokens, Field(max_length=MAX_LOGPROB_TOKENS)] = []
    return_tokens_as_token_ids: bool = False
    vllm_xargs: VllmExtras = VllmExtras()

    def sampling_params(self, **changes: Any) -> SamplingParams:
        converted: dict[str, Any] = {
            "logit_bias": tuple(self.logit_bias.items()),
            "canvas_length": self.vllm_xargs.diffusion_canvas_length or self.canvas_length,
            "step_cap": self.vllm_xargs.diffusion_max_steps,
            "seed_canvas": self.vllm_xargs.seed_canvas,
            "read_only": self.vllm_xargs.diffusion_read_only,
        }
        fields = self._sampling_fields(ChoicesRequest) | converted | changes
        return SamplingParams(**fields)

    def options(self, sampling: SamplingParams | None = None, **own: Any) -> Options:
        has_stops = any(self.stop) or self.stop_token_ids
        refuse_fields(include_stop_str_in_output=self.include_stop_str_in_output and has_stops)
        prediction = "".join(part.text for part in self.prediction.content)
        own.setdefault("stop", self.stop)
        own.setdefault("prediction", prediction)
        return super().options(sampling, **own)
