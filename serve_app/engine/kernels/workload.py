"""A model as the kernels see it, and random inputs of its shapes, for checking and timing them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import RowFormat


@dataclass(frozen=True)
class AttentionWork:
    device: torch.device
    heads: int
    kv_heads: int
    head_dim: int
    key_dim: int
    page_size: int
    window: int | None
    page_stride: int  # A page holds other layers too, and the kernels are compiled for its size.


@dataclass(frozen=True)
class RowFormats:
    """Each way in which a pass has its rows written, which is the way that the next product takes them."""

    attended: set[tuple[int, RowFormat]]  # by the width of a head
    normed: set[RowFormat]
    gated: set[tuple[int, RowFormat]]  # by the width of an MLP
    after_attention: set[tuple[RowFormat, ...]]
    after_feedforward: set[RowFormat]


@dataclass(frozen=True)
class Workload:
    dtype: torch.dtype
    canvas_length: int
    embedding: Tensor
    vocabulary_size: int
    softcap: float
    attention: list[AttentionWork]  # one for each kind of layer, on each device
    dense: list[Matrix]  # of every layer
    experts: list[tuple[Matrix, Matrix]]  # every layer's gate_up and down
    top_k: int
    expert_count: int  # that the router chooses from
    is_one_share: bool  # of a model that several ranks share. The embedding and the experts are then this rank's.
    lora: list[LowRank]  # one for each kind of matrix
    most_spans: int  # in a pass
    row_formats: Callable[[Backends], RowFormats]

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(each.device for each in self.attention))

    @property
    def head(self) -> Tensor:
        """Numbers for every token, since the samplers are compiled for the whole vocabulary. A share's are narrower."""
        width = self.embedding.numel() // self.vocabulary_size
        return self.embedding.flatten()[: self.vocabulary_size * width].view(-1, width)

    @property
    def dense_kinds(self) -> list[Matrix]:
        by_kind = {(matrix.format, kind_of(matrix)): matrix for matrix in self.dense}
        return list(by_kind.values())

    @property
    def expert_kinds(self) -> list[tuple[Matrix, Matrix]]:
        by_kind = {}
        for gate_up, down in self.experts:
            by_kind[gate_up.format, kind_of(gate_up), down.format, kind_of(down)] = gate_up, down
        return list(by_kind.values())


def kind_of(matrix: Matrix) -> tuple[tuple[torch.device, torch.dtype, torch.Size], ...]:
    """Matrices of one kind run the same compiled kernel."""
    return tuple((each.device, each.dtype, each.shape) for each in matrix.tensors)


@dataclass(frozen=True)
class SyntheticSpan:
    context: int  # tokens before it
    rows: int
    is_canvas: bool
    window: int | None = None


def synthetic_metadata(spans: list[SyntheticSpan], page_size: int, device: torch.device) -> AttentionMetadata:
    """Each span has pages of its own, out of order. The cache needs as many as there are `page_ids`."""
    table_lengths = [-(-(span.context + span.rows) // page_size) for span in spans]
    page_ids = torch.arange(sum(table_lengths)).flip(0)
    offsets = list(accumulate(table_lengths[:-1], initial=0))
    slots = []
    key_starts = []
    key_stops = []
    for span, offset in zip(spans, offsets, strict=True):
        positions = torch.arange(span.rows) + span.context
        slots.append(page_ids[offset + positions // page_size] * page_size + positions % page_size)
        first = positions
        last = positions
        if span.is_canvas:  # Its rows all see each other, and have the window of the first.
            first = torch.full_like(positions, span.context)
            last = torch.full_like(positions, span.context + span.rows - 1)
        if span.window:
            key_starts.append((first - span.window + 1).clamp(min=0))
        else:
            key_starts.append(torch.zeros_like(first))
        key_stops.append(last + 1)
    lengths = torch.tensor([span.rows for span in spans])
    by_row = map(torch.cat, (slots, key_starts, key_stops))
    fields = *by_row, lengths.cumsum(0) - lengths, lengths, torch.tensor(offsets), page_ids
    return AttentionMetadata(*(each.to(device, torch.int32) for each in fields))
