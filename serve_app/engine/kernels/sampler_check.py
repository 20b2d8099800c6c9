"""Inputs that exercise every setting of the two samplers, and the ways to judge their draws."""

import torch
from torch import Tensor

from serve_app.engine.kernels.causal_sampler import (
    BIASES,
    COUNTS,
    IN_PROMPT,
    NOISE_PLACES,
    DrawMetadata,
    DrawTables,
    mask_bytes,
)
from serve_app.engine.kernels.sampler import SPARSE_CUTOFF, SamplingMetadata, shape_rows, weigh

# temperature, top_k, top_p and min_p
_SETTINGS = [(1, 0, 1, 0), (0, 0, 1, 0), (0.5, 0, 1, 0), (1, 3, 1, 0), (1, 0, 0.2, 0), (1.5, 5, 0.9, 0), (2, 0, 1, 0.6)]
_PENALTIES = [(2, 0, 0), (1, 2, 0), (1, 0, 3)]  # repetition, frequency, presence
_DRAW_TOLERANCE = 1e-3


def varied_sampling(generator: torch.Generator, device: torch.device) -> SamplingMetadata:
    temperatures, top_k, top_p, min_p = torch.tensor(_SETTINGS * 3, device=device).T.contiguous()
    uniforms = torch.rand(len(top_p), generator=generator).to(device)
    return SamplingMetadata(torch.full_like(top_p, 0.6), uniforms, temperatures, top_k.int(), top_p, min_p)


def wrong_draws(summary: Tensor, products: Tensor, softcap: float, sampling: SamplingMetadata) -> Tensor:
    """Rounding may tip a draw to a neighbouring token, so it is judged by where that lies in the distribution."""
    probs = weigh(products, softcap, sampling.scheduled_temperatures)[0]
    shaped = shape_rows(probs, sampling).double()
    best, drawn = summary[[0, 2], :, None].long()
    ends, widths = (each.gather(1, drawn)[:, 0] / shaped.sum(dim=1) for each in (shaped.cumsum(dim=1), shaped))
    on_target = (ends - widths / 2 - sampling.uniforms).abs() <= widths / 2 + _DRAW_TOLERANCE
    draw_is_right = torch.where(sampling.temperatures > 0, on_target, (drawn == best)[:, 0])
    best_is_right = probs.gather(1, best)[:, 0] > 0.99
    return ~(draw_is_right & best_is_right)


def sparse_expectation(hidden: Tensor, embedding: Tensor, softcap: float, sampling: SamplingMetadata) -> Tensor:
    probs, total, _, _ = weigh(hidden @ embedding.T, softcap, sampling.scheduled_temperatures)
    kept = probs.where(probs.log() >= SPARSE_CUTOFF, 0) / total[:, None]
    return kept.to(embedding.dtype) @ embedding


def random_draws(products: Tensor, generator: torch.Generator) -> tuple[DrawMetadata, DrawTables]:
    """A draw from each row. Half have each setting in turn, and the rest each penalty, on their best token."""
    count, vocabulary_size = products.shape
    rows = torch.arange(count)
    best = products.argmax(dim=1).cpu()
    is_penalised = rows >= count // 2
    settings = torch.tensor(_SETTINGS)[rows % len(_SETTINGS)]
    settings[is_penalised, 0] = 0
    penalties = torch.tensor(_PENALTIES).float()[rows % len(_PENALTIES)]
    token_counts = torch.zeros(2, 2, vocabulary_size)
    token_counts[0, COUNTS, best] = 1 + IN_PROMPT
    token_counts[1, BIASES] = torch.randn(vocabulary_size, generator=generator) * 0.3
    draws = DrawMetadata(
        rows=rows.int(),
        noise_places=torch.randint(NOISE_PLACES, (count,), generator=generator).int(),
        temperatures=settings[:, 0],
        top_k=settings[:, 1].int(),
        top_p=settings[:, 2],
        min_p=settings[:, 3],
        mask_indices=torch.where(rows % 4 == 3, rows % 3, -1).int(),
        count_slots=torch.where(is_penalised, rows % 2, -1).int(),
        uncounted=(rows % 2 * 2).int(),
        repetition_penalties=penalties[:, 0],
        frequency_penalties=penalties[:, 1],
        presence_penalties=penalties[:, 2],
    )
    masks = torch.randint(256, (3, mask_bytes(vocabulary_size)), generator=generator, dtype=torch.uint8) & 0x11
    device = products.device
    on_device = DrawMetadata(*(each.contiguous().to(device) for each in vars(draws).values()))
    return on_device, DrawTables(best.int().to(device), masks.to(device), token_counts.to(device))
