"""Check a value against a request schema, and name the field that is wrong as the client wrote it."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from serve_app.errors import InvalidRequest

Schema = TypeVar("Schema", bound=BaseModel)
_MAX_PLACE_LENGTH = 200


class InvalidFields(InvalidRequest):
    """The message names one problem. A protocol that lists them all finds them here."""

    problems: Collection[ErrorDetails] = ()


def validate(schema: type[Schema], value: Any) -> Schema:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_input=False)
    deepest = max(problems, key=lambda problem: len(problem["loc"]))
    place = _place(deepest, value)
    message = _explain(deepest)
    if place:
        message = f"{place}: {message}"
    invalid = InvalidFields(message, place or None)
    invalid.problems = problems
    raise invalid


def _place(problem: ErrorDetails, value: Any) -> str:
    """The path as the client wrote it, without the names that pydantic gives a union's branches."""
    steps = []
    for index, step in enumerate(problem["loc"]):
        later_steps = problem["loc"][index + 1 :]
        if _leads_into(value, step) and not _names_a_branch(value, step, later_steps):
            steps.append(str(step))
            value = value[step]
        elif problem["type"] == "missing" and not later_steps:
            steps.append(str(step))
    return ".".join(steps)[:_MAX_PLACE_LENGTH]


def _leads_into(value: Any, step: int | str) -> bool:
    if isinstance(value, list):
        return isinstance(step, int)
    return isinstance(value, dict) and step in value


def _names_a_branch(value: Any, step: int | str, later_steps: Sequence[int | str]) -> bool:
    """In {"type": "text", "text": ...}, the step "text" may be the union's branch or the field.

    It is the branch if the next step is a field of this same object.
    """
    if not isinstance(value, dict) or value.get("type") != step or not later_steps:
        return False
    return later_steps[0] in value or later_steps[0] == step


def _explain(problem: ErrorDetails) -> str:
    if problem["type"] == "union_tag_invalid":
        context = problem["ctx"]
        return f"the type {str(context['tag'])[:60]!r} is not supported here. Supported: {context['expected_tags']}."
    return problem["msg"].removeprefix("Value error, ")
