"""What FP4 tensor cores give: the experts' inputs are rounded to NVFP4 too, under scales calibrated for each expert."""

import torch
from torch import Tensor

from serve_app.checkpoints.formats import E2M1_MAGNITUDES, NVFP4_GROUP
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.matrix import FP8, FP8_MAX, SMALLEST_SCALE, Matrix
from serve_app.engine.kernels.norms import gated_gelu
from serve_app.engine.kernels.rows import Rows, unrounded


class Fp4Experts(Experts):
    """The reference. It gives a CPU the same rounding, and none of the speed."""

    name = "torch (inputs rounded to FP4)"
    rounds_to_fp4 = True

    def apply(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        rows = unrounded(rows)
        total = torch.zeros_like(rows, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            row, rank = torch.where(topk_ids == expert)
            inner = gated_gelu(_product(rows[row], gate_up[expert])).to(rows.dtype)
            total.index_add_(0, row, _product(inner, down[expert]) * topk_weights[row, rank, None])
        return total.to(rows.dtype)[:, None]


def rounded_to_fp4(rows: Tensor, calibrated_scale: Tensor) -> Tensor:
    """In float32. Each group of 16 gets a scale of its own in e4m3, and what is beyond the calibration is clipped."""
    groups = (rows.float() / calibrated_scale).unflatten(-1, (-1, NVFP4_GROUP))
    levels = torch.tensor(E2M1_MAGNITUDES, device=rows.device)
    scales = (groups.abs().amax(dim=-1, keepdim=True) / levels[-1]).clamp(max=FP8_MAX).to(FP8).float()
    wanted = (groups.abs() / scales.clamp(min=SMALLEST_SCALE)).contiguous()
    midpoints = (levels[:-1] + levels[1:]) / 2
    below, above = (torch.bucketize(wanted, midpoints, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above)  # A tie goes to the even code.
    return (levels[codes] * groups.sign() * scales).flatten(-2) * calibrated_scale


def _product(rows: Tensor, matrix: Matrix) -> Tensor:
    if matrix.input_scales is not None:
        rows = rounded_to_fp4(rows, matrix.input_scales)
    return rows.float() @ matrix.decoded(torch.float32).T
