"""Settings in, a bound graph out."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from deployments.choice import choose, gpus_for_replica
from deployments.ingress import MODEL, Ingress, retention_of
from deployments.logs import FAILURE_MARK, RAY_LOGGING, use_serve_log
from deployments.model import Model
from deployments.router import MOST_BATCHES
from deployments.store import Store
from serve_app.checkpoint import Checkpoint
from serve_app.configuration import Configuration, configure
from serve_app.errors import StartupError
from serve_app.gemma.template import stop_token_warning, template_warning
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_INGRESS_TARGET = 64
# So many that refusals come from the ingress, in the protocol's envelope, and not from Ray's proxy.
_INGRESS_ONGOING = 10_000


def build(args: Mapping[str, Any]) -> Any:
    """The `import_path` of serve_config.yaml."""
    use_serve_log()
    try:
        configuration = configure(args, os.environ)
        return graph(*announce(configuration))
    except StartupError as error:
        raise RayServeException(f"{FAILURE_MARK}{error}") from None  # Serve shows this kind without a traceback.


def announce(configuration: Configuration) -> tuple[Settings, Checkpoint]:
    """Log what is about to be served. Values are left out, since they may be keys or paths."""
    settings = configuration.settings
    for name, source in configuration.sources.items():
        logger.info("Setting %s comes from %s.", name, source)
    logger.info("API keys are %s.", f"on: {len(settings.api_keys)}" if settings.api_keys else "off")
    checkpoint, settings = choose(settings)
    vocabulary = Vocabulary.of(checkpoint)
    doubts = template_warning(checkpoint, vocabulary), stop_token_warning(checkpoint, vocabulary)
    for warning in filter(None, [*configuration.warnings, *doubts]):
        logger.warning("%s", warning)
    return settings, checkpoint


def graph(settings: Settings, checkpoint: Checkpoint) -> Any:
    cluster_gpus = ray.cluster_resources().get("GPU", 0)
    gpus = gpus_for_replica(settings, checkpoint, cluster_gpus)
    if settings.max_replicas is None:
        most = max(int(cluster_gpus // gpus) if gpus else 1, settings.min_replicas, 1)
        settings = settings.model_copy(update={"max_replicas": most})
    without_keys = settings.model_copy(update={"api_keys": []})
    model = _deployment(Model, settings, **_model_options(settings, gpus)).bind(checkpoint, without_keys, gpus > 0)
    most = max(settings.min_ingress_replicas, settings.max_ingress_replicas)
    ingress = _deployment(
        serve.ingress()(Ingress),
        settings,
        name="Ingress",
        max_ongoing_requests=_INGRESS_ONGOING,
        autoscaling_config=_scaling(settings, settings.min_ingress_replicas, most, _INGRESS_TARGET),
    )
    return ingress.bind(checkpoint, settings, model, None if settings.stores_in_redis else _store(settings))


def _model_options(settings: Settings, gpus: int) -> dict[str, Any]:
    batch = settings.max_batch_size
    return {
        "name": MODEL,
        "ray_actor_options": {"num_cpus": 0, "num_gpus": gpus},
        "max_ongoing_requests": MOST_BATCHES * batch,
        "autoscaling_config": _scaling(settings, settings.min_replicas, settings.max_replicas or 1, 0.75 * batch),
        "request_router_config": RequestRouterConfig(
            request_router_class="deployments.router:AffinityRouter",
            request_router_kwargs={"batch_size": batch, "max_waiting": settings.max_queued_requests},
        ),
        "health_check_period_s": 2,
        "max_constructor_retry_count": 2,
    }


def _store(settings: Settings) -> Any:
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}  # so that it finds its file again
    path = settings.store and str(Path(settings.store).expanduser().absolute())
    store = _deployment(
        Store,
        settings,
        ray_actor_options=on_head,
        max_ongoing_requests=_INGRESS_ONGOING,
        autoscaling_config={"min_replicas": 1, "max_replicas": 1},
    )
    return store.bind(path, retention_of(settings))


def _deployment(cls: type, settings: Settings, **options: Any) -> Any:
    shared = {
        "ray_actor_options": {"num_cpus": 0},
        "graceful_shutdown_timeout_s": settings.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": RAY_LOGGING,
    }
    return serve.deployment(cls, **shared | options)


def _scaling(settings: Settings, least: int, most: int, target: float) -> dict[str, Any]:
    # Load is averaged over no longer than the delay, or a short delay would mean nothing.
    window = min(max(min(settings.upscale_delay_s, settings.downscale_delay_s), 1), 30)
    return {
        "min_replicas": least,
        "max_replicas": most,
        "target_ongoing_requests": target,
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
        "look_back_period_s": window,
        "metrics_interval_s": window / 4,
    }
