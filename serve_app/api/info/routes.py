"""Routes that describe the server. None of them touches a model replica."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from serve_app.api.http.context import CurrentContext
from serve_app.api.service import Service
from serve_app.conversation import JsonObject
from serve_app.errors import Unavailable

router = APIRouter()
_DESCRIPTION = "DiffusionGemma, served by Easel"


@router.get("/")
@router.get("/v1")
async def describe(context: CurrentContext) -> JsonObject:
    service = context.service
    routes = sorted(context.request.app.openapi()["paths"])
    return {"name": "easel", "model": service.model_name, "demo": service.is_demo, "routes": ["/playground", *routes]}


@router.get("/health")
@router.get("/v1/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> JSONResponse:
    service: Service = request.app.state.service
    status = "draining" if service.drain.has_begun else await service.health()
    if status in ("ok", "idle"):
        return JSONResponse({"status": status})
    return JSONResponse({"status": status}, Unavailable.status)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(context: CurrentContext) -> Response:
    return Response(await context.service.metrics(context.identity), media_type="text/plain; version=0.0.4")


@router.get("/models")
@router.get("/v1/models")
async def list_models(context: CurrentContext) -> JsonObject:
    names = _names(context.service)
    cards = [_card(context.service, name) for name in names]
    return {
        "object": "list",
        "data": cards,
        "has_more": False,
        "first_id": names[0],
        "last_id": names[-1],
        "models": [_typesafe_card(card) for card in cards],
    }


@router.get("/models/{name:path}")
@router.get("/v1/models/{name:path}")
async def get_model(context: CurrentContext, name: str) -> JsonObject:
    names = context.service.generator.planner.model_names
    if not names.is_known(name):
        raise names.not_found(name)
    return _card(context.service, name)


def _names(service: Service) -> list[str]:
    names = service.generator.planner.model_names
    adapters = [version.name for version in names.adapters.serving]
    suffixes = ["causal"]
    if service.settings.decoding == "causal":
        suffixes.append("diffusion")
    suffixed = [f"{name}:{suffix}" for name in (service.model_name, *adapters) for suffix in suffixes]
    return list(dict.fromkeys(names.listed + suffixed))


def _card(service: Service, name: str) -> JsonObject:
    """One object that suits both OpenAI's and Anthropic's SDK."""
    settings = service.settings
    planner = service.generator.planner
    created = service.started_at if settings.model_created is None else settings.model_created
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "parent": service.model_name if planner.model_names.adapter_for(name) else None,
        "lifecycle": "active",
        "owned_by": settings.model_owner,
        "created": created,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "context_length": planner.context_length,
        "max_model_len": planner.context_length,
        "max_input_tokens": planner.context_length,
        "canvas_length": planner.model_info.canvas_length,
    }


def _typesafe_card(card: JsonObject) -> JsonObject:
    """TypeSafe's SDK reads a list of its own, with other names."""
    date = card["created_at"].partition("T")[0]
    return {"name": card["id"], "description": _DESCRIPTION, "release_date": date}
