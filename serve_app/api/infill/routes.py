from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.chat.reply import ChunkWriter, collect
from serve_app.api.http.body import documented, read_body
from serve_app.api.http.context import CurrentContext
from serve_app.api.http.encoded_json import json_response
from serve_app.api.http.failures import openai_envelope
from serve_app.api.http.sse import data_frame, event_stream
from serve_app.api.infill.schema import FimRequest, InfillRequest
from serve_app.api.shared.choices import Choices
from serve_app.api.shared.translation import refuse_fields
from serve_app.conversation import JsonObject
from serve_app.events import Delta, Event, Finished, GenerationStats, Waiting
from serve_app.gemma.infill import Gap

router = APIRouter()
SCHEMAS = [FimRequest, InfillRequest]


@router.post("/v1/fim/completions", openapi_extra=documented(FimRequest))
async def fim_completions(context: CurrentContext) -> Response:
    request = await read_body(context.request, FimRequest)
    planner = context.service.generator.planner
    refuse_fields(prompt_logprobs=request.prompt_logprobs is not None, logprob_token_ids=request.logprob_token_ids)
    gap = Gap(request.prompt, request.suffix)
    options = replace(request.options(max_tokens=request.max_tokens), stop=gap.stops(request.stop))
    plan = await planner.plan_gap(gap, options, context.caller())
    choices = Choices(context, [plan], request.n, "cmpl-")
    write = partial(_with_content, ChunkWriter(request))
    chunks = choices.chunks(await choices.start(), "chat.completion.chunk", write, request)
    return choices.stream(chunks) if request.stream else json_response(await collect(chunks, with_logprobs=False))


@router.post("/infill", openapi_extra=documented(InfillRequest))
async def infill(context: CurrentContext) -> Response:
    request = await read_body(context.request, InfillRequest)
    service = context.service
    gap = request.gap
    # Editors send 0 to have their other files read ahead of time.
    max_tokens = None if request.n_predict < 0 else request.n_predict
    options = request.options(max_tokens=max_tokens, stop=gap.stops(request.stop))
    plan = await service.generator.planner.plan_gap(gap, options, context.caller())
    events = await context.keep(service.generator.run(plan, context.new_stats()))
    await anext(events)  # A refusal still gets its own status.
    chunks = _chunks(events, service.name_for(request.model, request.decoding))
    if request.stream:
        return event_stream(context, chunks, data_frame, lambda error: [openai_envelope(error)])
    received = [chunk async for chunk in chunks if chunk]
    whole: JsonObject = received[-1] | {"content": "".join(chunk["content"] for chunk in received)}
    by_path = whole | {f"timings/{name}": value for name, value in whole["timings"].items()}
    return JSONResponse({path: by_path[path] for path in request.response_fields if path in by_path} or whole)


def _with_content(writer: ChunkWriter, index: int, event: Event) -> Iterator[JsonObject]:
    """Tabby fails on a chunk whose delta has no content, such as the last of a chat."""
    for chunk in writer.write(index, event):
        for choice in chunk["choices"]:
            choice["delta"].setdefault("content", "")
        yield chunk


async def _chunks(events: AsyncIterator[Event], model: str) -> AsyncIterator[JsonObject | None]:
    async for event in events:
        if isinstance(event, Waiting):
            yield None
        elif isinstance(event, Delta):
            yield {"content": event.text, "stop": False}
        elif isinstance(event, Finished):
            yield {
                "content": "",
                "stop": True,
                "model": model,
                "stop_type": "limit" if event.cut else "word" if event.reason == "stop_string" else "eos",
                "stopping_word": event.stop_string or "",
                "truncated": event.reason == "context",
                "tokens_evaluated": event.stats.prompt_tokens,
                "tokens_cached": event.stats.cached_tokens,
                "tokens_predicted": event.stats.completion_tokens,
                "timings": _timings(event.stats),
            }


def _timings(stats: GenerationStats) -> dict[str, float]:
    """With the rate of reading the prompt, which llama.vim shows."""
    timings = stats.timings
    speed = 1000 * timings["prompt_n"] / stats.prompt_ms if stats.prompt_ms else 0.0
    return timings | {"prompt_per_second": round(speed, 3)}
