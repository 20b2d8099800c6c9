"""The server's own ASGI application over an engine in this process, called without a socket."""

import asyncio
import gc
import json
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from starlette.types import Message

from serve_app.api.app import create_app
from serve_app.api.service import Engines, Health, Service
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import JsonObject
from serve_app.engine.engine import Engine
from serve_app.engine.options import EngineOptions
from serve_app.errors import GenerationFailed, ReplicaLost
from serve_app.gemma.prompt.template import template_warning
from serve_app.generation.generator import Generator
from serve_app.jobs import Job, Update
from serve_app.settings.schema import Settings
from serve_app.store.entries import NoStore

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Enough to keep the batch full while prompts are prepared. The rest wait as they are, untokenised.
_BATCHES_IN_FLIGHT = 2
_WATCH_S = 0.5


@dataclass(frozen=True)
class Answer:
    status: int
    request_id: str
    body: JsonObject


class LocalApp:
    """Its event loop has a thread of its own, so it can be called from any thread, and from within another loop."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, device: str) -> None:
        settings = settings.model_copy(update={"api_keys": [], "api_keys_file": None})
        generator = Generator(checkpoint, settings, self._generate)
        if warning := template_warning(checkpoint, generator.planner.vocabulary):
            logger.warning("%s", warning)
        self._engine = Engine.of(
            checkpoint, EngineOptions.of(settings, device), settings.stall_timeout_s, lambda _: None
        )
        try:
            self._engine.prepare_grammars_and_images()
        except BaseException:
            self._engine.close()
            raise
        store = NoStore()
        self._app = create_app(Service(settings, checkpoint, generator, store, _healthy, _no_replicas, _no_metrics))
        self._places = asyncio.Semaphore(_BATCHES_IN_FLIGHT * settings.max_batch_size)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="easel", daemon=True)
        self._thread.start()
        self.start(self._watch_engine())

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped, if it has."""
        return self._engine.stopped

    def ask_all(
        self, requests: Sequence[tuple[str, JsonObject]], on_answer: Callable[[], object] = lambda: None
    ) -> list[Answer]:
        """Each request is a path and a body. One starts whenever another ends, and the answers keep their order."""

        def finished(task: object) -> None:
            self._places.release()
            on_answer()

        async def ask_all() -> list[Answer]:
            tasks = []
            async with asyncio.TaskGroup() as group:
                for request in requests:
                    await self._places.acquire()
                    tasks.append(group.create_task(self._ask(*request)))
                    tasks[-1].add_done_callback(finished)
            return [task.result() for task in tasks]

        future = self.start(ask_all())
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C the work must not go on.

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def post(self, path: str, body: JsonObject, take: Callable[[Message], None]) -> None:
        """`take` gets the response's ASGI messages as they come. Cancelling stops the work."""
        unread = [{"type": "http.request", "body": json.dumps(body).encode()}]

        async def receive() -> Message:
            if unread:
                return unread.pop()
            return await asyncio.Future()  # This client never disconnects.

        async def send(message: Message) -> None:
            take(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        await self._app(scope, receive, send)

    def close(self) -> None:
        self.start(_cancel_the_rest()).result()
        self._engine.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        del self._engine, self._app
        gc.collect()
        torch.cuda.empty_cache()

    async def _watch_engine(self) -> None:
        """A step that outlasts `stall_timeout_s` fails its requests."""
        with suppress(ReplicaLost):
            while True:
                self._engine.check_health()
                await asyncio.sleep(_WATCH_S)

    async def _ask(self, path: str, body: JsonObject) -> Answer:
        body = body | {"stream": False}
        if path == "/v1/responses":
            body["store"] = False
        messages: list[Message] = []
        await self.post(path, body, messages.append)
        start, *parts = messages
        request_id = dict(start["headers"])[b"request-id"].decode()
        content = b"".join(part["body"] for part in parts)
        return Answer(start["status"], request_id, json.loads(content))

    async def _generate(self, job: Job, session: str) -> AsyncGenerator[Update, None]:
        try:
            async with aclosing(self._engine.generate(job)) as updates:
                async for update in updates:
                    yield update
        except ReplicaLost as error:  # There is no other replica to wait for.
            raise GenerationFailed(error.message) from None


async def _cancel_the_rest() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def _healthy() -> Health:
    return "ok"


async def _no_replicas() -> Engines:
    return Engines()


async def _no_metrics() -> bytes:
    return b""
