"""Events as Chat Completions chunks, and chunks collected into a whole reply."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Iterator
from itertools import chain

from serve_app.api.http.encoded_json import encoded
from serve_app.api.shared.choices import finish_reason
from serve_app.api.shared.choices_schema import ChoicesRequest
from serve_app.api.shared.logprobs import logprob_entry, prompt_entries
from serve_app.conversation import JsonObject, ToolCall
from serve_app.events import (
    Called,
    CausalPass,
    Checked,
    Delta,
    Drafted,
    Event,
    Finished,
    Logprob,
    PromptScored,
    Sampled,
    Started,
)

_OF_THE_PROMPT = ("prompt_logprobs", "prompt_token_ids")


class ChunkWriter:
    def __init__(
        self,
        request: ChoicesRequest,
        prompt: list[int],
        custom_tools: Collection[str] = (),
        shows_thoughts: bool = True,
    ) -> None:
        self._request = request
        self._prompt = prompt
        self._custom_tools = custom_tools
        self._shows_thoughts = shows_thoughts
        self._calls: Counter[int] = Counter()

    def write(self, index: int, event: Event) -> Iterator[JsonObject]:
        def chunk(delta: JsonObject, **fields: object) -> JsonObject:
            return {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields]}

        match event:
            case Started():
                opening = chunk({"role": "assistant", "content": ""})
                if self._request.return_token_ids:
                    opening["prompt_token_ids"] = self._prompt
                yield opening
            case Delta(kind="thought") if not self._shows_thoughts:
                yield chunk({})  # It keeps the stream alive.
            case Delta(kind="thought"):
                yield chunk({"reasoning_content": event.text, "reasoning": event.text})
            case Delta():
                yield chunk({"content": event.text}, logprobs=self._scores(event.logprobs))
            case Sampled():
                yield chunk({}, logprobs=self._scores(event.logprobs), token_ids=event.tokens)
            case PromptScored() if index == 0:
                yield chunk({}) | {"prompt_logprobs": prompt_entries(event, self._request.prompt_logprobs or 0)}
            case Called():
                yield chunk({"tool_calls": [{"index": self._calls[index]} | self._call(event.call)]})
                self._calls[index] += 1
            case Drafted():
                yield chunk({}) | {"draft": _draft(event)}
            case Checked():
                yield chunk({}) | {"passes": list(map(_pass, event.passes))}
            case Finished():
                yield chunk({}, finish_reason=finish_reason(event))

    def _scores(self, logprobs: list[Logprob]) -> JsonObject | None:
        if not logprobs:
            return None
        as_ids = self._request.return_tokens_as_token_ids
        return {"content": encoded(logprob_entry(each, as_ids) for each in logprobs)}

    def _call(self, call: ToolCall) -> JsonObject:
        if call.name in self._custom_tools:
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.free_text}}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.json}}


async def collect(chunks: AsyncIterator[JsonObject | None], with_logprobs: bool) -> JsonObject:
    """The chunks must end with the one for usage."""
    received = [chunk async for chunk in chunks if chunk]
    by_index = defaultdict(list)
    for chunk in received:
        for piece in chunk["choices"]:
            by_index[piece["index"]].append(piece)
    choices = [_whole_choice(by_index[index], with_logprobs) for index in sorted(by_index)]
    of_the_prompt = {name: chunk[name] for chunk in received for name in _OF_THE_PROMPT if name in chunk}
    usage = received[-1]
    return of_the_prompt | usage | {"object": "chat.completion", "choices": choices}


def _whole_choice(pieces: list[JsonObject], with_logprobs: bool) -> JsonObject:
    message = _whole_message([piece["delta"] for piece in pieces])
    logprobs = _whole_logprobs(pieces) if with_logprobs else None
    last = pieces[-1]
    choice = {"index": last["index"], "message": message, "logprobs": logprobs, "finish_reason": last["finish_reason"]}
    if runs := [piece["token_ids"] for piece in pieces if "token_ids" in piece]:
        choice["token_ids"] = list(chain.from_iterable(runs))
    return choice


def _whole_message(deltas: list[JsonObject]) -> JsonObject:
    content = "".join(delta.get("content", "") for delta in deltas)
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas)
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
    if reasoning:
        message["reasoning_content"] = reasoning
        message["reasoning"] = reasoning
    if calls:
        message["content"] = content or None
        message["tool_calls"] = [_without_index(call) for call in calls]
    return message


def _without_index(call: JsonObject) -> JsonObject:
    return {name: value for name, value in call.items() if name != "index"}


def _whole_logprobs(pieces: list[JsonObject]) -> JsonObject:
    entries = []
    for piece in pieces:
        if piece["logprobs"]:
            entries += piece["logprobs"]["content"]
    return {"content": entries, "refusal": None}


def _draft(draft: Drafted) -> JsonObject:
    return {
        "block": draft.block,
        "step": draft.step,
        "tokens": draft.pieces,
        "confidence": [round(each, 3) for each in draft.confidence],
        "accepted": draft.accepted,
    }


def _pass(each: CausalPass) -> JsonObject:
    return {"source": each.source, "draft": each.pieces, "kept": each.kept, "written": each.written}
