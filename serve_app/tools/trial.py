"""The checks of `easel doctor` that run on the GPU. They may crash or hang, so they get a process of their own.

It takes a layout and the engine's options as JSON. It prints a line of JSON for each stage and for each check.
"""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any

import torch

from serve_app.engine.core import Core
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.loading.loader import LoadedModel, share_weights
from serve_app.engine.loading.placement import devices_for
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core, warm_up
from serve_app.errors import StartupError, describe
from serve_app.tools import shapes
from serve_app.tools.contestants import Easel
from serve_app.tools.layouts import LAYOUTS
from serve_app.tools.lone_rank import lone_rank
from serve_app.utils.stages import begin_stage, on_stage

Finding = dict[str, Any]
_CONTEXT = 4000
_STEPS = 14  # for a block, at the median of the real weights
_PERIODS = 5  # of six layers, in the published model
_CACHE_GB = 1
_REPORT = "Report what `easel doctor --json` prints"


def random_model(layout: str, options: EngineOptions) -> LoadedModel:
    """Six layers at the published widths, run five times over. They are far larger than any card's L2 cache."""
    dtype = torch.bfloat16 if options.dtype == "auto" else getattr(torch, options.dtype)
    made = shapes.random_model("six-layers", options.device, dtype, vocab_size=shapes.PUBLISHED_VOCABULARY)
    weights = share_weights(made, ranks=lone_rank(0, options.tensor_parallel_size))
    conversions = [
        (layout, LAYOUTS[layout]),
        (options.quantization, ("experts",)),
        (options.dense_quantization, ("self_attn", "mlp")),
    ]
    layers = weights.layers
    for format, parts in conversions:
        if format and parts:
            layers = [shapes.quantized(layer, format, parts) for layer in layers]
    if options.fp4_activations and layout == "nvfp4":
        layers = list(map(shapes.calibrated, layers))
    return LoadedModel(replace(weights, layers=layers * _PERIODS), DenoisingConfig(shapes.CANVAS, ()))


@torch.inference_mode()
def findings(model: LoadedModel, options: EngineOptions, context: int = _CONTEXT) -> Iterator[Finding]:
    """Start-up goes on after a fallback, and says so in a warning."""
    with _warnings() as warnings:
        core = build_core(model, options)
    names = "; ".join(f"{operation}: {name}" for operation, name in core.runner.backends.names.items())
    yield _finding("kernels", warnings, f"each agrees with its reference ({names})")
    for memory in core.runner.cache.memory.values():
        memory.normal_()
    wants_graphs = options.cuda_graphs and options.kernels != "torch"
    with _warnings() as warnings:
        warm_up(core, replace(options, cuda_graphs=wants_graphs))
    detail = "a replay equals its launches" if wants_graphs else "not used by these settings"
    yield _finding("graphs", warnings, detail)
    begin_stage("timing a step")
    yield _finding("step", [], _speed(core, context))


def _speed(core: Core, context: int) -> str:
    step_ms = Easel(core).step_ms(context, _STEPS)
    tokens_a_second = 1000 * core.model.denoising.canvas_length / (_STEPS * step_ms)
    alone = ", without the ranks' exchanges" if core.model.weights.ranks.count > 1 else ""
    return (
        f"{step_ms:.1f} ms after {context:,} tokens, on random weights and before tuning{alone}. "
        f"At {_STEPS} steps a block, that is {tokens_a_second:,.0f} tokens a second"
    )


def _finding(name: str, warnings: list[logging.LogRecord], if_none: str) -> Finding:
    if not warnings:
        return {"name": name, "ok": True, "detail": if_none}
    return {"name": name, "ok": False, "detail": " ".join([*(each.getMessage() for each in warnings), _REPORT])}


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects warnings from choosing backends and recording graphs. Others, as of a read-only cache, cost no speed."""
    handler = BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    loggers = [logging.getLogger(f"serve_app.engine.{module}") for module in ("kernels.choice", "startup")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def main(layout: str, given_options: str) -> None:
    on_stage.set(lambda stage: _print({"stage": stage.name}))
    options = EngineOptions(**json.loads(given_options))
    has_graphs = options.cuda_graphs and options.gpus_per_replica == 1
    options = replace(
        options, gpus_per_replica=1, max_batch_size=1, kv_cache_gb=_CACHE_GB, cuda_graphs=has_graphs, tune=False
    )
    try:
        begin_stage("starting CUDA")
        devices_for(options)
        begin_stage("making random weights")
        for finding in findings(random_model(layout, options), options):
            _print(finding)
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else f"{describe(error)}. {_REPORT}"
        _print({"error": cause.replace("Run `easel doctor`", _REPORT)})


def _print(line: Finding) -> None:
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
