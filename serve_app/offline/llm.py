"""The Python API."""

import json
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, overload

from starlette.types import Message
from tqdm.auto import tqdm

from serve_app.errors import StartupError
from serve_app.machine.device import choose_device
from serve_app.offline.local_app import Answer, LocalApp
from serve_app.offline.replies import Chunk, JsonObject, Reply, RequestFailed
from serve_app.settings.configuration import configure, named_checkpoint
from serve_app.settings.schema import SERVER, Settings

Messages = Sequence[Mapping[str, Any]]
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"


class LLM:
    """DiffusionGemma in this process. `settings` are the server's, and a call's `fields` are the HTTP request's."""

    def __init__(self, model: str | Path, **settings: Any) -> None:
        if misplaced := Settings.names_with(SERVER) & settings.keys():
            raise StartupError(f"{min(misplaced)} is a setting of the server, and means nothing to LLM")
        chosen = configure(settings | {"model": str(model)}, {}).settings
        checkpoint = named_checkpoint(chosen, str(model))
        self._app: LocalApp | None = LocalApp(checkpoint, chosen, choose_device(checkpoint, chosen))
        # On a thread, since the collector may run on one of those that closing waits for.
        self._when_dropped = weakref.finalize(self, threading.Thread(target=self._app.close).start)
        self._when_dropped.atexit = False

    @overload
    def chat(self, messages: str | Messages, **fields: Any) -> Reply: ...
    @overload
    def chat(self, messages: Iterable[str | Messages], **fields: Any) -> list[Reply]: ...
    def chat(self, messages: Any, *, progress: bool = True, **fields: Any) -> Reply | list[Reply]:
        """One conversation gives one reply, and a list of them gives a list. A string is one message from the user."""
        if isinstance(messages, str | Mapping):
            return self._reply(_CHAT, _chat_body(messages), fields)
        given = list(messages)
        if given and isinstance(given[0], Mapping):
            return self._reply(_CHAT, _chat_body(given), fields)
        return self._replies(_CHAT, list(map(_chat_body, given)), fields, progress)

    @overload
    def generate(self, prompts: str | list[int], **fields: Any) -> Reply: ...
    @overload
    def generate(self, prompts: Iterable[str | list[int]], **fields: Any) -> list[Reply]: ...
    def generate(self, prompts: Any, *, progress: bool = True, **fields: Any) -> Reply | list[Reply]:
        """Continues a raw prompt, given as text or token ids, or a list of them."""
        if isinstance(prompts, str):
            return self._reply(_COMPLETIONS, {"prompt": prompts}, fields)
        given = _plain(list(prompts))
        if given and isinstance(given[0], int):
            return self._reply(_COMPLETIONS, {"prompt": given}, fields)
        return self._replies(_COMPLETIONS, [{"prompt": each} for each in given], fields, progress)

    def stream(self, messages: str | Messages, *, drafts: bool = False, **fields: Any) -> Iterator[Chunk]:
        """One conversation's reply as it is written. Leaving the loop stops the work."""
        app = self._open_app()
        received = SimpleQueue[Message | None]()
        options = {"stream": True, "stream_options": {"include_usage": True, "include_drafts": drafts}}
        body = fields | options | _chat_body(messages)
        work = app.start(app.post(_CHAT, body, received.put))
        work.add_done_callback(lambda _: received.put(None))
        try:
            for line in _lines_of(iter(received.get, None)):
                payload = line.removeprefix("data: ")
                if payload.startswith("{"):
                    yield Chunk.of_event(_unless_error(json.loads(payload)))
            work.result()
        finally:
            work.cancel()

    def close(self) -> None:
        """Frees the device."""
        app = self._app
        self._app = None
        if app:
            self._when_dropped.detach()
            app.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _reply(self, path: str, body: JsonObject, fields: JsonObject) -> Reply:
        (answer,) = self._answers(path, [body], fields, progress=False)
        return Reply.of_response(_unless_error(answer.body))

    def _replies(self, path: str, bodies: list[JsonObject], fields: JsonObject, progress: bool) -> list[Reply]:
        return _all_replies(self._answers(path, bodies, fields, progress))

    def _answers(self, path: str, bodies: list[JsonObject], fields: JsonObject, progress: bool) -> list[Answer]:
        if fields.get("stream"):
            raise ValueError("To stream, call LLM.stream.")
        requests = [(path, fields | body) for body in bodies]
        for _, body in requests:  # now, so that no finished work is lost to a value that JSON cannot hold
            json.dumps(body)
        with tqdm(total=len(bodies), unit="reply", disable=not progress) as bar:
            return self._open_app().ask_all(requests, bar.update)

    def _open_app(self) -> LocalApp:
        if self._app is None:
            raise ValueError("This LLM has been closed.")
        return self._app


def _plain(prompts: list[Any]) -> list[Any]:
    """Token ids often come as NumPy's or torch's arrays."""
    return [each.tolist() if hasattr(each, "tolist") else each for each in prompts]


def _chat_body(given: Any) -> JsonObject:
    if isinstance(given, str):
        return {"messages": [{"role": "user", "content": given}]}
    if isinstance(given, Mapping):
        return {"messages": [given]}
    if isinstance(given, Iterable):
        return {"messages": list(given)}
    return {"messages": given}  # The server refuses it, in its own words.


def _lines_of(messages: Iterable[Message]) -> Iterator[str]:
    """A long line comes in several messages."""
    pieces: list[str] = []
    for message in messages:
        pieces.append(message.get("body", b"").decode())
        if pieces[-1].endswith("\n") or not message.get("more_body"):
            yield from "".join(pieces).split("\n")
            pieces = []


def _unless_error(body: JsonObject) -> JsonObject:
    if error := body.get("error"):
        raise RequestFailed(error["message"], error["code"])
    return body


def _all_replies(answers: list[Answer]) -> list[Reply]:
    replies = [Reply.of_response(answer.body) if answer.status == HTTPStatus.OK else None for answer in answers]
    failed = [index for index, reply in enumerate(replies) if reply is None]
    if failed:
        error = answers[failed[0]].body["error"]
        summary = f"{len(failed)} of {len(answers)} requests failed, first the one at index {failed[0]}"
        others = "The other replies are in this error's `replies`."
        raise RequestFailed(f"{summary}: {error['message'].rstrip('.')}. {others}", error["code"], replies)
    return [reply for reply in replies if reply]
