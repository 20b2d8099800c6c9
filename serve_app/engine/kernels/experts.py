"""Routing, and the experts' products."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.norms import gated_gelu
from serve_app.engine.kernels.rows import RowFormat, Rows, unrounded

_UNPACKED_AT_ONCE = 16  # experts. A whole layer's would need another 2 GiB, which a 24 GB card does not have.


class Experts:
    """One product for each expert: the reference, and 10 to 30 times slower than a grouped product on a GPU."""

    name = "torch (one expert at a time)"
    capturable = False
    rounds_to_fp4 = False

    def input_format(self, matrix: Matrix) -> RowFormat:
        return "plain"

    def parts(self, top_k: int) -> int:
        """Of each row that `apply` gives."""
        return 1

    def route(self, scores: Tensor, expert_scales: Tensor, top_k: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From the router's scores [rows, experts] to `topk_ids` and `topk_weights`, each [rows, top_k].

        A row of padding has a negative position. A backend may give it the id -1, so that it costs nothing.
        """
        best, topk_ids = scores.topk(top_k, dim=-1)
        # A softmax over the chosen experts equals one over all of them, renormalised.
        return topk_ids, best.softmax(dim=-1, dtype=torch.float32) * expert_scales[topk_ids]

    def apply(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        """[rows, parts, hidden], whose parts add up to the weighted sum of each row's experts."""
        rows = unrounded(rows)
        total = torch.zeros_like(rows, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            row, rank = torch.where(topk_ids == expert)
            inner = gated_gelu(rows[row] @ gate_up[expert].decoded(rows.dtype).T)
            total.index_add_(0, row, inner @ down[expert].decoded(rows.dtype).T * topk_weights[row, rank, None])
        return total.to(rows.dtype)[:, None]

    def apply_share(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        """[rows, 1, hidden], for one rank. An id that the matrices do not have is another rank's, and adds nothing."""
        rows = unrounded(rows)
        total = torch.zeros_like(rows, dtype=torch.float32)
        row, choice = torch.where((topk_ids >= 0) & (topk_ids < len(down.values)))
        if len(row):
            parts = self.apply(rows[row], topk_ids[row, choice, None], topk_weights[row, choice, None], gate_up, down)
            total.index_add_(0, row, parts[:, 0].float())
        return total.to(rows.dtype)[:, None]


class GroupedMmExperts(Experts):
    """For a GPU where Triton cannot run. Quantised weights are widened for each product."""

    name = "torch (grouped_mm)"

    def parts(self, top_k: int) -> int:
        return top_k

    def apply(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        rows = unrounded(rows)
        by_expert, order = topk_ids.flatten().sort()
        experts = torch.arange(len(down.values), device=rows.device, dtype=by_expert.dtype)
        ends = torch.searchsorted(by_expert, experts, right=True, out_int32=True)

        def multiply(inputs: Tensor, matrix: Matrix) -> Tensor:
            outputs = grouped_mm(inputs, _widened(matrix, rows.dtype).mT, offs=ends)
            if matrix.scales is not None:
                outputs.mul_(matrix.scales[by_expert, :, 0])
            return outputs

        top_k = topk_ids.shape[1]
        inner = gated_gelu(multiply(rows[order // top_k], gate_up))
        outputs = multiply(inner, down)
        unsorted = outputs.new_empty(outputs.shape).index_copy_(0, order, outputs)
        return unsorted.view(*topk_ids.shape, -1).mul_(topk_weights[..., None])


def _widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if not matrix.packed:
        return matrix.unscaled(dtype)
    widened = matrix.values.new_empty(matrix.shape, dtype=dtype)
    for start in range(0, len(widened), _UNPACKED_AT_ONCE):
        widened[start : start + _UNPACKED_AT_ONCE] = matrix[start : start + _UNPACKED_AT_ONCE].unscaled(dtype)
    return widened
