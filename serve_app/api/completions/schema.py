"""Requests that carry raw text or token ids."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serve_app.api.shared.answer_forms import AnswerForm
from serve_app.api.shared.choices_schema import ChoicesRequest
from serve_app.api.shared.request_model import RequestModel
from serve_app.api.shared.schema import Tokens, TopLogprobs
from serve_app.conversation import JsonObject


def _as_batch(prompt: Any) -> Any:
    """One text, or one list of token ids, becomes a batch of one."""
    match prompt:
        case str() | [int(), *_]:
            return [prompt]
    return prompt


class CompletionRequest(ChoicesRequest, AnswerForm):
    honoured = ("return_token_ids",)

    return_token_ids: bool = False
    prompt: Annotated[list[str | Tokens], Field(min_length=1), BeforeValidator(_as_batch)]
    suffix: str | None = None
    max_tokens: int = Field(16, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int = 1  # refused

    @property
    def top_logprobs(self) -> int | None:
        if self.logprobs is None and self.logprob_token_ids:
            return 0
        return self.logprobs

    @property
    def scores_echo(self) -> bool:
        return self.echo and self.top_logprobs is not None


class TokenizeRequest(RequestModel):
    """With `messages` it takes the other fields of a chat request too."""

    model_config = RequestModel.model_config | {"extra": "allow"}

    prompt: str | None = None
    messages: list[JsonObject] | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(RequestModel):
    tokens: Tokens
