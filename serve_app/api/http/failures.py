"""Errors in each protocol's own envelope."""

import logging
from itertools import islice

from starlette.responses import JSONResponse

from serve_app.api.http.validation import InvalidFields
from serve_app.conversation import JsonObject
from serve_app.errors import KilledReplicas, Overloaded, RequestError, Unauthorized, Unavailable

logger = logging.getLogger(__name__)

_RETRY_AFTER_S = "2"
_MOST_PROBLEMS = 20
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "overloaded_error",
}


def as_request_error(error: Exception, request_id: str) -> RequestError:
    """An unexpected error's own text may hold a path or a prompt, so the client gets only where to look."""
    if isinstance(error, RequestError):
        return error
    logger.error("Request %s failed", request_id, exc_info=error)
    return RequestError(f"Internal error. The server's log has more, under {request_id}.")


def openai_envelope(error: RequestError) -> JsonObject:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_envelope(error: RequestError, request_id: str) -> JsonObject:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}, "request_id": request_id}


def fastapi_envelope(error: RequestError) -> JsonObject:
    if error.status != 400:
        return {"detail": error.message}
    if isinstance(error, InvalidFields):
        problems = [(each["loc"], each["msg"], each["type"]) for each in islice(error.problems, _MOST_PROBLEMS)]
    else:
        problems = [((error.param,) if error.param else (), error.message, error.code or "value_error")]
    return {"detail": [{"loc": ["body", *place], "msg": text, "type": kind} for place, text, kind in problems]}


def error_response(error: RequestError, protocol: str, request_id: str) -> JSONResponse:
    headers = {"retry-after": _RETRY_AFTER_S} if isinstance(error, Overloaded | Unavailable) else {}
    if isinstance(error, KilledReplicas):
        headers = {"x-should-retry": "false"}  # OpenAI's and Anthropic's SDKs obey it.
    headers |= {"www-authenticate": "Bearer"} if isinstance(error, Unauthorized) else {}
    if protocol == "decisions":
        return JSONResponse(fastapi_envelope(error), 422 if error.status == 400 else error.status, headers)
    if protocol != "messages":
        return JSONResponse(openai_envelope(error), error.status, headers)
    status = 529 if isinstance(error, Overloaded) else error.status
    return JSONResponse(anthropic_envelope(error, request_id), status, headers)
