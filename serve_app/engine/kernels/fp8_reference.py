"""What FP8 tensor cores should give. One large input can decide a sum, so a fair reference rounds its inputs too."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.engine.kernels.norms import gated_gelu
from serve_app.engine.kernels.rows import INPUT_GROUP, Rows, in_fp8, widened

_NEAR_TIE = 2e-3  # Tensor cores sum FP8 products in fewer bits than float32 has.


def fp8_product(rows: Rows, matrix: Matrix) -> Tensor:
    return widened(rows).float() @ matrix.decoded(torch.float32).T


def fp8_experts(
    rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix
) -> tuple[Tensor, Tensor]:
    """[rows, hidden] in float32, and how far that moves if every near tie between the products rounds the other way."""
    inputs = widened(rows).float()
    total = torch.zeros_like(inputs)
    slack = torch.zeros_like(inputs)
    for expert in topk_ids.unique().tolist():
        row, rank = torch.where(topk_ids == expert)
        inner = gated_gelu(fp8_product(inputs[row], gate_up[expert]))
        weights = down[expert].decoded(torch.float32).T
        shares = topk_weights[row, rank, None]
        if down.format == "fp8":
            group = INPUT_GROUP if gate_up.format == "fp8" else inner.shape[1]
            inner, ties = _rounded_in_groups(inner, group)
            slack.index_add_(0, row, ties @ weights * shares)
        total.index_add_(0, row, inner @ weights * shares)
    return total, slack


def _rounded_in_groups(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """And for each number that is near a tie, the step between its two neighbours."""
    count, width = rows.shape
    groups = pad(rows, (0, -width % group)).view(-1, group)
    scales = in_fp8(groups).scales

    def rounded(nudge: float) -> Tensor:
        values = (groups * ((1 + nudge) / scales)).to(FP8)
        return (values.float() * scales).view(count, -1)[:, :width]

    return rounded(0), rounded(_NEAR_TIE) - rounded(-_NEAR_TIE)
