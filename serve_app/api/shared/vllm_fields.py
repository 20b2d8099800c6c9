"""vLLM's fields that would change a reply, and that Easel cannot honour. Their neutral values are accepted."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, model_validator

from serve_app.errors import InvalidRequest

_INSTEAD = {
    "allowed_token_ids": " Use structured_outputs, or logit_bias with causal decoding.",
    "bad_words": " Use logit_bias with causal decoding.",
    "return_token_ids": " Use Chat Completions, or Completions without a suffix.",
}


class RefusedFields(BaseModel):
    honoured: ClassVar[tuple[str, ...]] = ()  # by a subclass, after all

    allowed_token_ids: Any = None
    bad_words: Any = None
    kv_transfer_params: Any = None
    logits_processors: Any = None
    prompt_embeds: Any = None
    return_prompt_text: Any = None
    return_token_ids: Any = None
    return_token_offsets: Any = None
    use_beam_search: Any = None

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        for name in RefusedFields.model_fields:
            if getattr(self, name) and name not in self.honoured:
                raise InvalidRequest(f"{name} is not supported.{_INSTEAD.get(name, '')}", name)
        return self
