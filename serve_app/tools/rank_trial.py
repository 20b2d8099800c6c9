"""The check of `easel doctor` that connects the ranks, as a replica would. It prints as trial.py does."""

import json
import time
from collections.abc import Callable

import torch

from serve_app.engine.graphs import record_graph
from serve_app.engine.loading.placement import devices_for
from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.leader import Leader
from serve_app.engine.ranks import Ranks
from serve_app.errors import StartupError, describe
from serve_app.utils.stages import begin_stage, on_stage

_LAYERS = 30
_CANVAS = (256, 2816)


@torch.inference_mode()
def time_reductions(ranks: Ranks, options: EngineOptions) -> float:
    """Those of one step at the published shapes, in seconds. Raises if a sum is wrong."""
    (device,) = devices_for(options, ranks.rank)
    parts = torch.ones(2, *_CANVAS, dtype=torch.bfloat16, device=device)

    def step() -> torch.Tensor:
        for _ in range(_LAYERS):
            ranks.all_reduce(parts[0].clone())
            total = ranks.all_reduce(parts.clone())
        return total

    run: Callable[[], torch.Tensor] = step
    if device.type == "cuda" and options.cuda_graphs:
        run = record_graph(step, torch.cuda.Stream())
    run().cpu()
    started = time.perf_counter()
    is_right = bool((run() == ranks.count).all())
    if not is_right:
        raise StartupError("the ranks' sums are wrong. Try NCCL_P2P_DISABLE=1, or turn the IOMMU off")
    return time.perf_counter() - started


def finding(options: EngineOptions) -> dict[str, object]:
    leader = Leader(options)
    try:
        leader.connect()
        begin_stage("timing the ranks' reductions")
        with leader.ordering("call", time_reductions, options):
            seconds = time_reductions(leader, options)
    finally:
        leader.close()
        leader.wait_until_closed()
    detail = f"{leader.count} ranks agree on their sums, which add {1000 * seconds:.1f} ms to a step of the full model"
    return {"name": "ranks", "ok": True, "detail": detail}


def main(given_options: str) -> None:
    on_stage.set(lambda stage: print(json.dumps({"stage": stage.name}), flush=True))
    try:
        line = finding(EngineOptions(**json.loads(given_options)))
    except Exception as error:
        line = {"error": str(error) if isinstance(error, StartupError) else describe(error)}
    print(json.dumps(line), flush=True)
