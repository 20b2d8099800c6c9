"""The benchmark's measurements. transformers runs first, and then gives up its weights to the engine."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from serve_app.blocks import Block
from serve_app.engine.backends import reference_backends
from serve_app.engine.core import Core
from serve_app.engine.decoding.canvas import DenoisingConfig
from serve_app.engine.kernels import experts
from serve_app.engine.loading.assembly import expert_matrix
from serve_app.engine.loading.loader import LoadedModel, share_weights
from serve_app.engine.model.stack import Stack
from serve_app.engine.model.weights import Experts, Weights
from serve_app.engine.options import EngineOptions
from serve_app.engine.self_check import relative_error
from serve_app.gemma import blank
from serve_app.tools import hardware, shapes
from serve_app.tools.contestants import Ask, Easel, OverHttp, Transformers, seconds, step_ms
from serve_app.tools.local_server import local_server

Row = dict[str, Any]
_ROUTINGS = ("even", "skewed")
_PROMPT = 64
_USUAL_STEPS = 14  # the real weights' median for a block
_CLIENTS = [(16, 14), (48, 6), (96, 18), (160, 11), (256, 4), (384, 14), (512, 8), (768, 12)]  # prompt tokens, steps
_SYSTEM_PROMPT, _QUESTION = 6000, 40
_MIB = 2**20


@dataclass(frozen=True)
class Setup:
    shape: str
    options: EngineOptions
    scenarios: list[str]
    steps: int
    repeats: int


class Benchmark:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._device = torch.device(setup.options.device)
        self._theirs: dict[str, float] = {}

    def rows(self) -> Iterator[Row]:
        wanted = self._setup.scenarios
        with tempfile.TemporaryDirectory() as folder:
            weights, errors = self._handed_over(self._after_transformers(Path(folder)))
            if errors:
                yield {"scenario": "fp8", "error_of_a_layers_experts": sum(errors) / len(errors)}
            easel = self._engine(weights)
            yield {
                "scenario": "engine",
                "backends": ", ".join(easel.core.backends.names),
                "activations": str(weights.dtype),
            }
            measures = {"step": self._steps, "clients": self._clients, "prefix": self._prefix, "long": self._long}
            for name in (name for name in measures if name in wanted):
                yield from measures[name](easel, weights)
            if "memory" in wanted:
                yield self._memory(easel, weights)
            del easel, weights
            hardware.free_memory()
            if "http" in wanted:
                yield self._http(folder)

    def _after_transformers(self, folder: Path) -> Weights:
        setup = self._setup
        model = shapes.random_model(setup.shape, setup.options.device, getattr(torch, setup.options.dtype))
        theirs, routers = Transformers(model), [layer.router.proj.weight for layer in model.model.decoder.layers]
        for kind in _ROUTINGS if "step" in setup.scenarios else _ROUTINGS[:1] if "http" in setup.scenarios else ():
            with shapes.routing(kind, routers):
                self._theirs[kind] = step_ms(theirs, _PROMPT, 1, setup.steps, setup.repeats)
        if "clients" in setup.scenarios:
            theirs.run([Ask.random(_PROMPT, 1)])
            self._theirs["clients"] = seconds(theirs, [Ask.random(*client) for client in _CLIENTS])
        if "http" in setup.scenarios:
            model.save_pretrained(folder)
            blank.save_tokenizer(folder, size=model.config.text_config.vocab_size)
        return share_weights(model)

    def _handed_over(self, weights: Weights) -> tuple[Weights, list[float]]:
        """Quantises layer by layer, since a card cannot hold both forms."""
        hardware.free_memory()
        errors = []
        for index in range(len(weights.layers)) if self._setup.options.quantization else ():
            plain = weights.layers[index].experts
            quantized = Experts(expert_matrix(plain.gate_up.values, True), expert_matrix(plain.down.values, True))
            rows = torch.randn(8, plain.gate_up.values.shape[2], device=self._device, dtype=weights.dtype)
            routed = rows, torch.arange(64, device=self._device).view(8, 8), torch.ones(8, 8, device=self._device)
            errors.append(relative_error(experts.one_by_one(*routed, quantized), experts.one_by_one(*routed, plain)))
            weights.layers[index] = replace(weights.layers[index], experts=quantized)
        return weights, errors

    def _engine(self, weights: Weights) -> Easel:
        core = Core(LoadedModel(weights, DenoisingConfig(shapes.CANVAS, ())), self._setup.options)
        core.warm_up()
        return Easel(core, shapes.CANVAS)

    def _steps(self, easel: Easel, weights: Weights) -> Iterator[Row]:
        limits = hardware.measure_limits(self._device, weights.dtype)
        yield {"scenario": "limits", "gb_per_s": limits.bytes_per_second / 1e9, "gflops": limits.flops / 1e9}
        for kind, batch in ((kind, batch) for kind in _ROUTINGS for batch in (1, 4)):
            with shapes.routing(kind, [layer.router for layer in weights.layers]):
                ours = step_ms(easel, _PROMPT, batch, self._setup.steps, self._setup.repeats)
                asks = [Ask.random(_PROMPT, _USUAL_STEPS) for _ in range(batch)]
                first_block, read = seconds(easel, asks), self._experts_read(weights, batch)
            floor = hardware.floor_ms(weights, limits, batch * shapes.CANVAS, _PROMPT + shapes.CANVAS, read)
            yield {
                "scenario": "step",
                "routing": kind,
                "batch": batch,
                "ms": ours,
                **(_beside(self._theirs[kind], ours) if batch == 1 else {}),
                "experts_read": read,
                "floor_ms": floor,
                "over_floor": ours / floor,
                "tokens_per_s": 1000 * batch * shapes.CANVAS / (_USUAL_STEPS * ours),
                "first_block_ms": 1000 * first_block,
                "peak_mib": self._step_peak(easel, batch),
            }

    def _clients(self, easel: Easel, weights: Weights) -> Iterator[Row]:
        tokens = len(_CLIENTS) * shapes.CANVAS
        ours, theirs = (
            tokens / seconds(easel, [Ask.random(*each) for each in _CLIENTS]),
            tokens / self._theirs["clients"],
        )
        yield {
            "scenario": "clients",
            "tokens_per_s": ours,
            "transformers_tokens_per_s": theirs,
            "speedup": ours / theirs,
        }

    def _prefix(self, easel: Easel, weights: Weights) -> Iterator[Row]:
        system = Ask.random(_SYSTEM_PROMPT, 1).prompt
        cold, warm = (seconds(easel, [Ask(system + Ask.random(_QUESTION, 1).prompt, 1, len(system))]) for _ in range(2))
        block = easel.updates[-1]
        assert isinstance(block, Block) and block.prefill
        reused = block.prefill.cached_tokens / len(system)
        yield {
            "scenario": "prefix",
            "reused": reused,
            "cold_ms": 1000 * cold,
            "ms": 1000 * warm,
            "speedup": cold / warm,
        }

    def _long(self, easel: Easel, weights: Weights) -> Iterator[Row]:
        for length in (3_200, 32_000):
            elapsed: list[float] = []
            asks = [Ask.random(length, 1)]
            peak = hardware.peak_extra_bytes(lambda: elapsed.append(seconds(easel, asks)), self._device)  # noqa: B023
            yield {
                "scenario": "long",
                "prompt_tokens": length,
                "first_block_ms": 1000 * elapsed[0],
                "peak_mib": peak / _MIB,
            }

    def _memory(self, easel: Easel, weights: Weights) -> Row:
        if len(weights.embedding) < shapes.PUBLISHED_VOCABULARY:
            embedding = weights.embedding.repeat(shapes.PUBLISHED_VOCABULARY // len(weights.embedding), 1)
            easel = self._engine(replace(weights, embedding=embedding))
        peak = self._step_peak(easel, 8)
        return {"scenario": "memory", "batch": 8, "vocabulary": shapes.PUBLISHED_VOCABULARY, "peak_mib": peak}

    def _http(self, folder: str) -> Row:
        setup = self._setup
        with local_server(folder, **vars(setup.options)) as (url, _):
            ours = step_ms(OverHttp(url, shapes.CANVAS), _PROMPT, 1, setup.steps, setup.repeats)
        return {"scenario": "http", "ms": ours, **_beside(self._theirs["even"], ours)}

    def _step_peak(self, easel: Easel, batch: int) -> float:
        """Of a conditioned step, beyond the weights and the KV cache."""
        easel.add([Ask.random(_PROMPT, 2) for _ in range(batch)])
        easel.core.step()
        peak = hardware.peak_extra_bytes(easel.core.step, self._device)
        easel.run([])
        return peak / _MIB

    def _experts_read(self, weights: Weights, batch: int) -> float:
        """The share of the experts that a step sends any row to."""
        shares = []

        def count(rows: Tensor, chosen: Tensor, row_shares: Tensor, held: Experts) -> Tensor:
            shares.append(len(chosen.unique()) / len(held.down.values))
            return experts.one_by_one(rows, chosen, row_shares, held)

        backends = reference_backends(weights)
        backends = replace(backends, network=replace(backends.network, stack=Stack(weights, count)))
        options = replace(self._setup.options, kv_cache_gb=8)
        core = Core(LoadedModel(weights, DenoisingConfig(shapes.CANVAS, ())), options, backends)
        Easel(core, shapes.CANVAS).run([Ask.random(_PROMPT, 2) for _ in range(batch)])
        return sum(shares[-len(weights.layers) :]) / len(weights.layers)


def _beside(theirs: float, ours: float) -> Row:
    return {"transformers_ms": theirs, "speedup": theirs / ours}
