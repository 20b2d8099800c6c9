"""The sampler's arithmetic, as pure tensor functions. `probs` are probabilities scaled so that a row's best is 1."""

import torch
from torch import Tensor

from serve_app.blocks import Sampling

_LOWEST = -60.0  # Lower logits add nothing to a sum, and their denormal exponentials are slow on a CPU.
_NUCLEUS_CANDIDATES = 1024


def weigh(products: Tensor, softcap: float, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From the head's raw products [rows, vocabulary], which it may overwrite.

    Returns the probs, and for each row their sum, the entropy and the best token.
    """
    capped = products.float().div_(softcap).tanh_()
    peak, best = _peak(capped)
    logits = capped.sub_(peak).mul_(softcap / temperature).clamp_(min=_LOWEST)
    probs = logits.exp()
    total = probs.sum(dim=-1)
    return probs, total, total.log() - logits.mul_(probs).sum(dim=-1) / total, best


def shape_probs(probs: Tensor, sampling: Sampling) -> Tensor:
    """Apply a request's temperature, top_k and top_p. They shape only the draw."""
    if sampling.temperature != 1:
        probs = probs.log().div_(max(sampling.temperature, 1e-6)).clamp_(min=_LOWEST).exp_()
    if sampling.top_k == 0 and sampling.top_p == 1:
        return probs
    likeliest = probs.topk(min(sampling.top_k or _NUCLEUS_CANDIDATES, probs.shape[1]), dim=-1).values
    mass = (likeliest if sampling.top_k else probs).sum(dim=-1, keepdim=True)
    needed = (likeliest.cumsum(dim=-1) < sampling.top_p * mass).sum(dim=-1, keepdim=True)
    floor = likeliest.gather(1, needed.clamp(max=likeliest.shape[1] - 1))
    if not sampling.top_k:  # A row so flat that the candidates do not reach top_p is left whole.
        floor = floor * (needed < likeliest.shape[1])
    return probs * (probs >= floor)


def draw(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each row's distribution at a number in [0, 1): first among groups of tokens, then within one."""
    groups = _grouped(probs)
    group, left = _invert(groups.sum(dim=-1), uniforms)
    within, _ = _invert(groups[torch.arange(len(probs), device=probs.device), group], left)
    return group * groups.shape[2] + within


def accept(entropy: Tensor, bound: float) -> Tensor:
    """The surest positions [canvas], for as long as the entropies before each sum to at most `bound`."""
    rising, order = entropy.sort()
    return torch.empty_like(order, dtype=torch.bool).scatter_(0, order, rising.cumsum(0) - rising <= bound)


def _invert(probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each number falls in, and how far into it."""
    ends = probs.double().cumsum(dim=-1)
    target = uniforms[:, None].double().clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = (ends <= target).sum(dim=-1, keepdim=True).clamp_(max=probs.shape[1] - 1)
    return index[:, 0], (1 - (ends.gather(1, index) - target) / probs.gather(1, index))[:, 0]


def _peak(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest value [rows, 1] and its index. On a CPU amax is many times faster than argmax."""
    groups = _grouped(logits)
    peak, group = groups.amax(dim=-1).max(dim=-1, keepdim=True)
    within = groups.gather(1, group[:, :, None].expand(-1, 1, groups.shape[2])).argmax(dim=-1)
    return peak, (group * groups.shape[2] + within)[:, 0]


def _grouped(rows: Tensor) -> Tensor:
    width = rows.shape[1]
    return rows.unflatten(1, (-1, max(size for size in range(1, 257) if width % size == 0)))
