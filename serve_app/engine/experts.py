"""The experts' products in plain torch. Each takes rows [rows, hidden], and experts and shares [rows, top_k]."""

from collections.abc import Iterator

import torch
from torch import Tensor

from serve_app.engine import fp8
from serve_app.engine.layers import gated
from serve_app.engine.weights import ExpertMatrix, Experts

_GROUP_BYTES = 4 * 2**20  # of widened weights: what stays in a CPU's cache until it is multiplied


def one_by_one(rows: Tensor, chosen: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """The plain twin of every faster product."""
    total = torch.zeros_like(rows, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        row, rank = torch.where(chosen == expert)
        gate_up, down = (_widened(matrix, expert, rows.dtype) for matrix in (experts.gate_up, experts.down))
        total.index_add_(0, row, gated(rows[row] @ gate_up.T) @ down.T * shares[row, rank, None])
    return total.to(rows.dtype)


def in_groups(rows: Tensor, chosen: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """For a CPU: one batched product for each group of about equally busy experts, so that padding stays small."""
    counts = torch.bincount(chosen.flatten(), minlength=len(experts.down.values))
    groups = list(_groups(counts.tolist(), max(2, _GROUP_BYTES // (4 * experts.gate_up.values[0].numel()))))
    slots, slot_count = _slots(chosen.flatten(), counts, groups)
    sources = torch.zeros(slot_count, dtype=torch.long)
    sources[slots] = torch.arange(len(rows)).repeat_interleave(chosen.shape[1])
    padded = rows.index_select(0, sources)
    for (members, height), inputs in zip(groups, padded.split([len(m) * h for m, h in groups]), strict=True):
        inputs = inputs.view(len(members), height, -1)
        inner = gated(inputs @ _stacked(experts.gate_up, members, rows.dtype).mT)
        torch.bmm(inner, _stacked(experts.down, members, rows.dtype).mT, out=inputs)
    slots = slots.view_as(chosen)
    return torch.nn.functional.embedding_bag(slots, padded, mode="sum", per_sample_weights=shares.to(rows.dtype))


Group = tuple[list[int], int]  # experts, and the rows that each is padded to


def _groups(counts: list[int], size: int) -> Iterator[Group]:
    busiest = sorted((expert for expert, count in enumerate(counts) if count), key=lambda expert: -counts[expert])
    while busiest:
        height = counts[busiest[0]]
        members = [expert for expert in busiest[:size] if counts[expert] + 8 >= 0.75 * height]
        yield members, height
        del busiest[: len(members)]


def _slots(chosen: Tensor, counts: Tensor, groups: list[Group]) -> tuple[Tensor, int]:
    """Where each choice sits among the groups' padded rows, and how many such rows there are."""
    starts, end = [0] * len(counts), 0
    for members, height in groups:
        for expert in members:
            starts[expert], end = end, end + height
    by_expert, order = chosen.sort()
    shift = torch.tensor(starts) - (counts.cumsum(0) - counts)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) + shift[by_expert]), end


def _stacked(matrix: ExpertMatrix, members: list[int], dtype: torch.dtype) -> Tensor:
    index = torch.tensor(members)
    values = matrix.values.index_select(0, index)
    return values.to(dtype) if matrix.scales is None else fp8.dequantize(values, matrix.scales[index], dtype)


def _widened(matrix: ExpertMatrix, expert: int, dtype: torch.dtype) -> Tensor:
    values = matrix.values[expert]
    return values.to(dtype) if matrix.scales is None else fp8.dequantize(values, matrix.scales[expert], dtype)
