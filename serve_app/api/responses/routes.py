"""The routes of Responses."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.responses import JSONResponse, Response

from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentContext, RequestContext
from serve_app.api.http.encoded_json import json_response
from serve_app.api.http.sse import event_stream, named_frame
from serve_app.api.responses.archive import Archive
from serve_app.api.responses.reply import StreamWriter
from serve_app.api.responses.request import conversation_of, options_of
from serve_app.api.responses.schema import InputTokensRequest, ResponsesRequest
from serve_app.api.responses.tools import Toolbox
from serve_app.api.shared.translation import refuse_fields
from serve_app.conversation import JsonObject, Options
from serve_app.errors import NotFound, UpgradeRequired
from serve_app.utils import thread_pool

router = APIRouter(prefix="/v1/responses")
SCHEMAS = [ResponsesRequest, InputTokensRequest]


@router.post("", openapi_extra=documented(ResponsesRequest))
async def create(context: CurrentContext) -> Response:
    request = await read_body(context.request, ResponsesRequest)
    caller = await context.admit(request)
    archive = _archive(context)
    history = await archive.history_of(request)
    toolbox = Toolbox(context.service.generator.can_search, request.max_tool_calls)
    conversation = await thread_pool.run(conversation_of, request, history, toolbox)
    context.name_omitted_tools(toolbox.omitted)

    async def save(response: JsonObject) -> None:
        if request.store:
            await archive.save(response, history)

    _, events = await context.reply(conversation, options_of(request, toolbox), caller)
    writer = StreamWriter(request, toolbox, context.model_name(request.decoding))
    context.reply_id = writer.id
    stream = writer.stream(events, save)
    if request.stream:
        return event_stream(context, stream, named_frame, writer.fail)
    payloads = [payload async for payload in stream]
    return json_response(payloads[-1]["response"])


@router.get("", include_in_schema=False)
async def upgrade() -> Response:
    """Where a WebSocket upgrade arrives if the HTTP server does not know them."""
    raise UpgradeRequired


@router.post("/input_tokens", openapi_extra=documented(InputTokensRequest))
async def input_tokens(context: CurrentContext) -> Response:
    request = await read_body(context.request, InputTokensRequest)
    generator = context.service.generator
    history = await _archive(context).history_of(request)
    conversation = await thread_pool.run(conversation_of, request, history, Toolbox(generator.can_search))
    options = Options(truncate=request.truncation == "auto")
    prompt = await generator.planner.prompt(conversation, options, context.identity.owner)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})


@router.get("/{response_id}")
async def retrieve(context: CurrentContext, response_id: str, stream: bool = False) -> Response:
    refuse_fields(stream=stream)
    stored = await _archive(context).load(response_id)
    return JSONResponse(stored["response"])


@router.delete("/{response_id}")
async def delete(context: CurrentContext, response_id: str) -> Response:
    await _archive(context).delete(response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


@router.get("/{response_id}/input_items")
async def input_items(
    context: CurrentContext,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    stored = await _archive(context).load(response_id)
    items = stored["input"]
    if order == "desc":
        items = items[::-1]
    if after is not None:
        items = _items_after(items, after)
    page = items[:limit]
    listing = {"object": "list", "data": page, "has_more": len(items) > limit, "first_id": "", "last_id": ""}
    if page:
        listing["first_id"] = page[0]["id"]
        listing["last_id"] = page[-1]["id"]
    return JSONResponse(listing)


def _items_after(items: list[JsonObject], id: str) -> list[JsonObject]:
    """An id may occur twice. Its last place counts, so that a client that pages through the list reaches the end."""
    places = [index for index, item in enumerate(items) if item["id"] == id]
    if not places:
        raise NotFound(f"The response has no input item {id[:100]!r}.", "after")
    return items[places[-1] + 1 :]


def _archive(context: RequestContext) -> Archive:
    return Archive(context.service.store, context.identity)
