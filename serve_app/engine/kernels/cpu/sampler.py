"""The sampler on a CPU: one pass over the vocabulary, a tile at a time, with an online softmax as in flash attention.

A tile's logits are made, weighed and multiplied by the same rows of the embedding while both are still in the cache.
Only each group's peak and sum are kept. The two groups that hold a row's best and drawn token are then computed again.
"""

import math

import torch
from torch import Tensor

from serve_app.engine.kernels.sampler import LOWEST_TEMPERATURE, Sampler, SamplingMetadata, invert

_TILE = 1024  # tokens
_GROUP = 16  # tokens
_ROWS = 256
_LOWEST_LOGIT = -80.0  # in bits. Lower ones add nothing to a sum, and denormal numbers are slow.


class TiledSampler(Sampler):
    name = "torch (tiled by vocabulary)"

    @staticmethod
    def suits(embedding: Tensor) -> bool:
        return embedding.dtype == torch.float32 and len(embedding) % _TILE == 0

    def sample(
        self, hidden: Tensor, embedding: Tensor, softcap: float, sampling: SamplingMetadata
    ) -> tuple[Tensor, Tensor]:
        summary = hidden.new_empty(4, len(hidden))
        expected = torch.empty_like(hidden)
        needs_whole_row = (sampling.temperatures > 0) & sampling.is_limited()
        for chosen, sample in ((needs_whole_row, super().sample), (~needs_whole_row, _sample_online)):
            for rows in filter(len, chosen.nonzero()[:, 0].split(_ROWS)):
                summary[:, rows], expected[rows] = sample(hidden[rows], embedding, softcap, sampling[rows])
        return summary, expected


def _sample_online(
    hidden: Tensor, embedding: Tensor, softcap: float, sampling: SamplingMetadata
) -> tuple[Tensor, Tensor]:
    # Since tanh(x) = 2 sigmoid(2x) - 1, a logit in bits is `scale` times a sigmoid, plus a constant.
    hidden = hidden * (2 / softcap)
    rows = len(hidden)
    scale = 2 * softcap / math.log(2) / sampling.scheduled_temperatures
    sharpness = 1 / sampling.temperatures.where(sampling.temperatures > 0, 1).clamp(min=LOWEST_TEMPERATURE)
    is_shaped = bool((sharpness != 1).any())

    tiles = embedding.split(_TILE)
    group_peaks, group_masses = hidden.new_empty(2, len(tiles), _TILE // _GROUP, rows)
    peaks, totals, weighted = hidden.new_empty(3, len(tiles), rows)  # Each tile's sums are relative to the peak so far.
    peak = hidden.new_zeros(rows)
    expected = torch.zeros_like(hidden)
    for index, tile in enumerate(tiles):
        capped = (tile @ hidden.T).sigmoid_()  # [tokens, rows], so that every reduction runs along memory
        torch.amax(capped.view(-1, _GROUP, rows), dim=1, out=group_peaks[index])
        earlier = peak
        peak = torch.maximum(peak, group_peaks[index].amax(dim=0), out=peaks[index])
        logits = capped.sub_(peak).mul_(scale).clamp_(min=_LOWEST_LOGIT)
        probs = logits.exp2()
        expected.mul_(_exp2((earlier - peak) * scale)[:, None]).addmm_(probs.T, tile)
        torch.sum(probs.view(-1, _GROUP, rows), dim=1, out=group_masses[index])
        torch.sum(group_masses[index], dim=0, out=totals[index])
        torch.sum(probs.mul_(logits), dim=0, out=weighted[index])
        if is_shaped:
            torch.sum(_exp2(logits.mul_(sharpness)).view(-1, _GROUP, rows), dim=1, out=group_masses[index])

    shifts = (peaks - peak) * scale
    total = (_exp2(shifts) * totals).sum(dim=0)
    entropy = total.log() - (_exp2(shifts) * (weighted + shifts * totals)).sum(dim=0) * math.log(2) / total

    def capped_in(groups: Tensor) -> Tensor:
        """[rows, _GROUP]"""
        own = embedding.view(-1, _GROUP, hidden.shape[1]).index_select(0, groups)
        return (hidden[:, None] @ own.mT)[:, 0].sigmoid_()

    # Both searches go from tiles to groups to tokens.
    every_row = torch.arange(rows)
    groups_in_tile = _TILE // _GROUP
    best_tile = peaks.T.argmax(dim=1)  # where the peak so far first got to its height
    best_group = best_tile * groups_in_tile + group_peaks[best_tile, :, every_row].argmax(dim=1)
    best = best_group * _GROUP + capped_in(best_group).argmax(dim=1)
    drawn_tile, left = invert((group_masses.sum(dim=1) * _exp2(shifts * sharpness)).T, sampling.uniforms)
    group, left = invert(group_masses[drawn_tile, :, every_row], left)
    group += drawn_tile * groups_in_tile
    capped = capped_in(group)
    within, _ = invert(_exp2((capped - capped.amax(dim=1, keepdim=True)) * (scale * sharpness)[:, None]), left)
    drawn = torch.where(sampling.temperatures > 0, group * _GROUP + within, best)
    return torch.stack([best.float(), 1 / total, drawn.float(), entropy]), expected.div_(total[:, None])


def _exp2(logits: Tensor) -> Tensor:
    return logits.clamp(min=_LOWEST_LOGIT).exp2_()
