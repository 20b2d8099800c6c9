"""Check a finished value against all of its schema, the keywords that no grammar can enforce included."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from serve_app.conversation import JsonObject

_PATTERN_TIMEOUT_S = 0.1  # A pattern can backtrack without end.


def _pattern(validator: Any, pattern: str, value: Any, schema: JsonObject) -> Iterator[ValidationError]:
    if not isinstance(value, str):
        return
    try:
        matches = regex.search(pattern, value, timeout=_PATTERN_TIMEOUT_S)
    except regex.error:  # It is in the grammar's own dialect, or the request would have been refused.
        return
    except TimeoutError:
        matches = False
    if not matches:
        yield ValidationError(f"does not match {pattern!r}")


def _multiple_of(validator: Any, divisor: float, value: Any, schema: JsonObject) -> Iterator[ValidationError]:
    """Divides in decimals, as the model writes them. In binary, 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError(f"is not a multiple of {divisor}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of})


class Validator:
    def __init__(self, schema: JsonObject, within: JsonObject | None = None) -> None:
        """`schema` must be normalised. Its references point into the schema that it is `within`, or into itself."""
        root = schema if within is None else within
        # With an empty registry of our own, jsonschema never fetches a remote reference.
        self._validator = _Validator(root, registry=Registry()).evolve(schema=schema)

    def miss(self, value: Any) -> str | None:
        """Which keyword the value does not meet, and where."""
        try:
            error = best_match(self._validator.iter_errors(value))
        except re.error:  # jsonschema reads patternProperties in Python's dialect, which lacks some of JavaScript's.
            return None
        except Exception as problem:  # jsonschema trusts its schema, and fails in any way on a malformed one.
            return f"a keyword that cannot be checked ({type(problem).__name__}: {str(problem)[:100]})"
        if error is None:
            return None
        return f"the keyword {_keyword_of(error)!r} at {error.json_path[:200]}"


def _keyword_of(error: ValidationError) -> str:
    """jsonschema names only the innermost keyword. Under a condition that explains little, so the path is added."""
    path = [str(step) for step in error.absolute_schema_path if step in ("then", "else", "propertyNames")]
    if "then" in path or "else" in path:
        path.insert(0, "if")
    return "/".join([*path, str(error.validator)])
