"""Server-sent events."""

from collections.abc import AsyncIterator, Callable, Iterable

from starlette.responses import StreamingResponse

from serve_app.api.http.context import RequestContext
from serve_app.api.http.encoded_json import json_pieces, paced
from serve_app.api.http.failures import as_request_error
from serve_app.conversation import JsonObject
from serve_app.errors import RequestError

DONE = "data: [DONE]\n\n"


def data_frame(payload: JsonObject | None) -> list[str]:
    """One event, in several pieces if it is long. None gives a comment, which only keeps the connection alive."""
    if not payload:
        return [": waiting\n\n"]
    pieces = json_pieces(payload, ensure_ascii=True)  # Some clients also split lines at U+2028 and its kin.
    pieces[0] = f"data: {pieces[0]}"
    pieces[-1] += "\n\n"
    return pieces


def named_frame(payload: JsonObject | None) -> list[str]:
    pieces = data_frame(payload)
    if payload:
        pieces[0] = f"event: {payload['type']}\n{pieces[0]}"
    return pieces


def event_stream(
    context: RequestContext,
    payloads: AsyncIterator[JsonObject | None],
    frame: Callable[[JsonObject | None], list[str]],
    on_error: Callable[[RequestError], Iterable[JsonObject]],
    ending: str = "",
) -> StreamingResponse:
    async def frames() -> AsyncIterator[str]:
        try:
            async for payload in payloads:
                async for piece in paced(frame(payload)):
                    yield piece
        except Exception as error:
            failure = as_request_error(error, context.id)
            context.fail(failure)
            yield "".join(piece for each in on_error(failure) for piece in frame(each))
        if ending:
            yield ending

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(frames(), media_type="text/event-stream", headers=headers)
