"""Requests to fill a gap in a file."""

from pydantic import AliasChoices, Field, field_validator

from serve_app.api.shared.choices_schema import ChoicesRequest
from serve_app.api.shared.request_model import RequestModel
from serve_app.api.shared.schema import MIN_SEED, SEED_LIMIT, SampledRequest, Stops, TokenLimit
from serve_app.gemma.infill import Gap


class FimRequest(ChoicesRequest):
    """Mistral's form of the request."""

    prompt: str
    suffix: str = ""
    max_tokens: TokenLimit | None = None
    seed: int | None = Field(None, ge=MIN_SEED, lt=SEED_LIMIT, validation_alias=AliasChoices("seed", "random_seed"))


class OtherFile(RequestModel):
    filename: str = "untitled"
    text: str


class InfillRequest(SampledRequest):
    """llama.cpp's form of the request."""

    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = []
    prompt: str = ""  # the current line, up to the cursor
    n_predict: int = Field(-1, ge=-1, validation_alias=AliasChoices("n_predict", "max_tokens"))
    stop: Stops = []
    response_fields: list[str] = []

    @field_validator("seed")
    @classmethod
    def _minus_one_is_random(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @property
    def gap(self) -> Gap:
        others = [(each.filename, each.text) for each in self.input_extra]
        return Gap(self.input_prefix + self.prompt, self.input_suffix, others)
