"""Errors in each protocol's own envelope."""

import logging
from collections.abc import Sequence
from http import HTTPStatus
from itertools import islice

from starlette.responses import JSONResponse

from serve_app.api.http.validation import InvalidFields
from serve_app.conversation import JsonObject
from serve_app.errors import (
    InvalidRequest,
    KeyLimitReached,
    KilledReplicas,
    Overloaded,
    RequestError,
    Unauthorized,
    Unavailable,
)

logger = logging.getLogger(__name__)

_RETRY_AFTER_S = "2"
_MOST_PROBLEMS = 20
_ANTHROPIC_OVERLOADED = 529
_OPENAI_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}
_ANTHROPIC_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "overloaded_error",
}


def as_request_error(error: Exception, request_id: str) -> RequestError:
    """An unexpected error's own text may hold a path or a prompt, so the client gets only where to look."""
    if isinstance(error, RequestError):
        return error
    logger.error("Request %s failed", request_id, exc_info=error)
    return RequestError(f"Internal error. The server's log has more, under {request_id}.")


def openai_envelope(error: RequestError) -> JsonObject:
    kind = _error_type(error, _OPENAI_TYPES, server_fault="server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_envelope(error: RequestError, request_id: str) -> JsonObject:
    kind = _error_type(error, _ANTHROPIC_TYPES, server_fault="api_error")
    if isinstance(error, KeyLimitReached):
        kind = "rate_limit_error"
    return {"type": "error", "error": {"type": kind, "message": error.message}, "request_id": request_id}


def fastapi_envelope(error: RequestError) -> JsonObject:
    if not isinstance(error, InvalidRequest):
        return {"detail": error.message}
    if isinstance(error, InvalidFields):
        problems = islice(error.problems, _MOST_PROBLEMS)
        return {"detail": [_fastapi_problem(each["loc"], each["msg"], each["type"]) for each in problems]}
    place = [error.param] if error.param else []
    return {"detail": [_fastapi_problem(place, error.message, error.code or "value_error")]}


def error_response(error: RequestError, protocol: str, request_id: str) -> JSONResponse:
    status = error.status
    if protocol == "decisions":
        envelope = fastapi_envelope(error)
        if isinstance(error, InvalidRequest):
            status = HTTPStatus.UNPROCESSABLE_ENTITY.value
    elif protocol == "messages":
        envelope = anthropic_envelope(error, request_id)
        if isinstance(error, Overloaded) and not isinstance(error, KeyLimitReached):
            status = _ANTHROPIC_OVERLOADED
    else:
        envelope = openai_envelope(error)
    return JSONResponse(envelope, status, error_headers(error))


def _error_type(error: RequestError, by_status: dict[int, str], server_fault: str) -> str:
    if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return server_fault
    return by_status.get(error.status, "invalid_request_error")


def _fastapi_problem(place: Sequence[int | str], message: str, kind: str) -> JsonObject:
    return {"loc": ["body", *place], "msg": message, "type": kind}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, KilledReplicas):
        return {"x-should-retry": "false"}  # OpenAI's and Anthropic's SDKs obey it.
    if isinstance(error, Overloaded | Unavailable):
        return {"retry-after": _RETRY_AFTER_S}
    if isinstance(error, Unauthorized):
        return {"www-authenticate": "Bearer"}
    return {}
