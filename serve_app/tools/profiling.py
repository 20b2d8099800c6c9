"""A pass's time by kernel, beside each one's floor.

One pass runs with every call to a backend noted. The calls of each kind are then timed together, in a graph on a GPU.
They go over every layer's weights, so the card's cache is about as cold as in a pass.
"""

import copy
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.tuning.timing import timer_for
from serve_app.jobs import Job
from serve_app.tools.contestants import Easel
from serve_app.tools.hardware import HardwareLimits
from serve_app.tools.report import Row

_METHODS = {
    "attention": ("rotate_and_cache", "attend"),
    "experts": ("route", "apply"),
    "linear": ("multiply",),
    "norms": ("rms_norm", "gated_gelu", "after_attention", "after_feedforward"),
    "sampler": ("sample",),
    "causal_sampler": ("draw",),
}


@dataclass(frozen=True)
class Cost:
    """The least that a call must do."""

    label: str
    bytes: float
    flops: float = 0  # Those on FP8 tensor cores count half, since these are twice as fast.

    def floor_ms(self, limits: HardwareLimits) -> float:
        return 1000 * max(self.bytes / limits.bytes_per_second, self.flops / limits.flops)


@dataclass(frozen=True)
class Call:
    repeat: Callable[[], object]
    cost: Cost


@torch.inference_mode()
def profile(easel: Easel, job: Job, limits: HardwareLimits, repeats: int) -> Iterator[Row]:
    """A row for each kernel of the job's second pass, slowest first, and then one for their sum."""
    by_label = defaultdict(list)
    for call in _calls_of_second_pass(easel, job):
        by_label[call.cost.label].append(call)
    timer = timer_for(easel.core.model.weights.device, capturable=not easel.core.runner.backends.uncapturable)
    rows = []
    for label, calls in by_label.items():
        measure = timer(partial(_repeat, calls))
        ms = 1000 * statistics.median(measure() for _ in range(repeats))
        rows.append((label, len(calls), ms, sum(call.cost.floor_ms(limits) for call in calls)))
    rows.sort(key=lambda row: row[2], reverse=True)
    _, counts, times, floors = zip(*rows, strict=True)
    rows.append(("all", sum(counts), sum(times), sum(floors)))
    width = max(map(len, by_label))  # The first row sets the width of a printed column.
    for label, count, ms, floor_ms in rows:
        yield {"kernel": label.ljust(width), "calls": count, "ms": ms, "floor_ms": floor_ms, "of_floor": ms / floor_ms}


def _repeat(calls: list[Call]) -> None:
    for call in calls:
        call.repeat()


def _calls_of_second_pass(easel: Easel, job: Job) -> list[Call]:
    runner = easel.core.runner
    calls = list[Call]()
    usual = runner.backends, runner.graphs, runner.is_asynchronous
    runner.graphs = None
    runner.is_asynchronous = False
    try:
        easel.add_cached(job)
        easel.core.step()
        runner.backends = _noting(runner.backends, calls)
        easel.core.step()
    finally:
        runner.backends, runner.graphs, runner.is_asynchronous = usual
    easel.run()
    return calls


def _noting(backends: Backends, calls: list[Call]) -> Backends:
    def note(backend: Any, method: str, *arguments: Any, **options: Any) -> Any:
        repeat = partial(getattr(backend, method), *arguments, **options)
        result = repeat()
        calls.append(Call(repeat, _cost_of(backend, method, arguments, result)))
        return result

    copies = {operation: copy.copy(getattr(backends, operation)) for operation in _METHODS}
    for operation, methods in _METHODS.items():
        for method in methods:
            setattr(copies[operation], method, partial(note, getattr(backends, operation), method))
    return replace(backends, **copies)


def _cost_of(backend: Any, method: str, arguments: tuple[Any, ...], result: Any) -> Cost:
    rows = arguments[0].shape[0]
    moved = _bytes(arguments[0], result)
    match method, arguments:
        case "multiply", (_, matrix):
            label = f"{_format_name(matrix)} product, {matrix.shape[1]} to {matrix.shape[0]}"
            return Cost(label, moved + _bytes(matrix), rows * _flops_for_a_row(backend, matrix))
        case "apply", (_, topk_ids, _, gate_up, down):
            weights = len(topk_ids.unique()) * _bytes(gate_up[0], down[0])
            flops = topk_ids.numel() * (_flops_for_a_row(backend, gate_up) + _flops_for_a_row(backend, down))
            return Cost(f"{_format_name(down)} experts", moved + weights, flops)
        case "attend", (queries, cache, metadata, _):
            keys = int(metadata.key_stops.max() - metadata.key_starts.min())
            read = keys * _bytes(cache.keys[0, 0], cache.values[0, 0])
            return Cost(f"attention, heads of {queries.shape[2]}", moved + read, 4 * queries.numel() * keys)
        case "sample", (_, embedding, *_):
            return Cost("head, sampler and conditioning", 2 * embedding.nbytes, 4 * rows * embedding.numel())
        case "draw", (_, embedding, *_):
            return Cost("head and draw", embedding.nbytes, 2 * rows * embedding.numel())
        case "rotate_and_cache", (qkv, *_):
            return Cost(method, 2 * qkv.nbytes)
    return Cost(method, _bytes(*arguments, result))


def _flops_for_a_row(backend: Any, matrix: Any) -> float:
    return prod(matrix.shape[-2:]) * (1 if backend.input_format(matrix) == "fp8" else 2)


def _bytes(*values: object) -> int:
    return sum(each.nbytes for each in tensors_in(list(values)))


def _format_name(matrix: Matrix) -> str:
    return "unquantised" if matrix.format == "plain" else matrix.format
