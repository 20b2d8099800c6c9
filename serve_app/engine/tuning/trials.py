"""For each entry of the table that a model uses, some work that stands for it.

A trial goes over every layer's weights, so that the card's L2 cache is as cold as in a real step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import LayerCache
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import Rows, in_fp8
from serve_app.engine.kernels.self_check import SelfCheck
from serve_app.engine.kernels.tiles import Entry, attention_entry, product_entry
from serve_app.engine.kernels.triton.attention import TritonAttention
from serve_app.engine.kernels.triton.experts import TritonExperts
from serve_app.engine.kernels.triton.linear import ScaledMmProducts, TritonProducts
from serve_app.engine.kernels.workload import AttentionWork, SyntheticSpan, Workload, synthetic_metadata
from serve_app.engine.tuning.timing import Work

_SIZES_BY_USE = (256, 1, 2048, 512)  # Time may run out, so one canvas and one token come first.
_CANVAS = 256
_CONTEXT = 8000
_COLD_BYTES = 2**27  # more than any card's L2 cache
_MOST_CACHES = 32
_POPULARITY = 1.2  # of experts, beside each row's own scores. With this a canvas reaches about 84 of 128.


@dataclass(frozen=True)
class Trial:
    entry: Entry
    prepare: Callable[[], Work]  # Its inputs take memory, so they are made only when it is its turn.
    check: Callable[[], None]
    is_torchs: bool = False  # Until a candidate wins, torch's own kernel does the work.


def trials_of(workload: Workload, backends: Backends) -> list[Trial]:
    """On the first device. A replica's cards are taken to be alike."""
    trials: dict[Entry, Trial] = {}
    for rows in _SIZES_BY_USE:
        for kind in (_expert_trials, _attention_trials, _dense_trials):
            for trial in kind(workload, backends, rows):
                trials.setdefault(trial.entry, trial)
    return list(trials.values())


def _expert_trials(workload: Workload, backends: Backends, rows: int) -> Iterator[Trial]:
    backend = backends.experts
    if not isinstance(backend, TritonExperts):
        return
    by_entry = defaultdict(list)
    for gate_up, down in workload.experts:
        if down.values.device == workload.embedding.device:
            by_entry[backend.entry(down, rows)].append((gate_up, down))
    check = partial(SelfCheck(workload).at_rows(rows).experts, backend)
    for entry, layers in by_entry.items():
        yield Trial(entry, partial(_expert_work, workload, backend, layers, rows), check)


def _expert_work(workload: Workload, backend: TritonExperts, layers: list[tuple[Matrix, Matrix]], rows: int) -> Work:
    first, _ = layers[0]
    count = workload.expert_count  # A rank's kernels pass over the experts that it does not have.
    hidden = first.shape[2]
    scores = _noise(workload, rows, count) + _POPULARITY * _noise(workload, count)
    positions = torch.arange(rows, device=scores.device).int()
    routing = backend.route(scores, torch.ones(count, device=scores.device), workload.top_k, positions)
    inputs = _inputs(workload, rows, hidden, backend.input_format(first))
    return _all_of([partial(backend.apply, inputs, *routing, gate_up, down) for gate_up, down in layers])


def _dense_trials(workload: Workload, backends: Backends, rows: int) -> Iterator[Trial]:
    backend = backends.linear
    if not isinstance(backend, TritonProducts):
        return
    by_entry = defaultdict(list)
    for matrix in workload.dense:
        if matrix.format != "plain" and matrix.values.device == workload.embedding.device:
            by_entry[product_entry("dense", matrix.format, backend.native_fp8, rows)].append(matrix)
    check = partial(SelfCheck(workload).at_rows(rows).linear, backend)
    for entry, matrices in by_entry.items():
        work = partial(_dense_work, workload, backend, matrices, rows)
        yield Trial(entry, work, check, is_torchs=isinstance(backend, ScaledMmProducts))


def _dense_work(workload: Workload, backend: TritonProducts, matrices: list[Matrix], rows: int) -> Work:
    format = backend.input_format(matrices[0])
    inputs = {depth: _inputs(workload, rows, depth, format) for depth in {matrix.shape[1] for matrix in matrices}}
    return _all_of([partial(backend.multiply, inputs[matrix.shape[1]], matrix) for matrix in matrices])


def _attention_trials(workload: Workload, backends: Backends, rows: int) -> Iterator[Trial]:
    backend = backends.attention
    if not isinstance(backend, TritonAttention):
        return
    check = partial(SelfCheck(workload).beside(backends).at_rows(rows).attention, backend)
    for work in workload.attention:
        entry = attention_entry(work.head_dim, work.key_dim, rows)
        if work.device == workload.embedding.device and entry.rows == rows:
            yield Trial(entry, partial(_attention_work, workload, backend, work, rows), check)


def _attention_work(workload: Workload, backend: TritonAttention, work: AttentionWork, rows: int) -> Work:
    span = SyntheticSpan(work.window or _CONTEXT, min(rows, _CANVAS), is_canvas=True, window=work.window)
    metadata = synthetic_metadata([span] * (rows // span.rows), work.page_size, work.device)
    shape = len(metadata.page_ids), work.page_size, work.kv_heads, work.key_dim + work.head_dim
    memories = [_noise(workload, *shape)]
    memories += [memories[0].clone() for _ in range(min(_COLD_BYTES // memories[0].nbytes, _MOST_CACHES))]
    queries = _noise(workload, rows, work.heads, work.head_dim) * work.head_dim**-0.5
    caches = [LayerCache.within(memory, work.key_dim) for memory in memories]
    return _all_of([partial(backend.attend, queries, cache, metadata) for cache in caches])


def _inputs(workload: Workload, rows: int, width: int, format: str) -> Rows:
    plain = _noise(workload, rows, width)
    return plain if format == "plain" else in_fp8(plain)


def _noise(workload: Workload, *shape: int) -> Tensor:
    return torch.randn(shape, device=workload.embedding.device, dtype=workload.dtype)


def _all_of(calls: Sequence[Work]) -> Work:
    def work() -> None:
        for call in calls:  # No result is kept, or a graph would need memory for them all.
            call()

    return work
