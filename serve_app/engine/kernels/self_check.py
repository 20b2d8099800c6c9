"""Compare a backend with its reference, on the loaded weights and random activations."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import Attention, LayerCache
from serve_app.engine.kernels.causal_sampler import CausalSampler
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.lora import Lora
from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.rows import RowFormat, Rows, widened
from serve_app.engine.kernels.sampler import Sampler
from serve_app.engine.kernels.sampler_check import random_draws, sparse_expectation, varied_sampling, wrong_draws
from serve_app.engine.kernels.workload import AttentionWork, SyntheticSpan, Workload, synthetic_metadata

_FP8_TOLERANCE = 0.15  # Rounding an expert's inputs to e4m3 twice moves its output by about 5%.
_EPS = 1e-6
_CONTEXT = 300  # enough to be split
_LONG_CONTEXT = 17_000  # enough that a split has several chunks, even on the largest card
_WINDOW = 21


class Disagreement(Exception):
    pass


def worst_row_error(found: Tensor, expected: Tensor) -> float:
    """As a share of a typical row. An error over the whole tensor would hide a few wrong rows."""
    found, expected = (each.float().reshape(len(each), -1) for each in (found, expected))
    typical = expected.norm(dim=-1).square().mean().sqrt().clamp(min=1e-20)
    return ((found - expected).norm(dim=-1) / torch.maximum(expected.norm(dim=-1), typical)).max().item()


def require_agreement(found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = worst_row_error(found, expected)
    if not error <= tolerance:  # NaN fails too.
        raise Disagreement(f"it differs from its reference by {error:.1%}")


class SelfCheck:
    """Each method raises if the backend differs from the reference by more than rounding."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._tolerance = 1e-3 if workload.dtype == torch.float32 else 4e-2
        self._generator = torch.Generator().manual_seed(0)
        # Kernels choose their tiles by the number of rows. On a CPU none does, and a large check would be slow.
        width, on_cpu = workload.canvas_length, workload.embedding.device.type == "cpu"
        self._row_counts = [3, min(width, 24)] if on_cpu else [3, width, 2 * width, 4 * width + 1, 1]

    def at_rows(self, count: int) -> "SelfCheck":
        """For the tiles that a pass of this size takes."""
        narrowed = copy.copy(self)
        narrowed._row_counts = [count]
        return narrowed

    def attention(self, backend: Attention, writes_fp8: bool = False) -> None:
        for work in self._workload.attention:
            for rows in self._row_counts:
                is_long = work.device.type != "cpu" and work.window is None and rows == max(self._row_counts)
                self._attention(backend, work, rows, _LONG_CONTEXT if is_long else _CONTEXT, "plain")
            for format in self._fp8_formats(writes_fp8):
                self._attention(backend, work, self._row_counts[0], _CONTEXT, format)

    def _attention(self, backend: Attention, work: AttentionWork, rows: int, context: int, format: RowFormat) -> None:
        """A canvas after its context, and causal rows in a sliding window."""
        device, head_dim, causal = work.device, work.head_dim, rows // 3
        spans = [SyntheticSpan(context, rows - causal, True), SyntheticSpan(_WINDOW + 2, causal, False, _WINDOW)]
        metadata = synthetic_metadata(spans, work.page_size, device)
        pages = self._noise(device, len(metadata.page_ids), work.page_size, work.kv_heads, work.key_dim + head_dim)
        projected_kv_heads = work.kv_heads if work.key_dim < head_dim else 2 * work.kv_heads
        qkv = self._noise(device, rows, work.heads + projected_kv_heads, head_dim)
        norms = self._weights(device, 2, head_dim) * head_dim**-0.25
        angles = self._noise(device, rows, head_dim // 2).float()
        angles[:, work.key_dim // 2 :] = 0
        rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
        results = []
        for each in (backend, Attention()):
            cache = LayerCache.within(pages.clone(), work.key_dim)
            queries = each.rotate_and_cache(qkv, norms, rotation, cache, metadata, work.heads, _EPS)
            results.append([each.attend(queries, cache, metadata, format), cache.keys, cache.values])
        self._compare(results[0], results[1])

    def experts(self, backend: Experts, rounds_to_fp8: bool = False) -> None:
        reference, top_k = Experts(), self._workload.top_k
        for gate_up, down in self._workload.expert_kinds:
            (count, hidden, _), device = down.shape, down.values.device
            for rows in self._row_counts:
                # Scores without ties, which backends may break in different ways.
                ranks = torch.rand(rows, count, generator=self._generator).argsort(dim=-1)
                scores = ((ranks - count // 2) / 16).to(device, self._workload.dtype)
                routing = scores, self._weights(device, count), top_k, torch.arange(rows, device=device).int()
                inputs = self._noise(device, rows, hidden)
                found, expected = (
                    each.apply(inputs, *each.route(*routing), gate_up, down).float().sum(dim=1)
                    for each in (backend, reference)
                )
                self._compare([found], [expected], rounds_to_fp8)

    def linear(self, backend: DenseProducts, rounds_to_fp8: bool = False) -> None:
        for matrix in self._workload.dense_kinds:
            for rows in self._row_counts:
                inputs = self._noise(matrix.values.device, rows, matrix.shape[1])
                found, expected = (each.multiply(inputs, matrix) for each in (backend, DenseProducts()))
                self._compare([found], [expected], rounds_to_fp8)

    def lora(self, backend: Lora) -> None:
        for update in self._workload.lora:
            rows, device = self._row_counts[1], update.a.device
            slots = (torch.arange(rows, device=device) * len(update.bounds) // rows).int()
            inputs = self._noise(device, rows, update.a.shape[1])
            found, expected = (
                each.add(inputs.new_zeros(rows, update.b.shape[1]), inputs, update, slots) for each in (backend, Lora())
            )
            self._compare([found], [expected])

    def norms(self, backend: Norms, writes_fp8: bool = False) -> None:
        for device in self._workload.devices:
            for format in ("plain", *self._fp8_formats(writes_fp8)):
                self._norms(backend, device, format)

    def _norms(self, backend: Norms, device: torch.device, format: RowFormat) -> None:
        rows, width = self._row_counts[1], self._workload.embedding.shape[1]
        hidden, added, dense = (self._noise(device, rows, width) for _ in range(3))
        one, three = self._weights(device, width), self._weights(device, 3, width)
        routed, is_canvas = self._noise(device, rows, 2, width), torch.arange(rows, device=device).int() % 2
        feedforward = hidden, dense, routed, three, self._weights(device, 2), is_canvas, one, _EPS
        results = []
        for each in (backend, Norms()):
            stream, normed = each.after_attention(hidden, added, one, three, _EPS, formats=(format, "plain", format))
            single = each.rms_norm(hidden, one, _EPS, format), each.gated_gelu(routed.flatten(1), format)
            results.append([stream, *normed, *single, *each.after_feedforward(*feedforward, format=format)])
        self._compare(results[0], results[1])

    def sampler(self, backend: Sampler, is_sparse: bool = False) -> None:
        embedding, softcap = self._workload.embedding, self._workload.softcap
        sampling = varied_sampling(self._generator, embedding.device)
        hidden = self._head_inputs(len(sampling.uniforms))
        found, conditioning = backend.sample(hidden, embedding, softcap, sampling)
        expected, wanted = Sampler().sample(hidden, embedding, softcap, sampling)
        if is_sparse:
            wanted = sparse_expectation(hidden, embedding, softcap, sampling)
        self._compare([found[1], found[3], conditioning], [expected[1], expected[3], wanted])
        _require_draws(wrong_draws(found, hidden @ embedding.T, softcap, sampling))

    def causal_sampler(self, backend: CausalSampler) -> None:
        embedding, softcap = self._workload.embedding, self._workload.softcap
        hidden = self._head_inputs(48)
        draws, tables = random_draws(hidden @ embedding.T, self._generator)
        found, expected = (each.draw(hidden, embedding, softcap, draws, tables) for each in (backend, CausalSampler()))
        _require_draws((found != expected).any(dim=0))

    def _head_inputs(self, rows: int) -> Tensor:
        embedding = self._workload.embedding
        hidden = self._noise(embedding.device, rows, embedding.shape[1])
        return hidden * (1.5 / (hidden[:1] @ embedding.T).float().std())  # so that many tokens matter, but not all

    def _fp8_formats(self, writes_fp8: bool) -> list[RowFormat]:
        if not writes_fp8:
            return []
        return ["fp8", "both"] if self._workload.lora else ["fp8"]

    def _noise(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(device, self._workload.dtype)

    def _weights(self, device: torch.device, *shape: int) -> Tensor:
        return (torch.rand(shape, generator=self._generator) + 0.5).to(device)

    def _compare(self, found: Iterable[Rows], expected: Iterable[Rows], rounds_to_fp8: bool = False) -> None:
        for own, reference in zip(found, expected, strict=True):
            is_rounded = rounds_to_fp8 or not isinstance(own, Tensor)
            require_agreement(widened(own), widened(reference), _FP8_TOLERANCE if is_rounded else self._tolerance)
            if not isinstance(own, Tensor) and own.plain is not None:
                require_agreement(own.plain, widened(reference), self._tolerance)


def _require_draws(is_wrong: Tensor) -> None:
    if is_wrong.sum() > 1:  # One may be a near tie, or have its top_p at the very edge of a token.
        raise Disagreement("it draws other tokens than its reference")
