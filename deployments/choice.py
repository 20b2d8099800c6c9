"""Decide which model to serve, and on what, from what the cluster has."""

import logging
import subprocess
from dataclasses import dataclass
from pathlib import Path

import ray
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from serve_app.checkpoint import DEMO_MODEL, PUBLISHED_MODEL, Checkpoint
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_SMALL_MODEL = 2_000_000_000  # parameters
_NEEDED_GIB = {None: 56, "fp8": 34}  # the published weights, and room to work
_WEIGHTS_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class GpuNode:
    card_gib: list[float]
    has_weights: bool


def choose_checkpoint(settings: Settings) -> Checkpoint:
    config_dir = settings.config_dir and str(Path(settings.config_dir).expanduser().absolute())
    if settings.model:  # A named model never falls back.
        folder = Path(settings.model).expanduser()
        # Replicas may have another working directory.
        model = str(folder.absolute()) if folder.is_dir() and settings.model != DEMO_MODEL else settings.model
        checkpoint, reason = Checkpoint(model, config_dir), "it was named"
    elif obstacle := obstacle_to_published(settings, _gpu_nodes() if settings.device != "cpu" else []):
        checkpoint, reason = Checkpoint(DEMO_MODEL, config_dir), f"no model was named and {obstacle}. It is only a toy"
    else:
        checkpoint, reason = Checkpoint(PUBLISHED_MODEL, config_dir), "no model was named, and a GPU can hold this one"
    checkpoint.check()
    logger.info("Serving %s, because %s.", checkpoint.name, reason)
    return checkpoint


def obstacle_to_published(settings: Settings, nodes: list[GpuNode]) -> str | None:
    def memory(node: GpuNode) -> float:
        return min(node.card_gib) * settings.gpus_per_replica if len(node.card_gib) >= settings.gpus_per_replica else 0

    needed, most = _NEEDED_GIB[settings.quantization], max(map(memory, nodes), default=0)
    if not most:
        return f"there is no GPU for {PUBLISHED_MODEL}"
    if most < needed:
        hint = " (with quantization: fp8 it would fit)" if most >= _NEEDED_GIB["fp8"] else ""
        return f"{PUBLISHED_MODEL} needs {needed} GiB of GPU memory where a replica has {most:.0f}{hint}"
    if not any(node.has_weights for node in nodes if memory(node) >= needed):
        return f"the weights of {PUBLISHED_MODEL} are neither cached nor reachable"
    return None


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


def may_use_cpu(settings: Settings, checkpoint: Checkpoint) -> bool:
    return settings.device == "auto" and checkpoint.facts().parameters < _SMALL_MODEL


def _gpu_nodes() -> list[GpuNode]:
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    inspect = ray.remote(num_cpus=0)(_inspect_node)
    placements = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
    return ray.get([inspect.options(scheduling_strategy=placement).remote() for placement in placements])


def _inspect_node() -> GpuNode:
    """Ray counts GPUs but does not know their memory."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        lines = []
    cards = [int(line) / 1024 for line in lines if line.isdecimal()]
    return GpuNode(cards, bool(cards) and _has_published_weights())


def _has_published_weights() -> bool:
    index = try_to_load_from_cache(PUBLISHED_MODEL, _WEIGHTS_INDEX)
    try:
        if isinstance(index, str):
            shards = set(Checkpoint(str(Path(index).parent)).json(_WEIGHTS_INDEX)["weight_map"].values())
            if all((Path(index).parent / shard).is_file() for shard in shards):
                return True
        get_hf_file_metadata(hf_hub_url(PUBLISHED_MODEL, _WEIGHTS_INDEX), timeout=5)
    except Exception:  # offline, gated or blocked: each library on the way has errors of its own
        return False
    return True
