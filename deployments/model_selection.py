"""Decide which model to serve, in what form and on what, from what the cluster has. No weights are downloaded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deployments.nodes import Node, inspect_nodes
from serve_app.checkpoints.checkpoint import DEMO_MODEL, PUBLISHED_MODEL, Checkpoint
from serve_app.checkpoints.memory_budget import PROMISED_TOKENS, Holding
from serve_app.errors import StartupError
from serve_app.machine.checks import first_failure, usable_budgets
from serve_app.machine.requirements import Requirements
from serve_app.settings.configuration import SMALL_MODEL, may_use_cpu, named_checkpoint
from serve_app.settings.schema import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSelection:
    checkpoint: Checkpoint
    settings: Settings  # with what was chosen
    usable_replicas: int | None = None  # that the GPUs can hold, if some of Ray's cannot serve the model


def choose(settings: Settings, holdings: Mapping[str, Holding] | None = {}, may_grow: bool = True) -> ModelSelection:
    """`may_grow` says whether a GPU node could still join."""
    on_cpu = settings.device == "cpu"
    nodes: list[Node] = []
    if settings.model:  # A named model never falls back.
        checkpoint = named_checkpoint(settings, settings.model)
        reason = "it was named"
        is_small = checkpoint.model_info().parameters < SMALL_MODEL
        if settings.device == "cuda" or not is_small:  # Otherwise a CPU will do, and its replica decides.
            nodes = inspect_nodes(checkpoint.repository, not on_cpu, holdings)
            settings = require_a_node(Requirements.of(checkpoint, settings), nodes, may_grow)
    else:
        published = Checkpoint(PUBLISHED_MODEL, None, settings.revision).repository
        if not on_cpu:
            nodes = inspect_nodes(published, True, holdings)
        settings, model, reason = default_model(settings, nodes)
        checkpoint = named_checkpoint(settings, model)
    logger.info("Serving %s, because %s.", _described(checkpoint, settings), reason)
    if not nodes:
        return ModelSelection(checkpoint, settings)
    usable = _usable_replicas(Requirements.of(checkpoint, settings), nodes)
    return ModelSelection(checkpoint, settings, usable)


def _described(checkpoint: Checkpoint, settings: Settings) -> str:
    description = checkpoint.name
    if checkpoint.revision:
        description += f" at commit {checkpoint.revision}"
    if settings.quantization:
        description += f" with quantization: {settings.quantization}"
    return description


def default_model(settings: Settings, nodes: Sequence[Node]) -> tuple[Settings, str, str]:
    """Google's checkpoint, or with no GPU the demo, and the reason. Another publisher's is never chosen unasked."""
    needs = Requirements.of_the_default(settings)
    with_gpus = [node for node in nodes if node.gpus or _has_a_broken_gpu(node)]
    if not with_gpus:
        obstacle = f"there is no GPU for {PUBLISHED_MODEL}"
        if settings.adapters:
            raise StartupError(f"adapters need a model, but none was named and {obstacle}")
        reason = f"no model was named and {obstacle}. The demo is only a toy"
        return settings.model_copy(update={"revision": None}), DEMO_MODEL, reason
    try:
        usable = _usable(needs, with_gpus)
        if not any(node.can_get_weights for node in usable):
            raise StartupError(
                f"the weights of {PUBLISHED_MODEL} are neither cached nor reachable. Name a folder that holds them"
            )
    except StartupError as error:
        raise StartupError(f"{error}. To try the server with a toy, run `easel serve {DEMO_MODEL}`") from None
    budgets = (budget for node in usable for budget in usable_budgets(node.machine, needs))
    # Ray may place a replica on any of them, so the smallest decides: the one that fewest formats fit.
    fitting = min(map(needs.fitting, budgets), key=len)
    quantization = fitting[0]
    if quantization is None:
        how = "as it is"
    elif settings.quantization:
        how = "so"
    else:
        how = "with no lighter quantization"
    chosen = _within_the_usable(needs, with_gpus).model_copy(update={"quantization": quantization})
    return chosen, PUBLISHED_MODEL, f"no model was named, and a GPU can hold this one {how}"


def require_a_node(needs: Requirements, nodes: Sequence[Node], may_grow: bool) -> Settings:
    """Where a GPU node is still to come, its replica will check for itself."""
    if not needs.cards:
        _usable(needs, nodes)
        return needs.settings
    if may_grow and not any(node.gpus >= needs.cards for node in nodes):
        for node in filter(_has_a_broken_gpu, nodes):
            logger.warning("Ray has no GPU on %s, since %s.", node.address, first_failure(node.machine, needs))
        return needs.settings
    usable = _usable(needs, nodes)
    budgets = (budget for node in usable for budget in usable_budgets(node.machine, needs))
    tokens = min(
        budget.context(needs.footprint, needs.settings.quantization, needs.settings.dtype) for budget in budgets
    )
    if tokens < min(PROMISED_TOKENS, needs.footprint.cache.context_length):
        logger.warning("A card has room for only about %s tokens. `easel doctor` shows what would leave more.", tokens)
    return _within_the_usable(needs, nodes)


def gpus_for_replica(settings: Settings, checkpoint: Checkpoint, cluster_gpus: float) -> int:
    if settings.device == "cpu" or (not cluster_gpus and may_use_cpu(settings, checkpoint)):
        logger.info("The model runs on the CPU.")
        return 0
    if cluster_gpus < settings.cards_per_replica:  # An autoscaling cluster may be about to add one.
        logger.warning(
            "Waiting for a GPU: a replica needs %d and the cluster has %g. To do without, set device to cpu.",
            settings.cards_per_replica,
            cluster_gpus,
        )
    return settings.cards_per_replica


def _has_a_broken_gpu(node: Node) -> bool:
    """Ray counts no GPU whose driver does not work. One that works and is not counted was left out on purpose."""
    driver = node.machine.driver
    return node.machine.has_gpu_hardware and not (driver and driver.version and not driver.error)


def _usable(needs: Requirements, nodes: Sequence[Node]) -> list[Node]:
    """Raises, with the fault of the node that has the most memory, unless there is one."""
    failures = {node: first_failure(node.machine, needs) for node in nodes}
    usable = [node for node in nodes if not failures[node]]
    if not usable:
        best = max(nodes, key=_memory_of)
        if len(nodes) > 1:
            raise StartupError(f"on {best.address}, {failures[best]}")
        raise StartupError(failures[best])
    for node, failure in failures.items():
        if failure and node.gpus:
            logger.warning("A replica that Ray places on %s will fail: %s.", node.address, failure)
    return usable


def _memory_of(node: Node) -> tuple[int, int]:
    """Its cards' free memory, and then its own."""
    return sum(card.free_bytes for card in node.machine.cards), node.machine.host_bytes


def _usable_replicas(needs: Requirements, nodes: Sequence[Node]) -> int | None:
    """None if every GPU will do."""
    if not needs.cards:
        return None
    sound = [node for node in nodes if not first_failure(node.machine, needs)]
    replicas = sum(len(usable_budgets(node.machine, needs)) for node in sound)
    by_rays_count = sum(node.gpus // needs.cards for node in nodes)
    if replicas == by_rays_count:
        return None
    return replicas


def _within_the_usable(needs: Requirements, nodes: Sequence[Node]) -> Settings:
    """By default every GPU of Ray's would get a replica, a display card too."""
    settings = needs.settings
    replicas = _usable_replicas(needs, nodes)
    if settings.max_replicas or replicas is None:
        return settings
    message = "Not all of Ray's GPUs can serve %s, so it gets at most %d replicas. See CUDA_VISIBLE_DEVICES."
    logger.warning(message, needs.name, replicas)
    return settings.model_copy(update={"max_replicas": max(replicas, settings.min_replicas)})
