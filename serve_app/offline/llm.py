"""The Python API."""

import json
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
        given = messages if isinstance(messages, str | Mapping) else list(messages)
        is_one = not isinstance(given, list) or (bool(given) and isinstance(given[0], Mapping))
        bodies = [{"messages": _conversation(each)} for each in ([given] if is_one else given)]
        return self._replies(_CHAT, bodies, fields, is_one, progress)

    @overload
    def generate(self, prompts: str | list[int], **fields: Any) -> Reply: ...
    @overload
    def generate(self, prompts: Iterable[str | list[int]], **fields: Any) -> list[Reply]: ...
    def generate(self, prompts: Any, *, progress: bool = True, **fields: Any) -> Reply | list[Reply]:
        """Continues a raw prompt, given as text or token ids, or a list of them."""
        given = prompts if isinstance(prompts, str) else _plain(list(prompts))
        is_one = isinstance(given, str) or (bool(given) and isinstance(given[0], int))
        bodies = [{"prompt": each} for each in ([given] if is_one else given)]
        return self._replies(_COMPLETIONS, bodies, fields, is_one, progress)

    def stream(self, messages: str | Messages, *, drafts: bool = False, **fields: Any) -> Iterator[Chunk]:
        """One conversation's reply as it is written. Leaving the loop stops the work."""
        app = self._open_app()
        received = SimpleQueue[Message | None]()
        options = {"stream": True, "stream_options": {"include_usage": True, "include_drafts": drafts}}
        work = app.start(app.post(_CHAT, fields | options | {"messages": _conversation(messages)}, received.put))
        work.add_done_callback(lambda _: received.put(None))
        try:
            for line in _lines_of(iter(received.get, None)):
                if (payload := line.removeprefix("data: ")).startswith("{"):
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

    def _replies(
        self, path: str, bodies: list[JsonObject], fields: JsonObject, is_one: bool, progress: bool
    ) -> Reply | list[Reply]:
        if fields.get("stream"):
            raise ValueError("To stream, call LLM.stream.")
        requests = [(path, fields | body) for body in bodies]
        for _, body in requests:  # now, so that no finished work is lost to a value that JSON cannot hold
            json.dumps(body)
        with tqdm(total=len(bodies), unit="reply", disable=is_one or not progress) as bar:
            answers = self._open_app().ask_all(requests, bar.update)
        return Reply.of_response(_unless_error(answers[0].body)) if is_one else _all_replies(answers)

    def _open_app(self) -> LocalApp:
        if self._app is None:
            raise ValueError("This LLM has been closed.")
        return self._app


def _plain(prompts: list[Any]) -> list[Any]:
    """Token ids often come as NumPy's or torch's arrays."""
    return [each.tolist() if hasattr(each, "tolist") else each for each in prompts]


def _conversation(given: Any) -> Any:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return [given] if isinstance(given, Mapping) else list(given) if isinstance(given, Iterable) else given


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
    replies = [Reply.of_response(answer.body) if answer.status == 200 else None for answer in answers]
    if failed := [index for index, reply in enumerate(replies) if reply is None]:
        error, others = answers[failed[0]].body["error"], "The other replies are in this error's `replies`."
        summary = f"{len(failed)} of {len(answers)} requests failed, first the one at index {failed[0]}"
        raise RequestFailed(f"{summary}: {error['message'].rstrip('.')}. {others}", error["code"], replies)
    return [reply for reply in replies if reply]
