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

from deployments import ray_internals
from deployments.disconnects import DisconnectMiddleware, abandon
from deployments.fleet import POLL_S, Fleet
from deployments.key_memory import ClusterKeyMemory
from deployments.logs import use_serve_log
from deployments.metrics import RequestMetrics
from deployments.model_version import ModelVersion
from deployments.rollout import MODEL
from deployments.scraping import scrape
from deployments.store import RemoteStore
from serve_app.api.app import create_app
from serve_app.api.http.drain import Drain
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


class Ingress:
    async def __init__(self, version: ModelVersion, settings: Settings, model: Any, store: Any) -> None:  # type: ignore[misc]
        use_serve_log()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._settings = settings
        self._application = serve.get_replica_context().app_name
        self._model = model.options(stream=True)  # This also starts its router, which hears of each replica.
        self._store = RemoteStore(store) if store else RedisStore(settings.store or "", retention_of(settings))
        self._drain = Drain()
        self._started_at = int(time.time())
        controller = ray_internals.Controller.of(self._application, MODEL)
        self._fleet = Fleet(controller, version, self._new_service)
        await self._fleet.catch_up()
        self._following = asyncio.create_task(self._fleet.follow())

    def __serve_build_asgi_app__(self) -> FastAPI:
        key_memory = ClusterKeyMemory(self._application, self._settings.api_keys_file or "")
        app = create_app(self._fleet.own_service, RequestMetrics().observe, self._fleet.current_service, key_memory)
        app.add_middleware(DisconnectMiddleware)
        return app

    async def drain(self, ends_replies: bool) -> int:
        """`easel serve` calls this until it returns that no request is open."""
        self._drain.has_begun = True
        self._drain.is_over = ends_replies
        return self._drain.open_requests

    def _new_service(self, version: ModelVersion) -> Service:
        settings = self._settings.model_copy(update=version.settings)
        return Service(
            settings,
            version.checkpoint,
            Generator(version.checkpoint, settings, partial(self._generate, version.fingerprint)),
            self._store,
            lambda: self._fleet.health(),
            lambda: self._fleet.engines(),
            partial(scrape, self._application),
            self._drain,
            self._started_at,
        )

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
