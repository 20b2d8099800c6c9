"""Mistral's and llama.cpp's routes for filling a gap in a file."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.chat.reply import ChunkWriter, collect
from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentContext
from serve_app.api.http.encoded_json import json_response
from serve_app.api.http.failures import openai_envelope
from serve_app.api.http.sse import data_frame, event_stream
from serve_app.api.infill.reply import collect_infill, fim_chunks, infill_chunks
from serve_app.api.infill.schema import FimRequest, InfillRequest
from serve_app.api.shared.choices import Choices
from serve_app.api.shared.translation import refuse_fields
from serve_app.gemma.infill import Gap

router = APIRouter()
SCHEMAS = [FimRequest, InfillRequest]


@router.post("/v1/fim/completions", openapi_extra=documented(FimRequest))
async def fim_completions(context: CurrentContext) -> Response:
    request = await read_body(context.request, FimRequest)
    planner = context.service.generator.planner
    refuse_fields(prompt_logprobs=request.prompt_logprobs is not None, logprob_token_ids=request.logprob_token_ids)
    gap = Gap(request.prompt, request.suffix)
    options = request.options(max_tokens=request.max_tokens, stop=gap.stops(request.stop))
    plan = await planner.plan_gap(gap, options, await context.admit(request))
    choices = Choices(context, [plan], request.n, "cmpl-")
    write = partial(fim_chunks, ChunkWriter(request, plan.job.tokens))
    events = await choices.start()
    chunks = choices.chunks(events, "chat.completion.chunk", write, request)
    if request.stream:
        return choices.stream(chunks)
    return json_response(await collect(chunks, with_logprobs=False))


@router.post("/infill", openapi_extra=documented(InfillRequest))
async def infill(context: CurrentContext) -> Response:
    request = await read_body(context.request, InfillRequest)
    service = context.service
    gap = request.gap
    # -1 means no limit. Editors send 0 to have their other files read ahead of time.
    max_tokens = None if request.n_predict < 0 else request.n_predict
    options = request.options(max_tokens=max_tokens, stop=gap.stops(request.stop))
    plan = await service.generator.planner.plan_gap(gap, options, await context.admit(request))
    events = await context.keep(service.generator.run(plan, context.new_stats()))
    await anext(events)  # This waits for admission, so that a refusal still gets its own status.
    chunks = infill_chunks(events, context.model_name(request.decoding))
    if request.stream:
        return event_stream(context, chunks, data_frame, lambda error: [openai_envelope(error)])
    return JSONResponse(await collect_infill(chunks, request.response_fields))
