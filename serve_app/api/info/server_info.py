"""GET /server_info: what is running, on what, and how."""

import platform
from pathlib import PurePath

from fastapi import APIRouter

from serve_app.api.http.context import CurrentContext
from serve_app.api.service import Service
from serve_app.conversation import JsonObject
from serve_app.settings.schema import Settings
from serve_app.utils.versions import versions_of

router = APIRouter()
_PACKAGES = ("easel-serve", "ray", "torch", "triton", "transformers")
_FROM_A_REPLICA = ("device", "gpus", "ranks", "weights", "activations", "cache", "backends", "tuning")


@router.get("/server_info")
async def server_info(context: CurrentContext) -> JsonObject:
    service = context.service
    engines = await service.engines()
    versions = {"python": platform.python_version(), **versions_of(_PACKAGES), **engines.latest.get("versions", {})}
    return {
        "model": service.model_name,
        "commit": service.checkpoint.revision,
        "versions": versions,
        **{name: engines.latest.get(name) for name in _FROM_A_REPLICA},
        "settings": _public_settings(service),
        "replicas": [{"id": name, **report} for name, report in engines.running.items()],
    }


def _public_settings(service: Service) -> JsonObject:
    """Keys, and URLs that may hold a password, show only that they are set. Folders show only their last name."""
    settings = service.settings.model_dump(mode="json")
    for name, field in Settings.model_fields.items():
        if not field.repr:
            settings[name] = "(hidden)" if settings[name] else None
    if settings["model"]:
        settings["model"] = service.checkpoint.name
    if settings["config_dir"]:
        settings["config_dir"] = PurePath(settings["config_dir"]).name
    settings["adapters"] = {each.name: each.repository.name for each in service.checkpoint.adapters}
    return settings
