"""Events as Completions chunks, and chunks collected into a whole reply."""

from collections.abc import AsyncIterator, Iterator
from itertools import accumulate

from serve_app.api.choices import finish_reason
from serve_app.conversation import JsonObject
from serve_app.events import Delta, Event, Finished, Logprob, Started


class ChunkWriter:
    def __init__(self, echoes: list[str], with_logprobs: bool) -> None:
        """`echoes` has the text that each choice starts with."""
        self._echoes, self._with_logprobs = echoes, with_logprobs
        self._offsets = [0] * len(echoes)

    def write(self, index: int, event: Event) -> Iterator[JsonObject]:
        if isinstance(event, Started | Delta | Finished):
            text = self._echoes[index] if isinstance(event, Started) else event.text if isinstance(event, Delta) else ""
            scores = self._logprobs(event.logprobs if isinstance(event, Delta) else [], self._offsets[index])
            self._offsets[index] += len(text)
            reason = finish_reason(event) if isinstance(event, Finished) else None
            yield {"choices": [{"index": index, "text": text, "logprobs": scores, "finish_reason": reason}]}

    def _logprobs(self, logprobs: list[Logprob], offset: int) -> JsonObject | None:
        if not self._with_logprobs:
            return None
        return {
            "tokens": [each.text for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [{other.text: other.logprob for other in reversed(each.top)} for each in logprobs],
            "text_offset": list(accumulate((len(each.text) for each in logprobs), initial=offset))[:-1],
        }


async def collect(chunks: AsyncIterator[JsonObject | None]) -> JsonObject:
    """The chunks must end with the one for usage."""
    received = [chunk async for chunk in chunks if chunk]
    choices: dict[int, JsonObject] = {}
    for piece in (choice for chunk in received for choice in chunk["choices"]):
        if (whole := choices.setdefault(piece["index"], piece)) is not piece:
            whole["text"] += piece["text"]
            whole["finish_reason"] = piece["finish_reason"]
            for key, values in (piece["logprobs"] or {}).items():
                whole["logprobs"][key] += values
    return received[-1] | {"choices": [choices[index] for index in sorted(choices)]}
