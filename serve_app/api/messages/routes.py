"""The routes of Messages."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentContext, RequestContext
from serve_app.api.http.failures import anthropic_envelope
from serve_app.api.http.sse import event_stream, named_frame
from serve_app.api.messages.reply import StreamWriter, collect
from serve_app.api.messages.request import conversation_of, options_of
from serve_app.api.messages.schema import CountRequest, MessagesRequest
from serve_app.api.messages.tools import Toolbox
from serve_app.conversation import Conversation, Options
from serve_app.utils import thread_pool

router = APIRouter()
SCHEMAS = [MessagesRequest, CountRequest]


@router.post("/v1/messages", openapi_extra=documented(MessagesRequest))
async def messages(context: CurrentContext) -> Response:
    request = await read_body(context.request, MessagesRequest)
    caller = await context.admit(request)
    conversation, toolbox = await thread_pool.run(_translate, request, context)
    model = context.model_name(request.decoding)
    writer = StreamWriter(model, show_thinking=request.thinking.display != "omitted")
    context.reply_id = writer.id
    started, events = await context.reply(conversation, options_of(request, toolbox), caller)
    stream = writer.stream(started, events)
    if request.stream:
        return event_stream(context, stream, named_frame, lambda error: [anthropic_envelope(error, context.id)])
    return JSONResponse(await collect(stream))


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountRequest))
async def count_tokens(context: CurrentContext) -> Response:
    request = await read_body(context.request, CountRequest)
    conversation, _ = await thread_pool.run(_translate, request, context)
    prompt = await context.service.generator.planner.prompt(conversation, Options(), context.identity.owner)
    return JSONResponse({"input_tokens": len(prompt.tokens)})


def _translate(request: CountRequest, context: RequestContext) -> tuple[Conversation, Toolbox]:
    toolbox = Toolbox(request, context.service.generator.can_search)
    conversation = conversation_of(request, toolbox)
    context.name_omitted_tools(toolbox.omitted)
    return conversation, toolbox
