"""Read a request's body as people really send it, within limits, into its protocol's schema."""

import sys
import zlib
from collections.abc import AsyncGenerator, Collection
from email.message import Message

from fastapi import Request
from pydantic import BaseModel
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from serve_app.api.http.ignored_fields import log_ignored
from serve_app.api.http.json_parsing import parse_object
from serve_app.api.http.validation import Schema, validate
from serve_app.conversation import JsonObject
from serve_app.errors import BodyTooLarge, ClientDisconnected, InvalidRequest
from serve_app.utils import thread_pool

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 32 * 2**20
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32  # With 32 added, zlib recognises either header.
_TOO_LARGE = f"The body may have at most {MAX_BODY_BYTES // 2**20} MiB."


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
    _check_origin(request, allowed_origins)
    parts = await _read_parts(request)
    if "request" not in parts:
        raise InvalidRequest("A multipart body needs its JSON in a part named `request`.")
    return await thread_pool.run(_read_json, schema, parts["request"], None), parts


def _read_json(schema: type[Schema], body: bytes, charset: str | None) -> Schema:
    value = parse_object(body, charset)
    log_ignored(schema, value)
    return validate(schema, value)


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


def _check_origin(request: Request, allowed_origins: Collection[str]) -> None:
    """A browser lets any page post a form, without asking the server first."""
    origin = request.headers.get("origin")
    allowed = {each.rstrip("/") for each in allowed_origins}
    if origin and origin not in allowed and "*" not in allowed:
        raise InvalidRequest("A web page may send a multipart body only from one of cors_allow_origins.")


async def _read_parts(request: Request) -> dict[str, bytes]:
    async def whole() -> AsyncGenerator[bytes, None]:
        yield await _read_bytes(request)

    try:
        form = await MultiPartParser(request.headers, whole(), max_part_size=MAX_BODY_BYTES).parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"The multipart body cannot be read: {error}") from None
    parts = {}
    for name, part in form.items():
        if isinstance(part, str):
            parts[name] = part.encode()
        else:
            parts[name] = await part.read()
    await form.close()
    return parts


async def _read_bytes(request: Request) -> bytes:
    if "body" not in request.scope:  # It is kept, since a roll-out may make the middleware run the request again.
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
        raise ClientDisconnected("The connection closed before the body's end.") from None
    return bytes(body)


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
        raise InvalidRequest(f"The content encoding {encoding[:20]!r} is not supported. Use gzip, zstd or none.")
    decompressor = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_ZLIB_OR_GZIP)
    try:
        body = decompressor.decompress(body, MAX_BODY_BYTES + 1)
    except (zlib.error, zstd.ZstdError):
        raise InvalidRequest(f"The body is not valid {encoding}.") from None
    if len(body) > MAX_BODY_BYTES:
        raise BodyTooLarge(_TOO_LARGE)
    return body
