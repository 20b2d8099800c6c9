"""Events as Completions chunks, and chunks collected into a whole reply."""

import codecs
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace

from serve_app.api.completions.schema import CompletionRequest
from serve_app.api.http.encoded_json import Encoded, encoded, in_runs
from serve_app.api.shared.choices import finish_reason
from serve_app.api.shared.logprobs import prompt_entries, token_name
from serve_app.conversation import JsonObject
from serve_app.events import Delta, Event, Finished, Logprob, PromptScored, Sampled, Started


class ChunkWriter:
    def __init__(self, request: CompletionRequest, prompts: list[str], prompt_ids: list[list[int]]) -> None:
        self._request = request
        self._prompt_ids = prompt_ids  # by choice
        self._echoes: list[str] = []  # by choice
        for prompt in prompts:
            echo = prompt if request.echo else ""
            self._echoes += [echo] * request.n
        self._offsets = [_Offsets(echo, request.scores_echo) for echo in self._echoes]

    def write(self, index: int, event: Event) -> Iterator[JsonObject]:
        def chunk(text: str = "", logprobs: Iterable[Logprob] = (), **fields: object) -> JsonObject:
            scores = self._logprobs(logprobs, index)
            return {"choices": [{"index": index, "text": text, "logprobs": scores, "finish_reason": None} | fields]}

        request = self._request
        match event:
            case Started() if request.return_token_ids:
                yield chunk(self._echoes[index], prompt_token_ids=self._prompt_ids[index], token_ids=[])
            case Started():
                yield chunk(self._echoes[index])
            case PromptScored():
                if request.scores_echo:
                    trimmed = (replace(each, top=each.top[: request.top_logprobs]) for each in event.logprobs())
                    yield chunk("", trimmed)
                if request.prompt_logprobs is not None:
                    yield chunk(prompt_logprobs=prompt_entries(event, request.prompt_logprobs))
            case Sampled() if request.return_token_ids:
                yield chunk("", event.logprobs, token_ids=event.tokens)
            case Sampled():
                yield chunk("", event.logprobs)
            case Delta():
                yield chunk(event.text, event.logprobs)
            case Finished():
                yield chunk(finish_reason=finish_reason(event))

    def _logprobs(self, logprobs: Iterable[Logprob], index: int) -> JsonObject | None:
        if self._request.top_logprobs is None:
            return None
        as_ids = self._request.return_tokens_as_token_ids
        columns: dict[str, list[Encoded]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for run in in_runs(logprobs):
            columns["tokens"] += encoded(_name(each, as_ids) for each in run)
            columns["token_logprobs"] += encoded(each.logprob for each in run)
            columns["top_logprobs"] += encoded(_alternatives(each, as_ids) for each in run)
            columns["text_offset"] += encoded(self._offsets[index].advance(each) for each in run)
        return columns


def _name(logprob: Logprob, as_id: bool) -> str:
    """A token that is only a part of a character is named by its bytes, as in OpenAI's replies."""
    is_text = logprob.text.encode() == logprob.piece
    if as_id or is_text:
        return token_name(logprob, as_id)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)


def _alternatives(logprob: Logprob, as_ids: bool) -> dict[str, float | None] | None:
    """Two tokens may spell the same text. The position's own token keeps the name, or else the likelier one."""
    if logprob.logprob is None:
        return None
    owners = {_name(logprob, as_ids): logprob.token}
    alternatives = {}
    for other in logprob.top:
        name = _name(other, as_ids)
        owner = owners.setdefault(name, other.token)
        if owner != other.token:
            name = token_name(other, as_id=True)
        alternatives[name] = other.logprob
    return alternatives


class _Offsets:
    """Where each token begins in a choice's text, in characters. One character may take several tokens.

    They are counted from the tokens and not from the text that was sent, since some text may be held back.
    """

    def __init__(self, echo: str, scores_echo: bool) -> None:
        self._echo = echo
        self._next = 0 if scores_echo else len(echo)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, logprob: Logprob) -> int:
        """Returns this token's offset, and moves past it."""
        offset = self._next
        is_added_bos = logprob.logprob is None and not self._echo.encode().startswith(logprob.piece)
        if logprob.is_in_text and not is_added_bos:
            self._next += len(self._decoder.decode(logprob.piece))
        return offset


async def collect(chunks: AsyncIterator[JsonObject | None]) -> JsonObject:
    """The chunks must end with the one for usage."""
    received = [chunk async for chunk in chunks if chunk]
    choices: dict[int, JsonObject] = {}
    for chunk in received:
        for piece in chunk["choices"]:
            index = piece["index"]
            if index in choices:
                _extend(choices[index], piece)
            else:
                choices[index] = piece
    return received[-1] | {"choices": [choices[index] for index in sorted(choices)]}


def _extend(choice: JsonObject, piece: JsonObject) -> None:
    """Text, token ids and log probabilities add up. For any other field, the latest value counts."""
    for name, value in piece.items():
        if name in ("text", "token_ids"):
            choice[name] += value
        elif name == "logprobs":
            for column, entries in (value or {}).items():
                choice["logprobs"][column] += entries
        else:
            choice[name] = value
