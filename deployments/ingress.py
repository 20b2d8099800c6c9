"""The Ingress deployment: the ASGI application, over a handle to the model."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException

from deployments import adapter_board, ray_internals
from deployments.adapter_board import AdapterBoard
from deployments.adapter_followers import NamesFollower
from deployments.disconnects import DisconnectMiddleware, abandon
from deployments.fleet import POLL_S, Fleet
from deployments.handle_methods import HandleMethods
from deployments.key_memory import ClusterKeyMemory
from deployments.logs import use_serve_log
from deployments.metrics import RequestMetrics
from deployments.model_version import ModelVersion
from deployments.request_counts import RemoteCounts
from deployments.scraping import scrape
from deployments.store import RemoteStore
from deployments.tracing import record_span
from serve_app.api.app import create_app
from serve_app.api.auth.request_limits import RequestLimits
from serve_app.api.http.context import RequestContext
from serve_app.api.http.drain import Drain
from serve_app.api.in_process import InProcessClient
from serve_app.api.service import Service
from serve_app.conversation import new_id
from serve_app.errors import Overloaded, ReplicaLost, RequestError, Unavailable
from serve_app.generation.generator import Generator
from serve_app.jobs import Job, Update
from serve_app.settings.schema import Settings
from serve_app.store.entries import Retention
from serve_app.store.redis import RedisStore

INGRESS = "Ingress"
# A thread that is busy with a large request keeps the GIL this long each time that the event loop wants it.
_SWITCH_INTERVAL_S = 5e-4
_MIB = 2**20


def retention_of(settings: Settings) -> Retention:
    return Retention(settings.store_ttl_s, int(settings.store_max_mb * _MIB))


class Api(HandleMethods):
    """All of the ingress but its port."""

    async def __init__(  # type: ignore[misc]
        self, version: ModelVersion, settings: Settings, model: Any, store: Any, counts: Any
    ) -> None:
        use_serve_log()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        context = serve.get_replica_context()
        self._settings = settings
        self._application = context.app_name
        self._name = context.replica_tag
        self._model = model.options(stream=True)  # This also starts its router, which hears of each replica.
        self._store = RemoteStore(store) if store else RedisStore(settings.store or "", retention_of(settings))
        self._limits = RequestLimits(RemoteCounts(counts, self._name).exchange) if counts else RequestLimits()
        self._drain = Drain()
        self._started_at = int(time.time())
        self._metrics = RequestMetrics()
        controller = ray_internals.Controller.of(self._application, model.deployment_name)
        assert controller
        self._lifetime = await asyncio.to_thread(controller.lifetime)
        self._followers: dict[str, NamesFollower] = {}  # by fingerprint
        self._fleet = Fleet(controller, version, self._new_service)
        await self._fleet.catch_up()
        key_memory = ClusterKeyMemory(self._application, settings.api_keys_file or "")
        self._app = create_app(self._fleet.own_service, self._observe, self._fleet.current_service, key_memory)
        self._app.add_middleware(DisconnectMiddleware)
        self._client = InProcessClient(self._app)
        loops = self._fleet.follow(), self._follow_adapters(), self._limits.keep_reporting()
        self._background = list(map(asyncio.create_task, loops))

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"calls": self._model.deployment_name}

    def _new_service(self, version: ModelVersion) -> Service:
        settings = self._settings.model_copy(update=version.settings)
        generator = Generator(version.checkpoint, settings, partial(self._generate, version.fingerprint))
        if settings.max_adapters:
            board = AdapterBoard(self._lifetime, version)
            self._followers[version.fingerprint] = NamesFollower(board, self._name, generator.planner.model_names)
        return Service(
            settings,
            version.checkpoint,
            generator,
            self._store,
            health=lambda: self._fleet.health(),
            engines=lambda: self._fleet.engines(),
            metrics=partial(scrape, self._application),
            drain=self._drain,
            limits=self._limits,
            started_at=self._started_at,
        )

    def _observe(self, context: RequestContext) -> None:
        self._metrics.observe(context)
        record_span(context)

    async def _follow_adapters(self) -> None:
        while True:
            for fingerprint, follower in list(self._followers.items()):
                if self._fleet.has(fingerprint):
                    with suppress(RayError):  # The cluster's store is away for a moment.
                        await follower.catch_up()
            await asyncio.sleep(adapter_board.POLL_S)

    async def _generate(self, fingerprint: str, job: Job, session: str) -> AsyncGenerator[Update, None]:
        ray_internals.name_next_call(new_id(""))
        self._fleet.check_worth_waiting(fingerprint)
        job = replace(job, fingerprint=fingerprint)
        updates = self._model.options(session_id=session).generate.remote(job)
        try:
            awaited: str | None = fingerprint
            while (update := await self._next(updates, awaited)) is not None:
                if isinstance(update, RequestError):
                    raise update
                awaited = None
                yield update
        except BackPressureError:
            raise Overloaded("The server's queue is full. Try again shortly.") from None
        except DeploymentUnavailableError:
            raise Unavailable("The model could not be started. The server's log says why.") from None
        except RayTaskError:
            raise  # a fault in our own code, which another replica would only repeat
        except (RayError, RayServeException) as error:
            raise ReplicaLost(type(error).__name__) from None
        finally:
            with suppress(RayServeException, RayError):  # It raises again whatever kept the call from starting.
                updates.cancel()  # Leaving the loop does not.

    async def _next(self, updates: Any, awaited: str | None) -> Update | RequestError | None:
        """Ray would wait for ever, even for a replica of the `awaited` fingerprint that will never come."""
        reading = asyncio.ensure_future(anext(updates, None))
        try:
            while True:
                self._drain.check()
                done, _ = await asyncio.wait([reading], timeout=POLL_S)
                if done:
                    return reading.result()
                if awaited:
                    self._fleet.check_worth_waiting(awaited)
        finally:
            abandon(reading)


class Ingress(Api):
    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def drain(self, ends_replies: bool) -> int:
        """`easel serve` calls this until it returns that no request is open."""
        self._drain.has_begun = True
        self._drain.is_over = ends_replies
        return self._drain.open_requests
