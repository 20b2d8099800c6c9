"""The benchmark's measurements of the 4-bit formats, each beside bf16 in the same rounds."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch

from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.weights import Layer
from serve_app.tools import shapes
from serve_app.tools.layouts import LAYOUTS
from serve_app.tools.report import Row
from serve_app.tools.workbench import Setup, Workbench

_TOKENS = 12


def format_rows(bench: Workbench, setup: Setup) -> Iterator[Row]:
    context = setup.contexts[0]
    engines = {"bf16": bench.easel}
    for format in ("nvfp4", "int4"):
        layers = [_as_loaded(layer, format, bench.model.dtype) for layer in bench.weights.layers]
        engines[format] = bench.new_engine(replace(bench.weights, layers=layers), context)
    steps: dict[str, list[float]] = {format: [] for format in engines}
    tokens: dict[str, list[float]] = {format: [] for format in engines}
    for _ in range(setup.repeats):
        for format, easel in engines.items():
            steps[format].append(easel.step_ms(context, setup.steps))
        for format, easel in engines.items():
            tokens[format].append(easel.token_ms(context, _TOKENS))
    for format in engines:
        yield {
            "scenario": "formats",
            "weights": format,
            "context": context,
            "step_ms": statistics.median(steps[format]),
            "step_over_bf16": _median_ratio(steps[format], steps["bf16"]),
            "token_ms": statistics.median(tokens[format]),
            "token_over_bf16": _median_ratio(tokens[format], tokens["bf16"]),
        }


def _as_loaded(layer: Layer, format: str, stored_dtype: torch.dtype) -> Layer:
    """Beside 4 bits, the loader leaves the other matrices as narrow as they are stored."""

    def narrow(linear: Linear) -> Linear:
        matrix = linear.matrix
        return linear if matrix.packed else replace(linear, matrix=matrix.map(lambda each: each.to(stored_dtype)))

    layer = shapes.quantized(layer, format, LAYOUTS[format])
    dense = Mlp(narrow(layer.dense.gate_up), narrow(layer.dense.down))
    return replace(layer, qkv=narrow(layer.qkv), attention_output=narrow(layer.attention_output), dense=dense)


def _median_ratio(times: list[float], others: list[float]) -> float:
    return statistics.median(each / other for each, other in zip(times, others, strict=True))
