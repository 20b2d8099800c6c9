"""Several replies to one request, side by side, as Chat Completions and Completions both stream them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence

from starlette.responses import Response

from serve_app.api.http.context import RequestContext
from serve_app.api.http.failures import openai_envelope
from serve_app.api.http.sse import DONE, data_frame, event_stream
from serve_app.api.shared.choices_schema import ChoicesRequest
from serve_app.conversation import JsonObject, new_id
from serve_app.events import (
    MANY_SCORES,
    Delta,
    Event,
    Finished,
    GenerationStats,
    PromptScored,
    Sampled,
    Started,
    Waiting,
)
from serve_app.generation.plan import Plan
from serve_app.utils import thread_pool

IndexedEvents = AsyncIterator[tuple[int, Event]]
WriteChunks = Callable[[int, Event], Iterable[JsonObject]]


class Choices:
    """`count` replies to each of `prompts`, numbered through all of them."""

    def __init__(self, context: RequestContext, prompts: Sequence[Plan], count: int, prefix: str) -> None:
        self._context = context
        context.choices_per_prompt = count
        self.plans = list(prompts)
        if count > 1:
            self.plans = [plan.as_choice(index) for plan in prompts for index in range(count)]
        options = prompts[0].options
        context.reply_id = new_id(prefix)
        self.heading: JsonObject = {
            "id": context.reply_id,
            "created": int(time.time()),
            "model": context.model_name(options.sampling.decoding),
        }

    async def start(self) -> IndexedEvents:
        """Waits until every choice is admitted, so that a refusal still gets its own status."""
        context = self._context
        streams = []
        for plan in self.plans:
            stream = context.service.generator.run(plan, context.new_stats())
            streams.append(await context.keep(stream))
        firsts = await _first_events(streams)
        return await context.keep(_merged(streams, firsts))

    async def chunks(
        self,
        events: IndexedEvents,
        kind: str,
        write: WriteChunks,
        request: ChoicesRequest,
    ) -> AsyncIterator[JsonObject | None]:
        """`write` gives the fields of the chunks for one event."""
        wishes = request.stream_options
        with_usage = wishes.include_usage or wishes.continuous_usage_stats or not request.stream
        heading = self.heading | {"object": kind}
        if with_usage:
            heading["usage"] = None
        unfinished = len(self.plans)
        # Benchmarks take any chunk with choices for the first token, so a choice's opening waits for its next chunk.
        openings: dict[int, list[JsonObject]] = {}
        async for index, event in events:
            if isinstance(event, Finished):
                unfinished -= 1
            written = await _written(write, index, event)
            if isinstance(event, Waiting):
                yield None
            elif isinstance(event, Started) and not wishes.include_drafts:
                openings[index] = written
            elif written:
                if wishes.continuous_usage_stats:
                    heading["usage"] = _usage(self._context.stats)
                for fields in openings.pop(index, []):
                    yield heading | fields
                for fields in written:
                    chunk = heading | fields
                    if not unfinished:
                        chunk["timings"] = self._context.stats.timings
                    yield chunk
        if with_usage:
            yield heading | {
                "choices": [],
                "usage": _usage(self._context.stats),
                "timings": self._context.stats.timings,
            }

    def stream(self, chunks: AsyncIterator[JsonObject | None]) -> Response:
        return event_stream(self._context, chunks, data_frame, lambda error: [openai_envelope(error)], DONE)


async def _first_events(streams: list[AsyncIterator[Event]]) -> list[Event]:
    """Waits for every stream even if one fails, since a stream cannot be closed while it is being read."""
    results = await asyncio.gather(*map(anext, streams), return_exceptions=True)
    events = []
    for result in results:
        if isinstance(result, BaseException):
            raise result
        events.append(result)
    return events


async def _written(write: WriteChunks, index: int, event: Event) -> list[JsonObject]:
    chunks = write(index, event)  # This is a generator, so its work is done on the thread that lists it.
    if _is_slow_to_write(event):
        return await thread_pool.run(list, chunks)
    return list(chunks)


def _is_slow_to_write(event: Event) -> bool:
    if isinstance(event, Delta | Sampled):
        return sum(len(logprob.top) for logprob in event.logprobs) > MANY_SCORES
    return isinstance(event, PromptScored)


def finish_reason(finished: Finished) -> str:
    if finished.cut:
        return "length"
    if finished.reason == "calls":
        return "tool_calls"
    return "stop"


def _usage(stats: GenerationStats) -> JsonObject:
    details = {"reasoning_tokens": stats.reasoning_tokens}
    if stats.prediction_tokens:
        accepted = min(stats.accepted_prediction_tokens, stats.completion_tokens)
        details["accepted_prediction_tokens"] = accepted
        details["rejected_prediction_tokens"] = stats.prediction_tokens - accepted
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        "completion_tokens_details": details,
    }


async def _merged(streams: list[AsyncIterator[Event]], firsts: list[Event]) -> AsyncGenerator[tuple[int, Event], None]:
    """The events of all the streams as they come, each with its stream's index."""
    for index, event in enumerate(firsts):
        yield index, event
    pending = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                index = pending.pop(task)
                event = task.result()
                if not isinstance(event, Finished):
                    pending[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, event
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
