"""The server's own ASGI application over an engine in this process, called without a socket."""

import asyncio
import gc
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import torch

from serve_app.api.app import create_app
from serve_app.api.auth.keys import Identity
from serve_app.api.in_process import CHAT, RESPONSES, Answer, InProcessClient
from serve_app.api.service import Engines, Health, Service
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import JsonObject
from serve_app.engine.engine import Engine
from serve_app.engine.options import EngineOptions
from serve_app.errors import GenerationFailed, ReplicaLost, RequestError
from serve_app.gemma.prompt.template import template_warning
from serve_app.generation.generator import Generator
from serve_app.jobs import Job, Update
from serve_app.offline.live_adapters import LiveAdapters
from serve_app.offline.replies import Chunk, RequestFailed
from serve_app.settings.schema import Settings
from serve_app.store.entries import NoStore

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Enough to keep the batch full while prompts are prepared. The rest wait as they are, untokenised.
_BATCHES_IN_FLIGHT = 2
_WATCH_S = 0.5


class LocalApp:
    """Its event loop has a thread of its own, so it can be called from any thread, and from within another loop."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, device: str, batches_in_flight: int = _BATCHES_IN_FLIGHT
    ) -> None:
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
        service = Service(settings, checkpoint, generator, NoStore(), _healthy, _no_replicas, _no_metrics)
        self._client = InProcessClient(create_app(service))
        names = generator.planner.model_names
        self.adapters = LiveAdapters(checkpoint, settings.max_adapters, names, self._engine.load_adapter)
        self._places = asyncio.Semaphore(batches_in_flight * settings.max_batch_size)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="easel", daemon=True)
        self._thread.start()
        self.start(self._watch_engine())

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped, if it has."""
        return self._engine.stopped

    async def answers(
        self, requests: Sequence[tuple[str, JsonObject]], on_answer: Callable[[], object] = lambda: None
    ) -> list[Answer]:
        """Each request is a path and a body. One starts whenever another ends, and the answers keep their order."""

        def finished(task: object) -> None:
            self._places.release()
            on_answer()

        tasks = []
        async with asyncio.TaskGroup() as group:
            for path, body in requests:
                await self._places.acquire()
                if path == RESPONSES:
                    body = body | {"store": False}
                tasks.append(group.create_task(self._client.ask(path, body)))
                tasks[-1].add_done_callback(finished)
        return [task.result() for task in tasks]

    async def stream(self, body: JsonObject, take: Callable[[Chunk], None]) -> None:
        try:
            async with aclosing(self._client.stream(CHAT, body)) as events:
                async for event in events:
                    take(Chunk.of_event(event))
        except RequestError as error:
            raise RequestFailed(error.message, error.code) from None

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        self.start(_cancel_the_rest()).result()
        self._engine.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        del self._engine, self._client, self.adapters
        gc.collect()
        torch.cuda.empty_cache()

    async def _watch_engine(self) -> None:
        """A step that outlasts `stall_timeout_s` fails its requests."""
        with suppress(ReplicaLost):
            while True:
                self._engine.check_health()
                await asyncio.sleep(_WATCH_S)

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


async def _no_metrics(caller: Identity) -> bytes:
    return b""
