"""Decide which model to serve, in what form and on what, from what the cluster has."""

import logging
from collections.abc import Sequence

from deployments.nodes import Node, inspect_nodes
from serve_app.checkpoint import DEMO_MODEL, PUBLISHED_MODEL, Checkpoint
from serve_app.configuration import SMALL_MODEL, may_use_cpu, named_checkpoint
from serve_app.errors import StartupError
from serve_app.model_files import footprint
from serve_app.model_files.footprint import Room
from serve_app.settings import Settings

logger = logging.getLogger(__name__)


def choose(settings: Settings) -> tuple[Checkpoint, Settings]:
    """The settings come back with the quantization that was chosen, if no model was named."""
    on_cpu = settings.device == "cpu"
    if settings.model:  # A named model never falls back.
        checkpoint, reason = named_checkpoint(settings, settings.model), "it was named"
        if not on_cpu or checkpoint.facts().parameters >= SMALL_MODEL:
            require_room(settings, checkpoint, inspect_nodes(with_gpus=not on_cpu))
    else:
        nodes = (
            []
            if on_cpu
            else inspect_nodes(with_gpus=True, looking_for=Checkpoint(PUBLISHED_MODEL, None, settings.revision))
        )
        settings, model, reason = default_model(settings, nodes)
        checkpoint = named_checkpoint(settings, model)
    at = f" at commit {checkpoint.revision}" if checkpoint.revision else ""
    quantized = f" with quantization: {settings.quantization}" if settings.quantization else ""
    logger.info("Serving %s%s%s, because %s.", checkpoint.name, at, quantized, reason)
    return checkpoint, settings


def default_model(settings: Settings, nodes: Sequence[Node]) -> tuple[Settings, str, str]:
    """Google's checkpoint or the demo, and the reason. Another publisher's weights are never chosen unasked."""
    rooms = {node: room.with_a_cache for node in nodes if (room := _room_on(node, settings))}
    allowed = [settings.quantization] if settings.quantization else footprint.QUANTIZATIONS
    published = footprint.PUBLISHED.with_dense(settings.dense_quantization)
    fits = {
        node: fitting
        for node, room in rooms.items()
        if (fitting := [each for each in room.fitting(published, settings.dtype) if each in allowed])
    }
    if any(node.has_weights for node in fits):
        # Ray may place a replica on any of them, so the smallest decides.
        quantization = min(fits.values(), key=len)[0]
        how = "as it is" if quantization is None else "so" if settings.quantization else "with no lighter quantization"
        reason = f"no model was named, and a GPU can hold this one {how}"
        return settings.model_copy(update={"quantization": quantization}), PUBLISHED_MODEL, reason
    if fits:
        obstacle = f"the weights of {PUBLISHED_MODEL} are neither cached nor reachable"
    elif rooms:
        largest = max(rooms.values(), key=lambda room: room.total_bytes)
        obstacle = f"{PUBLISHED_MODEL} {largest.shortage(published, allowed[-1], settings.dtype)}"
    else:
        obstacle = f"there is no GPU for {PUBLISHED_MODEL}"
    if settings.adapters:
        raise StartupError(f"adapters need a model, but none was named and {obstacle}")
    return (
        settings.model_copy(update={"revision": None}),
        DEMO_MODEL,
        f"no model was named and {obstacle}. The demo is only a toy",
    )


def require_room(settings: Settings, checkpoint: Checkpoint, nodes: Sequence[Node]) -> None:
    """Before any weights are downloaded. With no node to judge by, the replica will check for itself."""
    rooms = [room for node in nodes if (room := _room_on(node, settings))]
    largest = max(rooms, key=lambda room: room.total_bytes, default=None)
    if largest is None:
        return
    needed = checkpoint.footprint().with_dense(settings.dense_quantization)
    if shortage := largest.shortage(needed, settings.quantization, settings.dtype):
        raise checkpoint.repository.error(shortage)


def gpus_for_replica(settings: Settings, checkpoint: Checkpoint, cluster_gpus: float) -> int:
    if settings.device == "cpu" or (not cluster_gpus and may_use_cpu(settings, checkpoint)):
        logger.info("The model runs on the CPU.")
        return 0
    if cluster_gpus < settings.gpus_per_replica:  # An autoscaling cluster may be about to add one.
        logger.warning(
            "Waiting for a GPU: a replica needs %d and the cluster has %g. To do without, set device to cpu.",
            settings.gpus_per_replica,
            cluster_gpus,
        )
    return settings.gpus_per_replica


def _room_on(node: Node, settings: Settings) -> Room | None:
    if settings.device == "cpu":
        return Room(node.host_bytes)
    cards = settings.gpus_per_replica
    return Room(cards * min(node.card_bytes), cards) if len(node.card_bytes) >= cards else None
