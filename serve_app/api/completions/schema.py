"""Requests that carry raw text or token ids."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from serve_app.api.schema import MAX_CHOICES, SampledRequest, Stops, StreamOptions, TokenLimit, TopLogprobs, Wire
from serve_app.conversation import JsonObject

Tokens = list[Annotated[StrictInt, Field(ge=0)]]


def _as_batch(prompt: Any) -> Any:
    single = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    return [prompt] if single else prompt


class CompletionRequest(SampledRequest):
    prompt: Annotated[list[str | Tokens], Field(min_length=1), BeforeValidator(_as_batch)]
    max_tokens: TokenLimit = 16
    stop: Stops = []
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()
    # Refused
    suffix: str = ""
    best_of: int = 1
    logit_bias: JsonObject = {}


class TokenizeRequest(Wire):
    """With `messages` it takes the other fields of a chat request too."""

    model_config = Wire.model_config | {"extra": "allow"}

    prompt: str | None = None
    messages: list[JsonObject] | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Wire):
    tokens: Tokens
