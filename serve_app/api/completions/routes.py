"""The routes of Completions and of the tokenizer."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.chat.request import conversation_of
from serve_app.api.chat.schema import ChatPrompt
from serve_app.api.completions.reply import ChunkWriter, collect
from serve_app.api.completions.request import check, plans_of
from serve_app.api.completions.schema import CompletionRequest, DetokenizeRequest, TokenizeRequest
from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentContext
from serve_app.api.http.encoded_json import json_response
from serve_app.api.http.validation import validate
from serve_app.api.shared.choices import Choices
from serve_app.conversation import Conversation, JsonObject, Options
from serve_app.errors import InvalidRequest
from serve_app.utils import thread_pool

router = APIRouter()
SCHEMAS = [CompletionRequest, TokenizeRequest, DetokenizeRequest]


@router.post("/v1/completions", openapi_extra=documented(CompletionRequest))
async def completions(context: CurrentContext) -> Response:
    request = await read_body(context.request, CompletionRequest)
    planner = context.service.generator.planner
    check(request, planner)
    caller = await context.admit(request)
    texts = [each if isinstance(each, str) else planner.vocabulary.spell(each) for each in request.prompt]
    plans = await plans_of(request, texts, planner, caller)
    choices = Choices(context, plans, request.n, "cmpl-")
    writer = ChunkWriter(request, texts, [plan.job.tokens for plan in choices.plans])
    events = await choices.start()
    chunks = choices.chunks(events, "text_completion", writer.write, request)
    if request.stream:
        return choices.stream(chunks)
    return json_response(await collect(chunks))


@router.post("/tokenize", openapi_extra=documented(TokenizeRequest))
async def tokenize(context: CurrentContext) -> Response:
    request = await read_body(context.request, TokenizeRequest)
    planner = context.service.generator.planner
    if request.messages is not None:
        conversation = await thread_pool.run(_as_conversation, request)
        prompt = await planner.prompt(conversation, Options(), context.identity.owner)
        tokens = prompt.tokens
        if not request.add_generation_prompt:
            end_of_messages = max(prompt.branch_points, default=1)
            tokens = tokens[:end_of_messages]
    elif request.prompt is not None:
        tokens = await thread_pool.run(planner.vocabulary.encode_raw, request.prompt, request.add_special_tokens)
    else:
        raise InvalidRequest("Send either prompt or messages.", "prompt")
    pieces = None
    if request.return_token_strs:
        pieces = await thread_pool.run(lambda: [planner.vocabulary.piece(token) for token in tokens])
    counted = {"count": len(tokens), "max_model_len": planner.context_length, "tokens": tokens, "token_strs": pieces}
    return await thread_pool.run(JSONResponse, counted)


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(context: CurrentContext) -> Response:
    request = await read_body(context.request, DetokenizeRequest)
    planner = context.service.generator.planner
    planner.check_tokens(request.tokens)
    return JSONResponse({"prompt": await thread_pool.run(planner.vocabulary.spell, request.tokens)})


@router.get("/tokenizer_info")
async def tokenizer_info(context: CurrentContext) -> JsonObject:
    """lm-evaluation-harness reads the special tokens and the chat template from here."""
    return await thread_pool.run(context.service.checkpoint.tokenizer_info)


def _as_conversation(request: TokenizeRequest) -> Conversation:
    chat_prompt = validate(ChatPrompt, request.model_dump())
    return conversation_of(chat_prompt)
