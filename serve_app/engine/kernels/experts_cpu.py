"""The experts' products on a CPU: one batched product for each few experts, with their rows padded to one count."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.norms import gated_gelu

_WIDENED_BYTES = 2**20  # of one group's weights: what a core's cache holds
_PLAIN_GROUP = 16  # experts, when their weights need no conversion
_FREE_PADDING = 48  # rows that cost less than another product's overhead

Group = tuple[range, int]  # experts, and the rows that each is padded to


class BatchedExperts(Experts):
    name = "torch (batched products)"

    def apply(self, rows: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        counts = torch.bincount(topk_ids.flatten(), minlength=len(down.values))
        weights = gate_up.values
        size = _PLAIN_GROUP if weights.dtype == rows.dtype else max(1, _WIDENED_BYTES // (4 * weights[0].numel()))
        groups = list(_groups(counts.tolist(), range(len(counts)), size))
        slots, slot_count = _slots(topk_ids.flatten(), counts, groups)
        sources = torch.zeros(slot_count, dtype=torch.long)
        sources[slots] = torch.arange(len(rows)).repeat_interleave(topk_ids.shape[1])
        inner = gated_gelu(_product(rows.index_select(0, sources), gate_up, groups))
        outputs = _product(inner, down, groups)
        weights = topk_weights.to(rows.dtype)
        return embedding_bag(slots.view_as(topk_ids), outputs, mode="sum", per_sample_weights=weights)[:, None]


def _groups(counts: list[int], members: range, size: int) -> Iterator[Group]:
    """Halves the experts until each group is small, and so even that padding wastes little."""
    own = counts[members.start : members.stop]
    if len(members) > size or max(own) * len(own) > 1.25 * sum(own) + _FREE_PADDING:
        yield from _groups(counts, members[: len(members) // 2], size)
        yield from _groups(counts, members[len(members) // 2 :], size)
    elif any(own):
        yield members, max(own)


def _slots(topk_ids: Tensor, counts: Tensor, groups: list[Group]) -> tuple[Tensor, int]:
    """Where each choice sits among the groups' padded rows, and how many such rows there are."""
    starts, end = [0] * len(counts), 0
    for members, height in groups:
        for expert in members:
            starts[expert], end = end, end + height
    by_expert, order = topk_ids.sort()
    shift = torch.tensor(starts) - (counts.cumsum(0) - counts)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) + shift[by_expert]), end


def _product(inputs: Tensor, matrix: Matrix, groups: list[Group]) -> Tensor:
    weights = matrix.values.mT  # [experts, in, out], which is how a CPU's experts lie in memory
    outputs = inputs.new_empty(len(inputs), weights.shape[2])
    widened: dict[int, Tensor] = {}  # One buffer, reused, stays in the cache between conversion and product.
    sizes = [len(members) * height for members, height in groups]
    for (members, height), left, out in zip(groups, inputs.split(sizes), outputs.split(sizes), strict=True):
        count, right = len(members), weights[members.start : members.stop]
        if right.dtype != inputs.dtype:
            right = (
                widened[count].copy_(right) if count in widened else widened.setdefault(count, right.to(inputs.dtype))
            )
        out = torch.bmm(left.view(count, height, -1), right, out=out.view(count, height, -1))
        if matrix.scales is not None:
            out *= matrix.scales[members.start : members.stop].mT
    return outputs
