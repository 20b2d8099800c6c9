"""Events as the chunks of Mistral's and llama.cpp's fill-in replies."""

from collections.abc import AsyncIterator, Iterator

from serve_app.api.chat.reply import ChunkWriter
from serve_app.conversation import JsonObject
from serve_app.events import Delta, Event, Finished, GenerationStats, Waiting, tokens_per_second


def fim_chunks(writer: ChunkWriter, index: int, event: Event) -> Iterator[JsonObject]:
    """A chat's chunks, each with content. Tabby fails on a delta that has none, such as the last of a chat."""
    for chunk in writer.write(index, event):
        for choice in chunk["choices"]:
            choice["delta"].setdefault("content", "")
        yield chunk


async def infill_chunks(events: AsyncIterator[Event], model: str) -> AsyncIterator[JsonObject | None]:
    async for event in events:
        if isinstance(event, Waiting):
            yield None
        elif isinstance(event, Delta):
            yield {"content": event.text, "stop": False}
        elif isinstance(event, Finished):
            yield _last_chunk(event, model)


async def collect_infill(chunks: AsyncIterator[JsonObject | None], response_fields: list[str]) -> JsonObject:
    """The whole reply, or only its `response_fields` if it has any of them."""
    received = [chunk async for chunk in chunks if chunk]
    content = "".join(chunk["content"] for chunk in received)
    whole: JsonObject = received[-1] | {"content": content}
    by_path = whole | {f"timings/{name}": value for name, value in whole["timings"].items()}
    selected = {path: by_path[path] for path in response_fields if path in by_path}
    return selected or whole


def _last_chunk(finished: Finished, model: str) -> JsonObject:
    return {
        "content": "",
        "stop": True,
        "model": model,
        "stop_type": _stop_type(finished),
        "stopping_word": finished.stop_string or "",
        "truncated": finished.reason == "context",
        "tokens_evaluated": finished.stats.prompt_tokens,
        "tokens_cached": finished.stats.cached_tokens,
        "tokens_predicted": finished.stats.completion_tokens,
        "timings": _timings(finished.stats),
    }


def _stop_type(finished: Finished) -> str:
    if finished.cut:
        return "limit"
    if finished.reason == "stop_string":
        return "word"
    return "eos"


def _timings(stats: GenerationStats) -> dict[str, float]:
    """Adds the rate of reading the prompt, which llama.vim shows."""
    timings = stats.timings
    return timings | {"prompt_per_second": tokens_per_second(timings["prompt_n"], stats.prompt_ms)}
