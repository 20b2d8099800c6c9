"""Count a full-size replica's GPU memory without a GPU, by following every tensor that the real code allocates."""

from dataclasses import replace
from typing import Any

from torch.fx.experimental import _config as meta_config

from serve_app.checkpoints.footprint import GIB
from serve_app.engine.kernels.target import Target
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.options import EngineOptions, canvases_in_a_pass
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.jobs import DecodedImage, PlacedImage
from serve_app.tools import shapes
from serve_app.tools.contestants import Easel, random_job
from serve_app.tools.dry_run import DryRun
from serve_app.tools.report import Row
from serve_app.tools.tracing import Tracer

CONTEXT = 32_000
_LARGEST_IMAGE = DecodedImage(bytes(3 * 960 * 672), 960, 672, token_count=280, digest=b"")


class MemoryCount:
    def __init__(
        self, shape: str, layout: str, options: EngineOptions, target: Target, rank: int = 0, **changes: Any
    ) -> None:
        loading = Tracer()
        with loading.tracing():
            model = shapes.model_for_rank(shape, layout, options, rank, **changes)
        self._loaded = loading.memory.live
        self._loader_peak = loading.memory.peak
        self._reserved = loading.memory.allocator.reserved
        self.run = DryRun(model, options, target)
        self._graphs = self.run.tracer.memory.live + self.run.tracer.graph_pool_bytes

    def row(self) -> Row:
        """In GiB. The total is the peak while serving, with a cache for one request of `CONTEXT` tokens."""
        core = self.run.core
        weights = sum(each.nbytes for each in tensors_in(core.model.weights))
        pages = pages_for(core.runner.groups, CONTEXT, shapes.CANVAS, _LARGEST_IMAGE.token_count)
        parts = {
            "text_weights": weights,
            "vision_tower": self._loaded - weights,
            "between_weights": self._reserved - self._loaded,
            "graphs": self._graphs,
            "largest_pass": self._largest_pass(),
            "cache": pages * sum(core.runner.cache.layout.device_bytes.values()),
        }
        parts |= {"total": sum(parts.values()), "loader_peak": self._loader_peak}
        return {"scenario": "gib", "context": CONTEXT, **{name: size / GIB for name, size in parts.items()}}

    def _largest_pass(self) -> int:
        """A whole chunk with an image in it. It ends as many prompts as a pass holds, so each has a canvas too."""
        easel = Easel(self.run.core)
        limits = self.run.core.scheduler.limits
        ledger = self.run.tracer.memory
        assert not easel.core.busy
        count = canvases_in_a_pass(limits.batch_size)
        for _ in range(count - 1):
            easel.add(random_job(1, steps=1))
        job = random_job(limits.prefill_chunk - count + 1, steps=1)
        easel.add(replace(job, images=(PlacedImage(0, _LARGEST_IMAGE),)))
        graphs = easel.core.runner.graphs
        easel.core.runner.graphs = None  # A pass that is only a little larger would fit no graph.
        before = ledger.live
        ledger.peak = before
        # The vision tower drops its padding by a mask. An image of the largest size has none.
        with meta_config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
            self.run.step()
        easel.core.runner.graphs = graphs
        assert not easel.core.busy
        assert easel.core.load.batch_size == count
        easel.run()  # raises if a job failed
        return ledger.peak - before
