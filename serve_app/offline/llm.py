"""The Python API."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar, overload

from serve_app.checkpoints.adapter_set import AdapterVersion
from serve_app.errors import StartupError
from serve_app.machine.device import choose_device
from serve_app.offline.calls import Call, chat_call, completion_call, streamed_body
from serve_app.offline.local_app import LocalApp
from serve_app.offline.replies import Chunk, Reply
from serve_app.settings.configuration import configure, named_checkpoint
from serve_app.settings.schema import SERVER, Settings

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
Prompt = str | list[int]
Body = Mapping[str, Any]  # one request of a list, with fields of its own
_CLOSED = "This LLM has been closed."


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
    def chat(self, messages: Iterable[str | Messages | Body], **fields: Any) -> list[Reply]: ...
    def chat(self, messages: Any, *, progress: bool = True, **fields: Any) -> Reply | list[Reply]:
        """One conversation gives one reply, and a list of them gives a list. A string is one message from the user."""
        return _result(self._start(chat_call(messages, fields), progress))

    @overload
    async def achat(self, messages: str | Messages, **fields: Any) -> Reply: ...
    @overload
    async def achat(self, messages: Iterable[str | Messages | Body], **fields: Any) -> list[Reply]: ...
    async def achat(self, messages: Any, *, progress: bool = False, **fields: Any) -> Reply | list[Reply]:
        """As `chat`. Cancelling it stops the work."""
        return await _awaited(self._start(chat_call(messages, fields), progress))

    @overload
    def generate(self, prompts: Prompt, **fields: Any) -> Reply: ...
    @overload
    def generate(self, prompts: Iterable[Prompt | Body], **fields: Any) -> list[Reply]: ...
    def generate(self, prompts: Any, *, progress: bool = True, **fields: Any) -> Reply | list[Reply]:
        """Continues a raw prompt, given as text or token ids, or a list of them."""
        return _result(self._start(completion_call(prompts, fields), progress))

    @overload
    async def agenerate(self, prompts: Prompt, **fields: Any) -> Reply: ...
    @overload
    async def agenerate(self, prompts: Iterable[Prompt | Body], **fields: Any) -> list[Reply]: ...
    async def agenerate(self, prompts: Any, *, progress: bool = False, **fields: Any) -> Reply | list[Reply]:
        """As `generate`. Cancelling it stops the work."""
        return await _awaited(self._start(completion_call(prompts, fields), progress))

    def stream(self, messages: str | Messages, *, drafts: bool = False, **fields: Any) -> Iterator[Chunk]:
        """One conversation's reply as it is written. Leaving the loop stops the work."""
        app = self._open_app()
        chunks = SimpleQueue[Chunk | None]()
        work = app.start(app.stream(streamed_body(messages, drafts, fields), chunks.put))
        work.add_done_callback(lambda _: chunks.put(None))
        try:
            yield from iter(chunks.get, None)
            work.result()
        finally:
            work.cancel()

    async def astream(
        self, messages: str | Messages, *, drafts: bool = False, **fields: Any
    ) -> AsyncGenerator[Chunk, None]:
        """As `stream`."""
        app = self._open_app()
        loop = asyncio.get_running_loop()
        chunks = asyncio.Queue[Chunk | None]()

        def put(chunk: Chunk | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        work = app.start(app.stream(streamed_body(messages, drafts, fields), put))
        work.add_done_callback(lambda _: put(None))
        try:
            while (chunk := await chunks.get()) is not None:
                yield chunk
            await _awaited(work)
        finally:
            work.cancel()

    def load_adapter(self, name: str, source: str | Path) -> None:
        """Or replaces the adapter of that name. Replies that have begun end on the version that they began with."""
        self._run(self._open_app().adapters.load(name, str(source)))

    def unload_adapter(self, name: str) -> None:
        self._run(self._open_app().adapters.unload(name))

    def list_adapters(self) -> list[AdapterVersion]:
        return self._open_app().adapters.serving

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

    def _start(self, call: Call, progress: bool) -> Future[Reply | list[Reply]]:
        app = self._open_app()
        return app.start(call.answered_by(app, progress))

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        _result(self._open_app().start(coroutine))

    def _open_app(self) -> LocalApp:
        if self._app is None:
            raise ValueError(_CLOSED)
        return self._app


def _result(work: Future[T]) -> T:
    try:
        return work.result()
    finally:
        work.cancel()  # After Ctrl-C the work must not go on.


async def _awaited(work: Future[T]) -> T:
    try:
        return await asyncio.wrap_future(work)
    except asyncio.CancelledError:
        caller = asyncio.current_task()
        if caller and not caller.cancelling():  # It was the work that was cancelled, and only closing does that.
            raise ValueError(_CLOSED) from None
        raise
