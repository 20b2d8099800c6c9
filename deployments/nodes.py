"""Ask the cluster's nodes what they have. Ray counts GPUs but does not know their memory."""

import subprocess
from dataclasses import dataclass

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from serve_app.checkpoint import Checkpoint
from serve_app.errors import StartupError
from serve_app.model_files import hub, shards


@dataclass(frozen=True)
class Node:
    card_bytes: tuple[int, ...]
    host_bytes: int = 0
    has_weights: bool = False  # or can get them


def inspect_nodes(with_gpus: bool, looking_for: Checkpoint | None = None) -> list[Node]:
    nodes = [
        node["NodeID"] for node in ray.nodes() if node["Alive"] and (node["Resources"].get("GPU") or not with_gpus)
    ]
    inspect = ray.remote(num_cpus=0)(_inspect_this_node)
    placements = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
    return ray.get([inspect.options(scheduling_strategy=placement).remote(looking_for) for placement in placements])


def _inspect_this_node(looking_for: Checkpoint | None) -> Node:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        lines = []
    cards = tuple(int(line) * 2**20 for line in lines if line.isdecimal())
    return Node(cards, psutil.virtual_memory().total, bool(cards and looking_for and _can_have(looking_for)))


def _can_have(checkpoint: Checkpoint) -> bool:
    """A hub that answers at all counts. If it then refuses or fails, start-up says so and does not serve the toy."""
    repository = checkpoint.repository
    try:
        return shards.is_downloaded(repository) or hub.answers(repository.location, shards.INDEX, repository.revision)
    except StartupError:
        return False
