"""A System One request."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from serve_app.api.shared.caller_fields import CallerFields
from serve_app.api.shared.request_model import RequestModel
from serve_app.api.shared.schema import Name
from serve_app.conversation import JsonObject
from serve_app.gemma.prompt.decisions import LABELS

MAX_QUESTIONS = 128
MAX_ASSETS = 100
Described = str | JsonObject | list[Any]


class NoulCriteria(RequestModel):
    true: Described = ""
    false: Described = ""


class Noul(RequestModel):
    type: Literal["noul"]
    instructions: Described = ""
    criteria: NoulCriteria = NoulCriteria()


class ChoiceQuestion(RequestModel):
    type: Literal["choice"]
    instructions: Described = ""
    criteria: dict[str, Described | None] = Field(min_length=1, max_length=len(LABELS))


class ScoreQuestion(RequestModel):
    type: Literal["score"]
    instructions: Described = ""
    criteria: list[Described] = Field(min_length=1, max_length=len(LABELS))


class Box(RequestModel):
    type: Literal["box"]

    @model_validator(mode="after")
    def _refuse(self) -> "Box":
        raise ValueError("box questions are not supported. Ask noul, choice or score questions.")


class Asset(RequestModel):
    type: Literal["image"] = "image"
    data_base64: str | None = None
    part: str | None = None


Asked = Noul | ChoiceQuestion | ScoreQuestion


class SystemOneRequest(CallerFields):
    state: Described
    questions: dict[str, Annotated[Asked | Box, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    assets: dict[Name, Asset] = Field({}, max_length=MAX_ASSETS)
    # vLLM's additions, which come before the state
    instructions: Described = ""
    images: list[str] = []
