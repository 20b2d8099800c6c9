"""Compare a backend with its reference, on the loaded weights and random activations."""

import copy
from collections.abc import Iterable, Iterator
from itertools import pairwise, product

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import Attention, LayerCache
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.causal_sampler import CausalSampler
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.fp4 import Fp4Experts
from serve_app.engine.kernels.fp8_reference import fp8_experts, fp8_product
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.lora import Lora, LowRank
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.rows import RowFormat, Rows, in_fp8, widened
from serve_app.engine.kernels.sampler import Sampler
from serve_app.engine.kernels.sampler_check import random_draws, sparse_expectation, varied_sampling, wrong_draws
from serve_app.engine.kernels.workload import AttentionWork, SyntheticSpan, Workload, synthetic_metadata

_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.04
_FP8_TOLERANCE = 0.025  # beyond what near ties can explain
_ROUNDED_TOLERANCE = 0.07  # Rounding to e4m3 moves a number by up to a sixteenth.
_SPANS_PER_KERNEL = 64  # Beyond this many, attention is compiled anew for each doubling.
_EPS = 1e-6
_CONTEXT = 300  # enough to be split
_LONG_CONTEXT = 17_000  # enough that a split has several chunks, even on the largest card
_WINDOW = 21
_CPU_ROWS = 24
_CAUSAL_DRAWS = 48
_CHECKED_RANKS = (0, 5, 45, 48)  # where each slot's start. One has more than a tile of them.
_LOGIT_SPREAD = 1.5  # so that many tokens matter, but not all


class Disagreement(Exception):
    pass


def worst_row_error(found: Tensor, expected: Tensor, slack: Tensor | float = 0) -> float:
    """As a share of a typical row. An error over the whole tensor would hide a few wrong rows."""
    found, expected = (each.float().reshape(len(each), -1) for each in (found, expected))
    typical = expected.norm(dim=-1).square().mean().sqrt().clamp(min=1e-20)
    errors = (found - expected).norm(dim=-1) - slack
    return (errors / torch.maximum(expected.norm(dim=-1), typical)).max().item()


def require_agreement(found: Tensor, expected: Tensor, tolerance: float, slack: Tensor | float = 0) -> None:
    error = worst_row_error(found, expected, slack)
    if not error <= tolerance:  # NaN fails too.
        raise Disagreement(f"it differs from its reference by {error:.1%}")


class SelfCheck:
    """Each method raises if the backend differs from the reference by more than rounding.

    A kernel is compiled for its strides, widths and formats, so each is run with exactly those that serving uses.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._tolerance = _FLOAT32_TOLERANCE if workload.dtype == torch.float32 else _HALF_TOLERANCE
        self._backends = Backends()
        self._generator = torch.Generator().manual_seed(0)
        # Kernels choose their tiles by the number of rows. On a CPU only one row differs, and more would be slow.
        width = workload.canvas_length
        if workload.embedding.device.type == "cpu":
            self._row_counts = [3, min(width, _CPU_ROWS), 1]
        else:
            self._row_counts = [3, width, 2 * width, 4 * width + 1, 1]

    def at_rows(self, count: int) -> "SelfCheck":
        """For the tiles that a pass of this size takes."""
        narrowed = copy.copy(self)
        narrowed._row_counts = [count]
        return narrowed

    def beside(self, backends: Backends) -> "SelfCheck":
        """Norms and attention then write their rows as those backends' products take them."""
        informed = copy.copy(self)
        informed._backends = backends
        return informed

    def attention(self, backend: Attention) -> None:
        attended = sorted(self._workload.row_formats(self._backends).attended)
        for work in self._workload.attention:
            formats = [format for head_dim, format in attended if head_dim == work.head_dim]
            for rows, format, span_count in product(self._row_counts, formats, self._span_counts()):
                is_long = work.device.type != "cpu" and work.window is None and rows == max(self._row_counts)
                context = _LONG_CONTEXT if is_long else _CONTEXT
                self._attention(backend, work, _spans(rows, context, span_count), format)

    def _span_counts(self) -> list[int]:
        counts = [_SPANS_PER_KERNEL]
        while counts[-1] < self._workload.most_spans:
            counts.append(2 * counts[-1])
        return counts

    def _attention(
        self, backend: Attention, work: AttentionWork, spans: list[SyntheticSpan], format: RowFormat
    ) -> None:
        device = work.device
        head_dim = work.head_dim
        metadata = synthetic_metadata(spans, work.page_size, device)
        rows = len(metadata.slots)
        pages = self._noise(device, len(metadata.page_ids), work.page_size, work.kv_heads, work.key_dim + head_dim)
        as_served = pages.new_empty_strided(pages.shape, (work.page_stride, *pages.stride()[1:])).copy_(pages)
        projected_kv_heads = 2 * work.kv_heads
        if work.key_dim < head_dim:  # One projection gives both the keys and the values.
            projected_kv_heads = work.kv_heads
        qkv = self._noise(device, rows, work.heads + projected_kv_heads, head_dim)
        norms = self._weights(device, 2, head_dim) * head_dim**-0.25
        angles = self._noise(device, rows, head_dim // 2).float()
        angles[:, work.key_dim // 2 :] = 0
        rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
        results = []
        for each, memory in ((backend, as_served), (Attention(), pages)):
            cache = LayerCache.within(memory, work.key_dim)
            queries = each.rotate_and_cache(qkv, norms, rotation, cache, metadata, work.heads, _EPS)
            results.append([each.attend(queries, cache, metadata, format), cache.keys, cache.values])
        self._compare(results[0], results[1])

    def experts(self, backend: Experts) -> None:
        for (gate_up, down), rows in product(self._workload.expert_kinds, self._row_counts):
            self._experts(backend, gate_up, down, rows)

    def _experts(self, backend: Experts, gate_up: Matrix, down: Matrix, rows: int) -> None:
        own_count, hidden, _ = down.shape
        count = self._workload.expert_count
        device = down.values.device
        # Scores without ties, which backends may break in different ways.
        ranks = torch.rand(rows, count, generator=self._generator).argsort(dim=-1)
        scores = ((ranks - count // 2) / 16).to(device, self._workload.dtype)
        routing = scores, self._weights(device, count), self._workload.top_k, torch.arange(rows, device=device).int()
        inputs = self._inputs(device, rows, hidden, backend.input_format(gate_up))
        apply = backend.apply_share if self._workload.is_one_share else backend.apply
        found = apply(inputs, *backend.route(*routing), gate_up, down).float().sum(dim=1)
        topk_ids, topk_weights = Experts().route(*routing)
        operands = inputs, topk_ids % own_count, topk_weights * (topk_ids < own_count), gate_up, down
        if backend.rounds_to_fp4:  # One near tie that rounds the other way moves a row by a hundredth.
            require_agreement(found, Fp4Experts().apply(*operands), _HALF_TOLERANCE)
        elif "fp8" in (backend.input_format(gate_up), backend.input_format(down)):
            expected, slack = fp8_experts(*operands)
            require_agreement(found, expected, _FP8_TOLERANCE, slack.norm(dim=-1))
        else:
            require_agreement(found, Experts().apply(*operands), self._tolerance)

    def linear(self, backend: DenseProducts) -> None:
        for matrix, rows in product(self._workload.dense_kinds, self._row_counts):
            format = backend.input_format(matrix)
            inputs = self._inputs(matrix.values.device, rows, matrix.shape[1], format)
            reference = fp8_product if format == "fp8" else DenseProducts().multiply
            require_agreement(backend.multiply(inputs, matrix), reference(inputs, matrix), self._tolerance)

    def lora(self, backend: Lora) -> None:
        for update in map(self._random_like, self._workload.lora):
            rows = self._row_counts[1]
            device = update.a.device
            slots = (torch.arange(rows, device=device) * len(update.bounds) // rows).int()
            inputs = self._noise(device, rows, update.a.shape[1])
            found = backend.add(inputs.new_zeros(rows, update.b.shape[1]), inputs, update, slots)
            expected = Lora().add(torch.zeros_like(found), inputs, update, slots)
            self._compare([found], [expected])

    def _random_like(self, update: LowRank) -> LowRank:
        """The real one may be empty room, on which any kernel would agree."""
        device = update.a.device
        a, b = (self._noise(device, _CHECKED_RANKS[-1], each.shape[1]) for each in (update.a, update.b))
        bounds = torch.tensor([(0, 0), *pairwise(_CHECKED_RANKS)], dtype=torch.int32, device=device)
        return LowRank(a / a.shape[1] ** 0.5, b, bounds)

    def norms(self, backend: Norms) -> None:
        for device in self._workload.devices:
            self._norms(backend, device)

    def _norms(self, backend: Norms, device: torch.device) -> None:
        formats = self._workload.row_formats(self._backends)
        rows = self._row_counts[1]
        width = self._workload.embedding.shape[1]
        hidden, added, dense = (self._noise(device, rows, width) for _ in range(3))
        one = self._weights(device, width)
        three = self._weights(device, 3, width)
        gate_ups = {inner: self._noise(device, rows, 2 * inner) for inner, _ in sorted(formats.gated)}
        parts = 1 if self._workload.is_one_share else self._backends.experts.parts(self._workload.top_k)
        routed = self._noise(device, rows, parts, width)
        is_canvas = torch.arange(rows, device=device).int() % 2
        feedforward = hidden, dense, routed, three, self._weights(device, 2), is_canvas, one, _EPS

        def outputs_of(norms: Norms) -> Iterator[Rows]:
            yield norms.rms_norm(hidden, None, _EPS)
            for format in formats.normed:
                yield norms.rms_norm(hidden, one, _EPS, format)
            for inner, format in formats.gated:
                yield norms.gated_gelu(gate_ups[inner], format)
            for each in formats.after_attention:
                stream, normed = norms.after_attention(hidden, added, one, three, _EPS, formats=each)
                yield from (stream, *normed)
            for format in formats.after_feedforward:
                yield from norms.after_feedforward(*feedforward, format=format)

        self._compare(outputs_of(backend), outputs_of(Norms()))

    def sampler(self, backend: Sampler, is_sparse: bool = False) -> None:
        self._sampler(backend, self._workload.head, is_sparse)
        if self._workload.is_one_share:  # Its second half is compiled for this rank's tokens.
            self._sampler(backend, self._workload.embedding, is_sparse)

    def _sampler(self, backend: Sampler, embedding: Tensor, is_sparse: bool) -> None:
        softcap = self._workload.softcap
        sampling = varied_sampling(self._generator, embedding.device)
        hidden = self._head_inputs(len(sampling.uniforms), embedding)
        found, conditioning = backend.sample(hidden, embedding, softcap, sampling)
        expected, wanted = Sampler().sample(hidden, embedding, softcap, sampling)
        if is_sparse:
            wanted = sparse_expectation(hidden, embedding, softcap, sampling)
        self._compare([found[1], found[3], conditioning], [expected[1], expected[3], wanted])
        _require_draws(wrong_draws(found, hidden @ embedding.T, softcap, sampling))

    def causal_sampler(self, backend: CausalSampler) -> None:
        embedding = self._workload.head
        softcap = self._workload.softcap
        hidden = self._head_inputs(_CAUSAL_DRAWS, embedding)
        draws, tables = random_draws(hidden @ embedding.T, self._generator)
        found = backend.draw(hidden, embedding, softcap, draws, tables)
        expected = CausalSampler().draw(hidden, embedding, softcap, draws, tables)
        _require_draws((found != expected).any(dim=0))

    def _head_inputs(self, rows: int, embedding: Tensor) -> Tensor:
        hidden = self._noise(embedding.device, rows, embedding.shape[1])
        spread = (hidden[:1] @ embedding.T).float().std()
        return hidden * (_LOGIT_SPREAD / spread)

    def _inputs(self, device: torch.device, rows: int, width: int, format: RowFormat) -> Rows:
        plain = self._noise(device, rows, width)
        return plain if format == "plain" else in_fp8(plain)

    def _noise(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(device, self._workload.dtype)

    def _weights(self, device: torch.device, *shape: int) -> Tensor:
        return (torch.rand(shape, generator=self._generator) + 0.5).to(device)

    def _compare(self, found: Iterable[Rows], expected: Iterable[Rows]) -> None:
        for own, reference in zip(found, expected, strict=True):
            if isinstance(own, Tensor):
                require_agreement(own, widened(reference), self._tolerance)
                continue
            require_agreement(widened(own), widened(reference), _ROUNDED_TOLERANCE)
            if own.plain is not None:
                require_agreement(own.plain, widened(reference), self._tolerance)


def _spans(rows: int, context: int, count: int) -> list[SyntheticSpan]:
    """A canvas after its context, causal rows in a sliding window, and padding."""
    causal = rows // 3
    padding = [SyntheticSpan(0, 0, False)] * (count - 2)
    return [SyntheticSpan(context, rows - causal, True), SyntheticSpan(_WINDOW + 2, causal, False, _WINDOW), *padding]


def _require_draws(is_wrong: Tensor) -> None:
    if is_wrong.sum() > 1:  # One may be a near tie, or have its top_p at the very edge of a token.
        raise Disagreement("it draws other tokens than its reference")
