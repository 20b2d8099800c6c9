import asyncio

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.body import documented, read_body, validate
from serve_app.api.chat.request import conversation_of
from serve_app.api.chat.schema import ChatPrompt
from serve_app.api.choices import Choices
from serve_app.api.completions.schema import CompletionRequest, DetokenizeRequest, TokenizeRequest
from serve_app.api.completions.wire import ChunkWriter, collect
from serve_app.api.exchange import CurrentExchange
from serve_app.api.schema import MAX_CHOICES, refuse_fields
from serve_app.conversation import Options
from serve_app.errors import InvalidRequest

router = APIRouter()
SCHEMAS = [CompletionRequest, TokenizeRequest, DetokenizeRequest]


@router.post("/v1/completions", openapi_extra=documented(CompletionRequest))
async def completions(exchange: CurrentExchange) -> Response:
    request, planner = await read_body(exchange.request, CompletionRequest), exchange.service.generator.planner
    refuse_fields(suffix=request.suffix, best_of=request.best_of > request.n, logit_bias=request.logit_bias)
    if request.echo and request.logprobs is not None:
        raise InvalidRequest("echo cannot be combined with logprobs: a prompt's tokens are not scored.", "echo")
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise InvalidRequest(f"Prompts times n may be at most {MAX_CHOICES}.", "prompt")
    options = Options(
        request.max_tokens, request.stop, request.sampling, top_logprobs=request.logprobs, model=request.model
    )
    plans = [
        await planner.plan_raw(each, request.add_special_tokens, options, exchange.caller()) for each in request.prompt
    ]
    texts = [each if isinstance(each, str) else planner.vocabulary.spell(each) for each in request.prompt]
    echoes = [text if request.echo else "" for text in texts for _ in range(request.n)]

    choices, writer = Choices(exchange, plans, request.n, "cmpl-"), ChunkWriter(echoes, request.logprobs is not None)
    with_usage = request.stream_options.include_usage or not request.stream
    chunks = choices.chunks(await choices.start(), "text_completion", writer.write, with_usage)
    return choices.stream(chunks) if request.stream else JSONResponse(await collect(chunks))


@router.post("/tokenize", openapi_extra=documented(TokenizeRequest))
async def tokenize(exchange: CurrentExchange) -> Response:
    request, planner = await read_body(exchange.request, TokenizeRequest), exchange.service.generator.planner
    if request.messages is not None:
        conversation = conversation_of(validate(ChatPrompt, request.model_dump()))
        prompt = await planner.prompt(conversation, Options())
        tokens = (
            prompt.tokens if request.add_generation_prompt else prompt.tokens[: max(prompt.branch_points, default=1)]
        )
    elif request.prompt is not None:
        tokens = await asyncio.to_thread(planner.vocabulary.encode_raw, request.prompt, request.add_special_tokens)
    else:
        raise InvalidRequest("Send either prompt or messages.", "prompt")
    pieces = list(map(planner.vocabulary.piece, tokens)) if request.return_token_strs else None
    return JSONResponse(
        {"count": len(tokens), "max_model_len": planner.context_length, "tokens": tokens, "token_strs": pieces}
    )


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(exchange: CurrentExchange) -> Response:
    request, planner = await read_body(exchange.request, DetokenizeRequest), exchange.service.generator.planner
    planner.check_tokens(request.tokens)
    return JSONResponse({"prompt": await asyncio.to_thread(planner.vocabulary.spell, request.tokens)})
