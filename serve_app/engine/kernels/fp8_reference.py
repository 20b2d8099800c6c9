"""What FP8 tensor cores should give. One large input can decide a sum, so a fair reference rounds its inputs too."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.norms import gated_gelu
from serve_app.engine.kernels.rows import INPUT_GROUP, Rows, in_fp8, widened


def fp8_product(rows: Rows, matrix: Matrix) -> Tensor:
    return widened(rows).float() @ matrix.decoded(torch.float32).T


def fp8_experts(rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
    """[rows, hidden] in float32"""
    inputs = widened(rows).float()
    total = torch.zeros_like(inputs)
    for expert in topk_ids.unique().tolist():
        row, rank = torch.where(topk_ids == expert)
        inner = gated_gelu(fp8_product(inputs[row], gate_up[expert]))
        if down.format == "fp8":
            inner = _rounded_in_groups(inner, INPUT_GROUP if gate_up.format == "fp8" else inner.shape[1])
        total.index_add_(0, row, fp8_product(inner, down[expert]) * topk_weights[row, rank, None])
    return total


def _rounded_in_groups(rows: Tensor, group: int) -> Tensor:
    count, width = rows.shape
    groups = pad(rows, (0, -width % group)).view(-1, group)
    return widened(in_fp8(groups)).view(count, -1)[:, :width]
