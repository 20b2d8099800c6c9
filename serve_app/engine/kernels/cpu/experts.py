"""The experts' products on a CPU: one batched product for each few experts, with their rows padded to one count."""

from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from serve_app.engine.kernels.cpu.products import SLICE_ELEMENTS, product
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.norms import gated_gelu
from serve_app.engine.kernels.rows import Rows, unrounded

_WIDENED_BYTES = 2**21  # of one group's weights: about what the cores' own caches hold
_PLAIN_GROUP = 16  # experts, when their weights need no conversion
_ROW_MULTIPLE = 4  # BLAS takes longer over 23 rows than over 24.
_FREE_PADDING = 16  # rows that cost less than another product's overhead
_MOST_PADDED = 1.25  # a group's rows with their padding, over those without

Group = tuple[range, int]  # experts, and the rows that each is padded to


class BatchedExperts(Experts):
    name = "torch (batched products)"

    def apply(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        rows = unrounded(rows)
        choices = topk_ids.flatten().numpy()  # numpy takes a fraction of torch's time over so few integers.
        counts = np.bincount(choices, minlength=len(down.values))
        groups = list(_groups(counts.tolist(), range(len(counts)), _largest_group(gate_up, rows.dtype)))
        slots, sources = map(torch.from_numpy, _slots(choices, counts, groups, top_k=topk_ids.shape[1]))
        inner = gated_gelu(_product(rows.index_select(0, sources), gate_up, groups))
        outputs = _product(inner, down, groups)
        weights = topk_weights.to(rows.dtype)
        return embedding_bag(slots.view_as(topk_ids), outputs, mode="sum", per_sample_weights=weights)[:, None]


def _largest_group(matrix: Matrix, dtype: torch.dtype) -> int:
    if matrix.values.dtype == dtype:
        return _PLAIN_GROUP
    expert_bytes = torch.float32.itemsize * prod(matrix.shape[1:])
    return max(1, _WIDENED_BYTES // expert_bytes)


def _groups(counts: list[int], members: range, size: int) -> Iterator[Group]:
    """Halves the experts until each group is small, and so even that padding wastes little."""
    own = counts[members.start : members.stop]
    is_mostly_idle = 0 < sum(own) < len(own)  # as for one causal token. An idle expert's weights are read too.
    height = max(own)
    is_uneven = height * len(own) > _MOST_PADDED * sum(own) + _FREE_PADDING
    if len(members) > size or is_mostly_idle or is_uneven:
        yield from _groups(counts, members[: len(members) // 2], size)
        yield from _groups(counts, members[len(members) // 2 :], size)
    elif height:
        if height > _ROW_MULTIPLE:
            height += -height % _ROW_MULTIPLE
        yield members, height


def _slots(choices: np.ndarray, counts: np.ndarray, groups: list[Group], top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each choice sits among the groups' padded rows, and which input row each of those holds."""
    heights = np.zeros_like(counts)
    for members, height in groups:
        heights[members.start : members.stop] = height
    order = choices.astype(np.int16).argsort(kind="stable")
    padding_before = (heights - counts).cumsum() - (heights - counts)
    slots = np.empty_like(order)
    sources = np.zeros(heights.sum(), np.int64)
    slots[order] = np.arange(len(order)) + padding_before[choices[order]]
    sources[slots] = np.arange(len(order)) // top_k
    return slots, sources


def _product(inputs: Tensor, matrix: Matrix, groups: list[Group]) -> Tensor:
    sizes = [len(members) * height for members, height in groups]
    lefts = [
        left.view(len(members), height, -1) for (members, height), left in zip(groups, inputs.split(sizes), strict=True)
    ]
    is_large = prod(matrix.shape[1:]) > SLICE_ELEMENTS
    if matrix.format != "plain" and not is_large and {height for _, height in groups} == {1}:
        # For one token, copying a few small experts together costs less than a product for each.
        reached = torch.tensor([expert for members, _ in groups for expert in members])
        return product(inputs[:, None], matrix.map(lambda each: each.mT.index_select(0, reached).mT))[:, 0]
    if matrix.format != "plain" or (is_large and matrix.values.dtype != inputs.dtype):
        parts = (
            product(left, matrix[members.start : members.stop])
            for left, (members, _) in zip(lefts, groups, strict=True)
        )
        return torch.cat([part.flatten(0, 1) for part in parts])
    weights = matrix.values.mT  # [experts, in, out], which is how a CPU's experts lie in memory
    outputs = inputs.new_empty(len(inputs), weights.shape[2])
    # Views are made beforehand, since each product pushes the interpreter out of the cache and slows it down.
    operands = [
        (left, weights[members.start : members.stop], out.view(len(members), height, -1))
        for (members, height), left, out in zip(groups, lefts, outputs.split(sizes), strict=True)
    ]
    if weights.dtype == inputs.dtype:
        for left, right, out in operands:
            torch.bmm(left, right, out=out)
        return outputs
    # One buffer, reused, stays in the cache between the conversion and the product.
    counts = {len(members) for members, _ in groups}
    buffer = inputs.new_empty(max(counts, default=0), *weights.shape[1:])
    widened = {count: buffer[:count] for count in counts}
    for left, right, out in operands:
        torch.bmm(left, widened[len(left)].copy_(right), out=out)
    return outputs
