"""Compare a backend with its reference, on the loaded weights and random activations."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import Attention, AttentionMetadata, LayerCache
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.lora import Lora, LowRank
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.sampler import Sampler, SamplingMetadata, shape_rows, weigh

_FP8_TOLERANCE = 0.15  # Rounding an expert's inputs to e4m3 twice moves its output by about 5%.
_DRAW_TOLERANCE = 1e-3
_EPS = 1e-6


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    """One sample of each kind of work that the kernels will get, on each device that does it."""

    dtype: torch.dtype
    canvas_length: int
    embedding: Tensor
    softcap: float
    attention: list[tuple[torch.device, int, int, int, int]]  # device, heads, kv_heads, head_dim, page_size
    dense: list[Matrix]
    experts: list[tuple[Matrix, Matrix]]  # gate_up and down
    top_k: int
    lora: list[LowRank]

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(device for device, *_ in self.attention))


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
        self._row_counts = [3, min(width, 24)] if on_cpu else [3, width, 4 * width + 1, 1]

    def attention(self, backend: Attention) -> None:
        for device, heads, kv_heads, head_dim, page_size in self._workload.attention:
            for rows in self._row_counts:
                metadata = _ragged_spans(rows, page_size, device)
                pages = self._noise(device, 2, len(metadata.page_ids), page_size, kv_heads, head_dim)
                qkv = self._noise(device, rows, heads + 2 * kv_heads, head_dim)
                angles = self._noise(device, rows, head_dim // 2).float()
                operands = (
                    self._weights(device, 2, head_dim) * head_dim**-0.25,
                    torch.stack([angles.cos(), angles.sin()], 1),
                )
                results = []
                for each in (backend, Attention()):
                    cache = LayerCache(*pages.clone())
                    queries = each.rotate_and_cache(qkv, *operands, cache, metadata, heads, _EPS)
                    results.append([each.attend(queries, cache, metadata), cache.keys, cache.values])
                self._compare(results[0], results[1])

    def experts(self, backend: Experts, rounds_to_fp8: bool = False) -> None:
        reference, top_k = Experts(), self._workload.top_k
        for gate_up, down in self._workload.experts:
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
        for matrix in self._workload.dense:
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

    def norms(self, backend: Norms) -> None:
        rows, width = self._row_counts[1], self._workload.embedding.shape[1]
        for device in self._workload.devices:
            hidden, added, dense = (self._noise(device, rows, width) for _ in range(3))
            one, three = self._weights(device, width), self._weights(device, 3, width)
            routed, is_canvas = self._noise(device, rows, 2, width), torch.arange(rows, device=device).int() % 2
            feedforward = hidden, dense, routed, three, self._weights(device, 2), is_canvas, one, _EPS
            results = []
            for each in (backend, Norms()):
                stream, normed = each.after_attention(hidden, added, one, three, _EPS)
                single = each.rms_norm(hidden, one, _EPS), each.gated_gelu(routed.flatten(1))
                results.append([stream, *normed, *single, *each.after_feedforward(*feedforward)])
            self._compare(results[0], results[1])

    def sampler(self, backend: Sampler) -> None:
        embedding, softcap = self._workload.embedding, self._workload.softcap
        settings = [(1, 0, 1), (0, 0, 1), (0.5, 0, 1), (1, 3, 1), (1, 0, 0.5), (1.5, 5, 0.9)] * 3
        temperatures, top_k, top_p = torch.tensor(settings, device=embedding.device).T.contiguous()
        uniforms = torch.rand(len(settings), generator=self._generator).to(embedding.device)
        sampling = SamplingMetadata(torch.full_like(top_p, 0.6), uniforms, temperatures, top_k.int(), top_p)
        hidden = self._noise(embedding.device, len(settings), embedding.shape[1])
        hidden *= 1.5 / (hidden[:1] @ embedding.T).float().std()  # so that many tokens matter, but not all
        (found, conditioning), (expected, wanted) = (
            each.sample(hidden, embedding, softcap, sampling) for each in (backend, Sampler())
        )
        self._compare([found[1], found[3], conditioning], [expected[1], expected[3], wanted])
        # Rounding may tip a draw to a neighbouring token, so it is judged by where that lies in the distribution.
        probs = weigh(hidden @ embedding.T, softcap, sampling.scheduled_temperatures)[0]
        shaped, (best, drawn) = shape_rows(probs, sampling).double(), found[[0, 2], :, None].long()
        ends, widths = (each.gather(1, drawn)[:, 0] / shaped.sum(dim=1) for each in (shaped.cumsum(dim=1), shaped))
        on_target = (ends - widths / 2 - uniforms).abs() <= widths / 2 + _DRAW_TOLERANCE
        is_right = torch.where(temperatures > 0, on_target, (drawn == best)[:, 0]) & (
            probs.gather(1, best)[:, 0] > 0.99
        )
        if (~is_right).sum() > 1:  # One may have its top_p at the very edge of a token.
            raise Disagreement("it draws other tokens than its reference")

    def _noise(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(device, self._workload.dtype)

    def _weights(self, device: torch.device, *shape: int) -> Tensor:
        return (torch.rand(shape, generator=self._generator) + 0.5).to(device)

    def _compare(self, found: Iterable[Tensor], expected: Iterable[Tensor], rounds_to_fp8: bool = False) -> None:
        for pair in zip(found, expected, strict=True):
            require_agreement(*pair, _FP8_TOLERANCE if rounds_to_fp8 else self._tolerance)


def _ragged_spans(rows: int, page_size: int, device: torch.device) -> AttentionMetadata:
    """A canvas after a context long enough to be split, and causal rows in a sliding window, on pages out of order."""
    context, window, causal = 300, 21, rows // 3
    canvas = rows - causal
    positions = torch.cat([torch.arange(canvas) + context, torch.arange(causal) + window + 2])
    key_starts = torch.cat([torch.zeros(canvas), positions[canvas:] - window + 1])
    key_stops = torch.cat([torch.full((canvas,), context + canvas), positions[canvas:] + 1])
    table_length = (context + rows) // page_size + 1
    page_ids = torch.arange(2 * table_length).flip(0)
    offsets = torch.tensor([0, table_length])
    pages = page_ids[offsets.repeat_interleave(torch.tensor([canvas, causal])) + positions // page_size]
    spans = torch.tensor([0, canvas]), torch.tensor([canvas, causal]), offsets
    fields = pages * page_size + positions % page_size, key_starts, key_stops, *spans, page_ids
    return AttentionMetadata(*(each.to(device, torch.int32) for each in fields))
