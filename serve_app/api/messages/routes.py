from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentExchange, Exchange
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
async def messages(exchange: CurrentExchange) -> Response:
    request = await read_body(exchange.request, MessagesRequest)
    conversation, toolbox = await thread_pool.run(_translate, request, exchange)
    writer = StreamWriter(
        exchange.service.name_for(request.model, request.decoding), show_thinking=request.thinking.display != "omitted"
    )
    exchange.reply_id = writer.id
    stream = writer.stream(*await exchange.reply(conversation, options_of(request, toolbox)))
    if request.stream:
        return event_stream(exchange, stream, named_frame, lambda error: [anthropic_envelope(error, exchange.id)])
    return JSONResponse(await collect(stream))


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountRequest))
async def count_tokens(exchange: CurrentExchange) -> Response:
    conversation, _ = await thread_pool.run(_translate, await read_body(exchange.request, CountRequest), exchange)
    prompt = await exchange.service.generator.planner.prompt(conversation, Options())
    return JSONResponse({"input_tokens": len(prompt.tokens)})


def _translate(request: CountRequest, exchange: Exchange) -> tuple[Conversation, Toolbox]:
    toolbox = Toolbox(request, exchange.service.generator.can_search)
    conversation = conversation_of(request, toolbox)
    exchange.name_omitted_tools(toolbox.omitted)
    return conversation, toolbox
