"""Count a full-size step without a GPU: the real scheduler, runner and backends run on tensors without storage."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from serve_app.engine.core import Core
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.choice import candidates
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core, warm_up
from serve_app.tools import shapes
from serve_app.tools.contestants import Easel, random_job
from serve_app.tools.lone_rank import LoneRank
from serve_app.tools.report import Row
from serve_app.tools.tracing import Trace, Tracer

H100 = Target.card(90, multiprocessors=132)
RTX_4090 = Target.card(89, multiprocessors=128)
RTX_5090 = Target.card(120, multiprocessors=170)
_CONTEXT = 4000
_CACHE_GB = 40
_SETTINGS: list[dict[str, Any]] = [{}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 40, "temperature": 0.7}]


class DryRun:
    def __init__(self, model: LoadedModel, options: EngineOptions, target: Target = H100) -> None:
        self.tracer = Tracer()
        if isinstance(model.weights.ranks, LoneRank):
            model.weights.ranks.on_collective = self.tracer.note_collective
        options = replace(options, kv_cache_gb=options.kv_cache_gb or _CACHE_GB)
        # Without values there is nothing for a self-check to compare, so each operation gets its first candidate.
        found = candidates(
            workload_of(model.weights, shapes.CANVAS), replace(options, compile=False), TileTable(target)
        )
        backends = Backends(**{operation: each[0].build() for operation, each in found.items() if each})
        self.core: Core = build_core(model, options, backends)
        with self.tracer.tracing() as self.warm_up:
            warm_up(self.core, options, lambda: self.tracer.record)
        self.core.runner.is_asynchronous = False  # so that each step launches the very pass that it reads

    def step(self) -> Trace:
        with self.tracer.tracing() as trace:
            self.core.step()
        return trace

    def rows(self, batches: Sequence[int] = (1, 8)) -> Iterator[Row]:
        yield {"scenario": "backends", **self.core.runner.backends.names}
        easel = Easel(self.core)
        for batch in batches:
            jobs = [random_job(_CONTEXT, steps=2, max_tokens=2 * shapes.CANVAS) for _ in range(batch)]
            for job, settings in zip(jobs, _SETTINGS * batch, strict=False):
                easel.add_cached(job.with_sampling(**settings))
            self.step()
            yield self._row("denoise", batch)
            yield self._row("commit", batch)
            self.step()
        for batch in batches:
            for _ in range(batch):
                job = random_job(_CONTEXT, steps=1, max_tokens=2)
                easel.add_cached(job.with_sampling(decoding="causal", draft_sources=()))
            self.step()
            yield self._row("causal", batch)
        easel.add(random_job(self.core.scheduler.limits.prefill_chunk, steps=1))
        yield self._row("prefill", 1)

    def _row(self, kind: str, batch: int) -> Row:
        trace = self.step()
        assert self.core.load.batch_size == batch
        row: Row = {
            "scenario": "dry run",
            "pass": kind,
            "batch": batch,
            "launches": trace.launches,
            "triton_launches": len(trace.triton_launches),
            "graph_replays": trace.graph_replays,
            "host_syncs": trace.host_syncs,
            "launches_outside_graph": trace.launches - trace.replayed_launches,
            "graphs_recorded": len(self.tracer.graphs),
        }
        if trace.collectives:
            reduced = [size for kind, size in trace.collectives if kind == "all_reduce"]
            others = sum(size for _, size in trace.collectives) - sum(reduced)
            row |= {"reductions": len(reduced), "bytes_reduced": sum(reduced), "other_bytes_exchanged": others}
        return row
