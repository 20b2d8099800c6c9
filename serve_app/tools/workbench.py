"""What the benchmark measures: the engine and transformers, in memory together over the same random weights."""

import copy
import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from serve_app.checkpoints.footprint import GIB
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.loading.loader import LoadedModel, share_weights
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.model.moe import Moe
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import EngineOptions
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.engine.startup import build_core, warm_up
from serve_app.tools import hardware, shapes
from serve_app.tools.contestants import Easel, Transformers, random_job
from serve_app.tools.layouts import LAYOUTS

BATCH = 8


@dataclass(frozen=True)
class Setup:
    shape: str
    options: EngineOptions
    layout: str
    scenarios: list[str]
    contexts: list[int]
    steps: int
    repeats: int


class Workbench:
    def __init__(self, setup: Setup, longest_prompt: int) -> None:
        self._setup = setup
        options = setup.options
        self.model = shapes.random_model(setup.shape, options.device, getattr(torch, options.dtype))
        self.weights = share_weights(self.model, options.kernels)
        self.error: float | None = None
        if options.quantization:
            self.error = self._quantize(options.quantization)
        if format := options.dense_quantization:
            for index, layer in enumerate(self.weights.layers):
                self.weights.layers[index] = shapes.quantized(layer, format, ("self_attn", "mlp"))
        self.easel = self.new_engine(self.weights, max(setup.contexts), longest_prompt)

    def new_engine(self, weights: Weights, context: int, longest_prompt: int = 0, **changes: Any) -> Easel:
        """Its cache is full of random values, and only as large as it must be, so that transformers has room too."""
        layout = PageLayout.of(weights)
        options = replace(self._setup.options, **changes)
        groups = [CacheGroup(size, shape.window) for shape, size in layout.page_sizes.items()]
        for_batch = BATCH * pages_for(groups, context, 2 * shapes.CANVAS)
        pages = max(for_batch, pages_for(groups, longest_prompt, options.prefill_chunk + shapes.CANVAS))
        options = replace(options, kv_cache_gb=pages * layout.page_bytes / GIB)
        core = build_core(LoadedModel(weights, DenoisingConfig(shapes.CANVAS, ())), options)
        with torch.inference_mode():
            for memory in core.runner.cache.memory.values():
                memory.normal_()
        warm_up(core, options)
        return Easel(core)

    @cached_property
    def transformers(self) -> Transformers:
        """At its fastest precision here. On a GPU that is 16 bits, and on a CPU it depends on the instructions."""
        same = Transformers(self.model)
        if self.model.device.type != "cpu" or self._setup.shape != "eighth":  # A second copy would not fit.
            same.step_ms(2, steps=2)
            return same
        other_dtype = torch.bfloat16 if self.model.dtype == torch.float32 else torch.float32
        other = copy.deepcopy(self.model).to(other_dtype)
        return min(same, Transformers(other), key=self._warm_step_ms)

    def _warm_step_ms(self, contestant: Transformers) -> float:
        """The first call at a size prepares its products, which takes longer in one precision than in another."""
        context = self._setup.contexts[0]
        contestant.step_ms(context, steps=2)
        return contestant.step_ms(context, self._setup.steps)

    def their_step_ms(self, context: int) -> float | None:
        """None if it runs out of memory."""
        try:
            return self.transformers.step_ms(context, self._setup.steps)
        except torch.OutOfMemoryError:
            return None
        finally:
            hardware.free_memory()

    def experts_reached(self, context: int, batch: int) -> float:
        """How many experts a conditioned step uses, as a mean over the layers."""
        runner = self.easel.core.runner
        counts = []
        backends = runner.backends
        graphs = runner.graphs

        def apply(rows: Tensor, topk_ids: Tensor, *operands: Any) -> Tensor:
            counts.append(len(topk_ids.unique()))
            return backends.experts.apply(rows, topk_ids, *operands)

        counting: Any = copy.copy(backends.experts)
        counting.apply = apply
        runner.backends = replace(backends, experts=counting)
        runner.graphs = None
        try:
            for _ in range(batch):
                self.easel.add_cached(random_job(context, 2))
            self.easel.run()
        finally:
            runner.backends = backends
            runner.graphs = graphs
        return statistics.mean(counts[-len(self.weights.layers) :])

    def _quantize(self, format: str) -> float:
        """Quantises one layer at a time. Returns how far that moves the output of a layer's experts."""
        errors = []
        theirs = [layer.experts for layer in self.model.model.decoder.layers]
        for index, experts in enumerate(theirs):
            plain = self.weights.layers[index].moe
            parts = LAYOUTS[self._setup.layout] or ("experts",)
            self.weights.layers[index] = shapes.quantized(self.weights.layers[index], format, parts)
            if self._setup.options.fp4_activations:
                self.weights.layers[index] = shapes.calibrated(self.weights.layers[index])
            errors.append(self._error(self.weights.layers[index].moe, plain))
            if self.model.device.type == "cuda" and self._setup.shape == "full":
                # A card cannot hold both forms. One layer's experts are far larger than its cache, so reading the
                # same ones in every layer takes transformers just as long.
                for own, first in zip(experts.parameters(), theirs[0].parameters(), strict=True):
                    own.data = first.data
        return statistics.mean(errors)

    def _error(self, quantized: Moe, plain: Moe) -> float:
        embedding = self.weights.embedding
        rows = embedding.new_empty(8, embedding.shape[1]).normal_()
        topk_ids = torch.arange(64, device=embedding.device)
        routed = rows, topk_ids.view(8, 8), torch.ones(8, 8, device=embedding.device)
        found, expected = (Experts().apply(*routed, each.gate_up, each.down).float() for each in (quantized, plain))
        return ((found - expected).norm() / expected.norm()).item()
