"""Server-sent events."""

import json
from collections.abc import AsyncIterator, Callable, Iterable

from starlette.responses import StreamingResponse

from serve_app.api.exchange import Exchange
from serve_app.api.failures import as_request_error
from serve_app.conversation import JsonObject
from serve_app.errors import RequestError

DONE = "data: [DONE]\n\n"


def data_frame(payload: JsonObject | None) -> str:
    """None is a comment, which only keeps the connection alive."""
    # ASCII only: some clients also split lines at U+2028 and its kin.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n" if payload else ": waiting\n\n"


def named_frame(payload: JsonObject | None) -> str:
    return (f"event: {payload['type']}\n" if payload else "") + data_frame(payload)


def event_stream(
    exchange: Exchange,
    payloads: AsyncIterator[JsonObject | None],
    frame: Callable[[JsonObject | None], str],
    on_error: Callable[[RequestError], Iterable[JsonObject]],
    ending: str = "",
) -> StreamingResponse:
    async def frames() -> AsyncIterator[str]:
        try:
            async for payload in payloads:
                yield frame(payload)
        except Exception as error:
            failure = as_request_error(error, exchange.id)
            exchange.fail(failure)
            yield "".join(map(frame, on_error(failure)))
        if ending:
            yield ending

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(frames(), media_type="text/event-stream", headers=headers)
