"""From a loaded model to a core that is known to work: backends, the cache, graphs and a first job."""

import logging
import platform
from collections.abc import Callable
from typing import Any

import torch

from serve_app.checkpoints.footprint import GIB
from serve_app.checkpoints.memory_budget import working_bytes
from serve_app.engine.core import Core
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.graphs import Recorder, cuda_graph_recorder
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.faults import naming_faults, stop_after_a_fault
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.loading.placement import cache_pages, keep_freed_memory
from serve_app.engine.model.kv_cache import KVCache, PageLayout
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.runner import ModelRunner
from serve_app.engine.scheduling.kv_manager import KVManager
from serve_app.engine.scheduling.limits import SchedulerLimits
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.engine.tuning.start import tuned_backends
from serve_app.errors import RequestError, StartupError, describe
from serve_app.jobs import Job, SamplingParams, Update
from serve_app.utils.stages import begin_stage
from serve_app.utils.versions import versions_of

logger = logging.getLogger(__name__)

_WARM_UP_TOKENS = 16


@torch.inference_mode()
def build_core(model: LoadedModel, options: EngineOptions, backends: Backends | None = None) -> Core:
    weights = model.weights
    width = model.denoising.canvas_length
    if weights.device.type == "cpu":
        keep_freed_memory()
    tuning = None
    if backends is None:
        workload = workload_of(weights, width, options.max_batch_size)
        table = TileTable(Target.of(workload.devices))
        backends, tuning = tuned_backends(workload, options, table)
        begin_stage("the other ranks' self-checks")
        weights.ranks.ask("take_kernels", table, backends.names)
    begin_stage("allocating the KV cache")
    layout = PageLayout.of(weights)
    pages = min([spare_pages(layout, options), *weights.ranks.ask("spare_pages")])
    weights.ranks.ask("allocate", pages)
    cache = KVCache(weights, layout, pages)
    runner = ModelRunner(weights, model.vision, backends, cache, width, options)
    prefix_pages = cache.pages
    if options.prefix_cache_gb is not None:
        prefix_pages = int(options.prefix_cache_gb * GIB / layout.page_bytes)
    kv = KVManager(runner.groups, cache.pages, prefix_pages)
    scheduler = Scheduler(SchedulerLimits(options.max_batch_size, options.prefill_chunk, width), kv)
    widths = WidthByLoad(width) if options.canvas_policy == "by_load" else None
    return Core(model, scheduler, runner, tuning, widths)


def spare_pages(layout: PageLayout, options: EngineOptions) -> int:
    return cache_pages(layout, options.kv_cache_gb, working_bytes(options.max_batch_size, options.prefill_chunk))


@torch.inference_mode()
def warm_up(core: Core, options: EngineOptions, recorder: Callable[[], Recorder] = cuda_graph_recorder) -> None:
    """Do now all that a first request would wait for, and raise if that request would fail."""
    width = core.model.denoising.canvas_length
    device = core.model.weights.device
    if core.capacity() <= width:
        raise StartupError("no memory is left for the KV cache: raise kv_cache_gb, or set quantization")
    if device.type != "cpu":
        begin_stage("the first passes")
        try:
            with naming_faults():
                core.runner.compile_kernels(options.prefill_chunk)
        except torch.OutOfMemoryError:
            raise StartupError("a step does not fit beside the KV cache: lower kv_cache_gb or prefill_chunk") from None
        if options.cuda_graphs and options.gpus_per_replica == 1:
            record_graphs(core.runner, recorder(), options.kernels)
    begin_stage("the warm-up request")
    updates: list[Update | RequestError] = []
    job = Job([0] * min(width, _WARM_UP_TOKENS), 1, SamplingParams(seed=0, max_steps=2))
    core.add(core.prepare(job, updates.append))
    while core.busy:
        core.step()
    if isinstance(updates[-1], RequestError):
        raise StartupError(f"the warm-up failed. {updates[-1]}")


def record_graphs(runner: ModelRunner, record: Recorder, kernels: str) -> None:
    cost = "Each step launches its kernels from Python, which takes longer than they run"
    if operations := runner.backends.uncapturable:
        logger.warning("No CUDA graphs, which need Triton for %s. %s.", " and ".join(operations), cost)
        return
    begin_stage("recording CUDA graphs", advice="Set cuda_graphs to false, and run `easel doctor`")
    try:
        runner.record_graphs(record)
    except Exception as error:
        stop_after_a_fault(error, runner.cache.memory, "a CUDA graph", "Set cuda_graphs to false")
        if kernels == "triton" or runner.has_followers:  # Those cannot go on after a failure.
            raise StartupError(
                f"CUDA graphs failed their self-check ({describe(error)}). Try cuda_graphs: false"
            ) from None
        logger.warning("CUDA graphs failed their self-check (%s). %s.", describe(error), cost)


def describe_engine(core: Core) -> dict[str, Any]:
    """What `/server_info` says of a replica."""
    weights = core.model.weights
    runner = core.runner
    names = [torch.cuda.get_device_name(each) for each in runner.cache.memory if each.type == "cuda"]
    follower_bytes = weights.ranks.ask("weight_bytes")
    graph_count = len(runner.graphs.sizes) if runner.graphs else 0
    return {
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
        | versions_of(["triton", "transformers"]),
        "device": weights.device.type,
        "gpus": names * weights.ranks.count,
        "ranks": weights.ranks.count,
        "weights": {
            "bytes": sum(each.nbytes for each in tensors_in(weights)) + sum(follower_bytes),
            "experts": weights.layers[0].moe.down.format,
        },
        "activations": str(weights.dtype).removeprefix("torch."),
        "cache": {"bytes": core.load.budget_bytes, "pages": runner.cache.pages, "max_tokens": core.capacity()},
        "backends": runner.backends.names | {"graphs": graph_count},
        "tuning": core.tuning,
    }
