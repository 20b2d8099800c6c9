"""The Muon optimiser, with which the demo learns much sooner than with AdamW alone."""

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
_EPSILON = 1e-7
_NEWTON_SCHULZ_STEPS = 5
# The coefficients of the odd polynomial that each step applies to the singular values, which drives them towards 1.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised. torch's own works in bf16, which is slow on most CPUs, and only on 2-D weights."""

    def __init__(self, matrices: list[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalised(weight.grad.lerp(momentum, _MOMENTUM))
            weight.mul_(1 - _WEIGHT_DECAY * group["lr"])
            weight.sub_(update, alpha=group["lr"])


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[-2] > matrix.shape[-1]:
        return _orthogonalised(matrix.mT).mT  # A wide matrix has the smaller Gram matrix.
    matrix = matrix / (matrix.norm(dim=(-2, -1), keepdim=True) + _EPSILON)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.mT
        matrix = _LINEAR * matrix + (_QUINTIC * gram @ gram + _CUBIC * gram) @ matrix
    return matrix
