"""Read a request's body as people really send it, within limits, into its protocol's schema."""

import json
import math
import sys
import zlib
from collections.abc import AsyncGenerator, Collection
from email.message import Message
from typing import Any, NoReturn, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from serve_app.api.http.entry_counts import check_counts
from serve_app.api.http.ignored_fields import log_ignored
from serve_app.conversation import JsonObject
from serve_app.errors import BodyTooLarge, InvalidRequest
from serve_app.utils import thread_pool
from serve_app.utils.unicode import well_formed

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 128
Schema = TypeVar("Schema", bound=BaseModel)
_TOO_LARGE = f"The body may have at most {MAX_BODY_BYTES // 2**20} MiB."
_TOO_DEEP = f"The body's JSON may be nested at most {MAX_JSON_DEPTH} deep."


class InvalidFields(InvalidRequest):
    """The message names one problem. A protocol that lists them all finds them here."""

    problems: Collection[ErrorDetails] = ()


async def read_body(request: Request, schema: type[Schema]) -> Schema:
    charset = _charset(request)
    body = await _read_bytes(request)
    return await thread_pool.run(_read_json, schema, body, charset)


async def read_body_with_parts(
    request: Request, schema: type[Schema], allowed_origins: Collection[str]
) -> tuple[Schema, dict[str, bytes]]:
    """JSON, or a multipart form with the JSON in its part `request`."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await read_body(request, schema), {}
    origin = request.headers.get("origin")  # A browser lets any page post a form, without asking first.
    if origin and not {origin, "*"} & {each.rstrip("/") for each in allowed_origins}:
        raise InvalidRequest("A web page may send a multipart body only from one of cors_allow_origins.")
    parts = await _read_parts(request)
    if "request" not in parts:
        raise InvalidRequest("A multipart body needs its JSON in a part named `request`.")
    return await thread_pool.run(_read_json, schema, parts["request"], None), parts


def _read_json(schema: type[Schema], body: bytes, charset: str | None) -> Schema:
    value = _parse(body, charset)
    log_ignored(schema, value)
    return validate(schema, value)


def validate(schema: type[Schema], value: Any) -> Schema:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_input=False)
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    place = _place(problem, value)
    invalid = InvalidFields(f"{place}: {_explain(problem)}" if place else _explain(problem), place or None)
    invalid.problems = problems
    raise invalid


def documented(schema: type[BaseModel]) -> JsonObject:
    """For a route's `openapi_extra`, since FastAPI does not see a body that we read ourselves."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def _charset(request: Request) -> str | None:
    header = Message()
    header["content-type"] = request.headers.get("content-type") or "application/json"
    kind = header.get_content_type()
    if kind != "application/json" and not kind.endswith("+json"):  # Any web page may post other types to localhost.
        raise InvalidRequest(f"Send the header `Content-Type: application/json`, not {kind[:60]}.")
    return header.get_content_charset()


async def _read_parts(request: Request) -> dict[str, bytes]:
    async def whole() -> AsyncGenerator[bytes, None]:
        yield await _read_bytes(request)

    try:
        form = await MultiPartParser(request.headers, whole(), max_part_size=MAX_BODY_BYTES).parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"The multipart body cannot be read: {error}") from None
    parts = {name: part.encode() if isinstance(part, str) else await part.read() for name, part in form.items()}
    await form.close()
    return parts


async def _read_bytes(request: Request) -> bytes:
    if "body" not in request.scope:  # Kept, since a roll-out may make the gate run the request again.
        request.scope["body"] = await _receive(request)
    body = request.scope["body"]
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("identity", ""):
        body = await thread_pool.run(_decompress, body, encoding)
    thread_pool.weigh(len(body))
    return body


async def _receive(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
        raise BodyTooLarge(_TOO_LARGE)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise BodyTooLarge(_TOO_LARGE)
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the body's end.") from None
    return bytes(body)


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
        raise InvalidRequest(f"The content encoding {encoding[:20]!r} is not supported. Use gzip, zstd or none.")
    decompressor = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        body = decompressor.decompress(body, MAX_BODY_BYTES + 1)
    except (zlib.error, zstd.ZstdError):
        raise InvalidRequest(f"The body is not valid {encoding}.") from None
    if len(body) > MAX_BODY_BYTES:
        raise BodyTooLarge(_TOO_LARGE)
    return body


def _parse(body: bytes, charset: str | None) -> JsonObject:
    if body.startswith(b"\x1f\x8b"):
        raise InvalidRequest("The body is gzip, but has no `Content-Encoding: gzip` header.")
    try:
        value = json.loads(_decode(body, charset), parse_constant=_refuse_number, strict=False)
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.")
    check_counts(value)
    return _tidied(value, 1)


def _decode(body: bytes, charset: str | None) -> str:
    """A declared charset is often wrong, so it counts only for bytes that are not Unicode."""
    for encoding, errors in ((json.detect_encoding(body), "surrogatepass"), (charset or "utf-8", "strict")):
        try:
            return body.decode(encoding, errors)
        except (ValueError, LookupError):
            continue
    raise InvalidRequest("The body is not valid UTF-8, nor in the charset that its Content-Type names.")


def _tidied(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        _refuse_number("a number this large")
    if isinstance(value, dict | list) and depth > MAX_JSON_DEPTH:
        raise InvalidRequest(_TOO_DEEP)
    if isinstance(value, dict):
        return {well_formed(key): _tidied(item, depth + 1) for key, item in value.items()}
    return [_tidied(item, depth + 1) for item in value] if isinstance(value, list) else value


def _refuse_number(spelling: str) -> NoReturn:
    raise InvalidRequest(f"The body is not valid JSON: {spelling} is not allowed.")


def _place(problem: ErrorDetails, value: Any) -> str:
    """The path as the client wrote it, without the names that pydantic gives a union's branches."""
    steps = []
    for index, step in enumerate(problem["loc"]):
        is_tag = isinstance(value, dict) and value.get("type") == step and index + 1 < len(problem["loc"])
        present = isinstance(step, int) if isinstance(value, list) else isinstance(value, dict) and step in value
        if present and not (is_tag and problem["loc"][index + 1] in (*value, step)):
            steps.append(str(step))
            value = value[step]
        elif problem["type"] == "missing" and index + 1 == len(problem["loc"]):
            steps.append(str(step))
    return ".".join(steps)[:200]


def _explain(problem: ErrorDetails) -> str:
    if problem["type"] == "union_tag_invalid":
        context = problem["ctx"]
        return f"the type {str(context['tag'])[:60]!r} is not supported here. Supported: {context['expected_tags']}."
    return problem["msg"].removeprefix("Value error, ")
