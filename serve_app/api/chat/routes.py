"""The route of Chat Completions."""

from fastapi import APIRouter
from starlette.responses import Response

from serve_app.api.chat.reply import ChunkWriter, collect
from serve_app.api.chat.request import conversation_of, options_of
from serve_app.api.chat.schema import ChatRequest
from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentContext
from serve_app.api.http.encoded_json import json_response
from serve_app.api.shared.choices import Choices
from serve_app.utils import thread_pool

router = APIRouter()
SCHEMAS = [ChatRequest]


@router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest))
@router.post("/chat/completions", include_in_schema=False)
@router.post("/chat", include_in_schema=False)
async def chat_completions(context: CurrentContext) -> Response:
    request = await read_body(context.request, ChatRequest)
    options = options_of(request)
    caller = await context.admit(request)
    conversation = await thread_pool.run(conversation_of, request)
    plan = await context.service.generator.planner.plan(conversation, options, caller)
    choices = Choices(context, [plan], request.n, "chatcmpl-")
    custom_tools = {tool.name for tool in request.tools if tool.type == "custom"}
    writer = ChunkWriter(request, plan.job.tokens, custom_tools, request.shows_thoughts)
    events = await choices.start()
    chunks = choices.chunks(events, "chat.completion.chunk", writer.write, request)
    if request.stream:
        return choices.stream(chunks)
    return json_response(await collect(chunks, with_logprobs=options.sampling.top_logprobs is not None))
