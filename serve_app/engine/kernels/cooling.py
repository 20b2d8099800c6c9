"""The temperature that follows the entropy: a canvas cools as the positions that are still open grow surer."""

import torch
from torch import Tensor

FIRST_TEMPERATURE = 0.8
COLDEST = 0.5
_LEAST_ENTROPY = 1e-8  # of a first step, which later ones are divided by


def cool(
    entropy: Tensor, was_accepted: Tensor, last: Tensor, canvas_starts: Tensor, canvas_stops: Tensor, max_width: int
) -> Tensor:
    """[rows, 2]: for each row, its canvas's mean entropy at the first step, and its temperature for this one.

    `entropy` is of this step's logits, before any temperature. `last` is the last step's result, or zeros.
    """
    others = canvas_starts[:, None] + torch.arange(max_width, device=entropy.device)  # [rows, max_width]
    is_in_canvas = others < canvas_stops[:, None]
    others = others.clamp(max=len(entropy) - 1)
    is_open = is_in_canvas & ~was_accepted[others]
    counted = torch.where(is_open.any(dim=1, keepdim=True), is_open, is_in_canvas)
    mean = torch.where(counted, entropy[others], 0).sum(dim=1).clamp(min=0) / counted.sum(dim=1).clamp(min=1)

    first_entropy, last_temperature = last.unbind(1)
    is_first = first_entropy == 0
    first_entropy = torch.where(is_first, mean.clamp(min=_LEAST_ENTROPY), first_entropy)
    wanted = COLDEST + (FIRST_TEMPERATURE - COLDEST) * (mean / first_entropy).sqrt()
    temperature = torch.where(is_first, FIRST_TEMPERATURE, torch.minimum(last_temperature, wanted))
    return torch.stack([first_entropy, temperature], dim=1)
