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

from deployments import ray_internals
from deployments.adapter_board import AdapterBoard
from deployments.addresses import addresses, reachable
from deployments.deployed_files import keep_adapters
from deployments.ingress import INGRESS, Api, Ingress, retention_of
from deployments.key_memory import note_deployed_keys
from deployments.logs import FAILURE_MARK, RAY_LOGGING, use_serve_log
from deployments.model import Model, check_replicas_can_start
from deployments.model_selection import ModelSelection, choose, gpus_for_replica
from deployments.model_version import ModelVersion
from deployments.nodes import folder_on_this_node, gpus_of_the_cluster
from deployments.request_counts import RequestCounts
from deployments.rollout import MODEL, Predecessor, scaling_options, user_config
from deployments.router import MOST_BATCHES
from deployments.scaling import ReplicaLimits
from deployments.store import Store
from serve_app.api.auth.keys_file import read_keys_file
from serve_app.errors import StartupError
from serve_app.gemma.prompt.template import template_warning
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.settings.configuration import Configuration, configure
from serve_app.settings.schema import Settings

logger = logging.getLogger(__name__)

_INGRESS_TARGET = 64  # open requests for each replica, beyond which another one starts
_MODEL_TARGET = 0.75  # the same for the model, as a part of max_batch_size
_SHORTEST_WINDOW_S = 1
_LONGEST_WINDOW_S = 30
_REPORTS_PER_WINDOW = 4
# So many that refusals come from the ingress, in the protocol's envelope, and not from Ray's proxy.
_INGRESS_ONGOING = 10_000
_HTTP_SETTINGS = {"api_keys", "api_keys_file", "cors_allow_origins"}
_BOUND_PREFIX = "Easel"  # Of two deployments with one name Ray renames the later, which would be the user's own.


def build(args: Mapping[str, Any]) -> Any:
    """The `import_path` of serve_config.yaml. If it raises, what is running stays as it is."""
    use_serve_log()
    application, code_version = ray_internals.application_being_built()
    try:
        predecessor = Predecessor.of(application, code_version)
        choice = announce(configure(args, os.environ), predecessor)
        bound = graph(application, choice, predecessor)
    except StartupError as error:
        raise RayServeException(f"{FAILURE_MARK}{error}") from None  # Serve shows this kind without a traceback.
    if controller := ray_internals.Controller.of(application, MODEL):
        for name, address in addresses(reachable(controller.url())).items():
            logger.info("%s: %s", name, address)
    return bound


def build_graph(**settings: Any) -> Any:
    """Easel with no HTTP ingress, to bind into another deployment. It needs no running Ray, and reads no variables."""
    if misplaced := _HTTP_SETTINGS & settings.keys():
        raise StartupError(f"{min(misplaced)} is for Easel's own port, and a bound graph has none")
    predecessor = Predecessor(is_known=False)
    return graph(None, announce(configure(settings, {}), predecessor), predecessor)


def announce(configuration: Configuration, predecessor: Predecessor, may_grow: bool = True) -> ModelSelection:
    """Log what is about to be served. Values are left out, since they may be keys or paths."""
    settings = configuration.settings
    for name, source in configuration.sources.items():
        logger.info("Setting %s comes from %s.", name, source)
    if settings.has_keys:
        logger.info("API keys are on: %d.", _count_keys(settings))
    else:
        logger.info("API keys are off.")
    choice = choose(settings, predecessor.holdings, may_grow)
    doubt = template_warning(choice.checkpoint, Vocabulary.of(choice.checkpoint))
    for warning in filter(None, [*configuration.warnings, doubt]):
        logger.warning("%s", warning)
    return choice


def _count_keys(settings: Settings) -> int:
    count = len(settings.api_keys)
    if settings.api_keys_file:
        count += sum(len(entry.keys) for entry in read_keys_file(settings.api_keys_file).entries.values())
    return count


def graph(application: str | None, choice: ModelSelection, predecessor: Predecessor) -> Any:
    """`application` is None for a graph inside someone else's."""
    prefix = "" if application else _BOUND_PREFIX
    settings = choice.settings
    checkpoint = choice.checkpoint
    cluster_gpus = gpus_of_the_cluster()
    gpus = gpus_for_replica(settings, checkpoint, cluster_gpus)
    if predecessor.config and predecessor.is_replaced:  # On a first deploy a replica finds the same faults as soon.
        check_replicas_can_start(checkpoint, settings, gpus)
    most = settings.max_replicas or _default_max_replicas(settings, gpus, cluster_gpus)
    scaling, surge = scaling_options(choice, ReplicaLimits(settings.min_replicas, most), gpus, predecessor)
    keys_file = settings.api_keys_file and str(Path(settings.api_keys_file).expanduser().absolute())
    settings = settings.model_copy(update={"max_replicas": most, "api_keys_file": keys_file})
    if application and keys_file:
        note_deployed_keys(application, keys_file, is_running=bool(predecessor.config))
    version = predecessor.next_version(checkpoint, settings)
    if ray.is_initialized():
        keep_adapters(version, folder_on_this_node())
    if application and predecessor.config:
        _warn_of_lost_adapters(application, predecessor.config, version)
    model = _deployment(
        Model,
        settings,
        name=prefix + MODEL,
        autoscaling_config=_load_tracking(settings, _MODEL_TARGET * settings.max_batch_size) | scaling,
        max_surge_percent=surge,
        user_config=user_config(version),
        **_model_options(settings, gpus),
    ).bind(version, settings.model_copy(update={"api_keys": []}), gpus)
    store = None if settings.stores_in_redis else _store(prefix, settings)
    counts = _single(RequestCounts, settings).bind() if keys_file else None
    ingress = _ingress(serve.ingress()(Ingress) if application else Api, prefix, settings)
    return ingress.bind(version, settings, model, store, counts)


def _warn_of_lost_adapters(application: str, running: ray_internals.DeploymentConfig, version: ModelVersion) -> None:
    outgoing = ModelVersion.from_json((running.user_config or {})["version"])
    controller = ray_internals.Controller.of(application, MODEL)
    if not controller or not outgoing.settings["max_adapters"] or outgoing.fingerprint == version.fingerprint:
        return
    adapters = AdapterBoard(controller.lifetime(), outgoing).read().adapters
    if loaded := [each.name for each in adapters.serving if each.digest]:
        logger.warning("The model or its adapters' settings have changed, so load these again: %s.", ", ".join(loaded))


def _default_max_replicas(settings: Settings, gpus: int, cluster_gpus: float) -> int:
    least = max(settings.min_replicas, 1)
    if not gpus:
        return least
    return max(int(cluster_gpus // gpus), least)


def _ingress(cls: type, prefix: str, settings: Settings) -> Any:
    scaling = {
        "min_replicas": settings.min_ingress_replicas,
        "max_replicas": max(settings.min_ingress_replicas, settings.max_ingress_replicas),
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
    }
    return _deployment(
        cls,
        settings,
        name=prefix + INGRESS,
        max_ongoing_requests=_INGRESS_ONGOING,
        autoscaling_config=_load_tracking(settings, _INGRESS_TARGET) | scaling,
    )


def _model_options(settings: Settings, gpus: int) -> dict[str, Any]:
    batch = settings.max_batch_size
    return {
        "ray_actor_options": {"num_cpus": 0, "num_gpus": gpus},
        "max_ongoing_requests": MOST_BATCHES * batch,
        "request_router_config": RequestRouterConfig(
            request_router_class="deployments.router:AffinityRouter",
            request_router_kwargs={"batch_size": batch, "max_waiting": settings.max_queued_requests},
        ),
        "health_check_period_s": 2,
        "max_constructor_retry_count": 2,
    }


def _store(prefix: str, settings: Settings) -> Any:
    on_head = {"num_cpus": 0, "resources": ray_internals.ON_THE_HEAD}  # where its file is
    path = settings.store and str(Path(settings.store).expanduser().absolute())
    return _single(Store, settings, name=f"{prefix}Store", ray_actor_options=on_head).bind(path, retention_of(settings))


def _single(cls: type, settings: Settings, **options: Any) -> Any:
    one = {"min_replicas": 1, "max_replicas": 1}
    return _deployment(cls, settings, max_ongoing_requests=_INGRESS_ONGOING, autoscaling_config=one, **options)


def _deployment(cls: type, settings: Settings, **options: Any) -> Any:
    shared = {
        "ray_actor_options": {"num_cpus": 0},
        "max_surge_percent": 100,  # A replica that reserves nothing always has room to start beside the old one.
        "graceful_shutdown_timeout_s": settings.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": RAY_LOGGING,
    }
    return serve.deployment(cls, **shared | options)


def _load_tracking(settings: Settings, target: float) -> dict[str, Any]:
    # Load is averaged over no longer than the delay, or a short delay would mean nothing.
    delay = min(settings.upscale_delay_s, settings.downscale_delay_s)
    window = min(max(delay, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
    return {
        "target_ongoing_requests": target,
        "look_back_period_s": window,
        "metrics_interval_s": window / _REPORTS_PER_WINDOW,
    }
