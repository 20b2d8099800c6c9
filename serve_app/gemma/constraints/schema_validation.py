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
    try:
        matches = not isinstance(value, str) or regex.search(pattern, value, timeout=_PATTERN_TIMEOUT_S)
    except regex.error:  # It is in the grammar's own dialect, or the request would have been refused.
        return
    except TimeoutError:
        matches = False
    if not matches:
        yield ValidationError(f"does not match {pattern!r}")


def _multiple_of(validator: Any, divisor: float, value: Any, schema: JsonObject) -> Iterator[ValidationError]:
    """In decimals, as the model writes them: in binary 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError(f"is not a multiple of {divisor}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of})


class Validator:
    def __init__(self, schema: JsonObject, within: JsonObject | None = None) -> None:
        """For a normalised schema. Its references point into the one that it is `within`, and are never fetched."""
        self._validator = _Validator(schema if within is None else within, registry=Registry()).evolve(schema=schema)

    def miss(self, value: Any) -> str | None:
        """Which keyword the value does not meet, and where."""
        try:
            error = best_match(self._validator.iter_errors(value))
        except re.error:  # jsonschema reads patternProperties in Python's dialect, which lacks some of JavaScript's.
            return None
        except Exception as problem:  # jsonschema trusts its schema, and fails in any way on a malformed one.
            return f"a keyword that cannot be checked ({type(problem).__name__}: {str(problem)[:100]})"
        return error and f"the keyword {_keyword_of(error)!r} at {error.json_path[:200]}"


def _keyword_of(error: ValidationError) -> str:
    """A miss under a condition is reported by the inner keyword, which alone would not explain it."""
    outer = [step for step in error.absolute_schema_path if step in ("then", "else", "propertyNames")]
    return "/".join(map(str, [*(["if"] if {"then", "else"} & {*outer} else []), *outer, error.validator]))
