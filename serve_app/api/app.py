"""The ASGI application. It needs no Ray, so tests run the same one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from serve_app.api.auth.key_digests import KeyMemory
from serve_app.api.auth.keys import Keys
from serve_app.api.chat import routes as chat
from serve_app.api.completions import routes as completions
from serve_app.api.decisions import routes as decisions
from serve_app.api.http.middleware import Observer, RequestMiddleware
from serve_app.api.infill import routes as infill
from serve_app.api.info import markdown, playground, server_info
from serve_app.api.info import routes as info
from serve_app.api.messages import routes as messages
from serve_app.api.responses import routes as responses
from serve_app.api.service import Service
from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest, NotFound, WrongMethod

_PROTOCOLS = (chat, completions, decisions, infill, messages, responses)


class _App(FastAPI):
    def openapi(self) -> JsonObject:
        """The routes read their own bodies, so FastAPI knows neither their schemas nor their errors."""
        if self.openapi_schema is None:
            document = get_openapi(title="Easel", version="1", routes=self.routes)
            for path in document["paths"].values():
                for operation in path.values():
                    operation["responses"].pop("422", None)
                    operation["responses"]["default"] = {"description": "An error, in the protocol's envelope"}
            document["components"] = {"schemas": _request_schemas()}
            self.openapi_schema = document
        return self.openapi_schema


def _request_schemas() -> JsonObject:
    schemas = [(schema, "validation") for protocol in _PROTOCOLS for schema in protocol.SCHEMAS]
    _, found = models_json_schema(schemas, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    return found["$defs"]


def create_app(
    service: Service,
    observe: Observer = lambda context: None,
    current: Callable[[], Service] | None = None,
    key_memory: KeyMemory | None = None,
) -> FastAPI:
    """`current` gives the service for a new request. During a roll-out that may be one for another checkpoint."""
    keys = Keys(service.settings, key_memory)

    @asynccontextmanager
    async def following_keys(app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(keys.follow_file(service.store))
        yield
        task.cancel()

    lifespan = following_keys if service.settings.api_keys_file else None
    # No /docs: that page loads its scripts from the internet.
    app = _App(docs_url=None, redoc_url=None, redirect_slashes=False, lifespan=lifespan)
    app.state.service = service
    for module in (*_PROTOCOLS, info, server_info, playground, markdown):
        app.include_router(module.router)
    app.add_exception_handler(HTTPException, _as_our_error)
    app.add_exception_handler(RequestValidationError, _as_our_error)
    app.add_middleware(RequestMiddleware, current=current or (lambda: service), keys=keys, observe=observe)
    origins = [origin.rstrip("/") for origin in service.settings.cors_allow_origins]
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return app


async def _as_our_error(request: Request, error: Exception) -> Response:
    """Raises FastAPI's error again as one of ours, which the middleware puts in the protocol's envelope."""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        param = str(problem["loc"][-1])
        raise InvalidRequest(f"{param}: {problem['msg']}", param)
    if isinstance(error, HTTPException) and error.status_code == WrongMethod.status:
        request.scope["context"].headers["allow"] = (error.headers or {}).get("Allow", "")
        raise WrongMethod(f"This route does not take {request.method}.")
    raise NotFound("There is no such route. GET / lists them.")
