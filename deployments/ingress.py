"""The Ingress deployment: the ASGI application, over a handle to the model."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.context import _set_request_context
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException

from deployments.logs import use_serve_log
from deployments.metrics import RequestMetrics
from deployments.replica_reports import read_reports
from deployments.store import RemoteStore
from serve_app.api.app import create_app
from serve_app.api.service import Health, Service
from serve_app.blocks import Job, Update
from serve_app.checkpoint import Checkpoint
from serve_app.conversation import new_id
from serve_app.errors import Overloaded, ReplicaLost, RequestError, Unavailable
from serve_app.generation.generator import Generator
from serve_app.settings import Settings
from serve_app.store.entries import Retention
from serve_app.store.redis import RedisStore

MODEL = "Model"
_HEALTH_AGE_S = 0.5
_CONTROLLER_TIMEOUT_S = 3


def retention_of(settings: Settings) -> Retention:
    return Retention(settings.store_ttl_s, int(settings.store_max_mb * 2**20))


class Ingress:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, model: Any, store: Any) -> None:
        use_serve_log()
        self._model = model.options(stream=True)  # This also starts its router, which hears of each replica.
        health = ModelHealth(serve.get_replica_context().app_name, settings.min_replicas == 0)
        self._service = Service(
            settings,
            checkpoint,
            Generator(checkpoint, settings, self._generate),
            RemoteStore(store) if store else RedisStore(settings.store or "", retention_of(settings)),
            health,
            partial(read_reports, health),
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, RequestMetrics().observe)

    async def _generate(self, job: Job, session: str) -> AsyncGenerator[Update, None]:
        # Ray knows a call by its parent request's id, and so could not tell one choice's call from another's.
        _set_request_context(_internal_request_id=new_id(""))
        updates = self._model.options(session_id=session).generate.remote(job)
        try:
            async for update in updates:
                if isinstance(update, RequestError):
                    raise update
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


class ModelHealth:
    """Asks Serve's controller. A probe through the model's handle would count as load, and wake it."""

    def __init__(self, application: str, may_be_idle: bool) -> None:
        self._application, self._may_be_idle = application, may_be_idle
        self._asked_at = 0.0
        self._asking: asyncio.Future[Health] | None = None
        self._last: Health = "unavailable"

    async def __call__(self) -> Health:
        if self._asking is None or (self._asking.done() and time.monotonic() - self._asked_at > _HEALTH_AGE_S):
            self._asked_at, self._asking = time.monotonic(), asyncio.ensure_future(asyncio.to_thread(self._ask))
        # Replicas go on serving while the controller restarts, so its silence changes nothing.
        await asyncio.wait([self._asking], timeout=_CONTROLLER_TIMEOUT_S)
        if self._asking.done() and not self._asking.exception():
            self._last = self._asking.result()
        return self._last

    def _ask(self) -> Health:
        model = serve.status().applications[self._application].deployments[MODEL]
        if model.replica_states.get("RUNNING"):
            return "ok"
        asleep = not model.replica_states.get("STARTING") and model.status in ("HEALTHY", "DOWNSCALING")
        return "idle" if self._may_be_idle and asleep else "unavailable"
