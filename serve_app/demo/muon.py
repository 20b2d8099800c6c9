"""The Muon optimiser, with which the demo learns much sooner than with AdamW alone."""

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised. torch's own works in bf16, which is slow on most CPUs, and only on 2-D weights."""

    def __init__(self, matrices: list[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
            tall = weight.shape[-2] > weight.shape[-1]
            update = weight.grad.lerp(momentum, 0.9)
            update = update.mT if tall else update
            update = update / (update.norm(dim=(-2, -1), keepdim=True) + 1e-7)
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.mT
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            weight.mul_(1 - 0.1 * group["lr"]).sub_(update.mT if tall else update, alpha=group["lr"])
