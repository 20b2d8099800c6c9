"""Inputs that exercise every setting of the two samplers, and the ways to judge their draws."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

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
from serve_app.engine.kernels.columns import columns_of
from serve_app.engine.kernels.sampler import SPARSE_CUTOFF, SamplingMetadata, shape_rows, weigh

# Each is one row's fields. A field that it leaves out is off.
SETTINGS: list[dict[str, float]] = [
    {"temperatures": 1},
    {"temperatures": 0},
    {"temperatures": 0.5},
    {"temperatures": 1, "top_k": 3},
    {"temperatures": 1, "top_p": 0.2},
    {"temperatures": 1.5, "top_k": 5, "top_p": 0.9},
    {"temperatures": 2, "min_p": 0.6},
]
PENALTIES: list[dict[str, float]] = [{"repetition_penalties": 2}, {"frequency_penalties": 2}, {"presence_penalties": 3}]
_REPEATS = 3  # of each setting
_SCHEDULED_TEMPERATURE = 0.6
_DRAW_TOLERANCE = 1e-3
_NEARLY_BEST = 0.99  # of the best token's probability
_MASKS = 3
_QUARTER_OF_THE_BITS = 0x11


def tensors_for(record: type, rows: Sequence[Mapping[str, float]], device: torch.device) -> dict[str, Tensor]:
    """All of a record's fields. Where a row does not name one, it has the value for padding."""
    tensors = {}
    for name, column in columns_of(record).items():
        dtype = torch.float32 if isinstance(column.padding, float) else torch.int32
        tensors[name] = torch.tensor([row.get(name, column.padding) for row in rows], dtype=dtype, device=device)
    return tensors


def varied_sampling(generator: torch.Generator, device: torch.device) -> SamplingMetadata:
    rows = [each | {"scheduled_temperatures": _SCHEDULED_TEMPERATURE} for each in SETTINGS * _REPEATS]
    sampling = SamplingMetadata(**tensors_for(SamplingMetadata, rows, device))
    return replace(sampling, uniforms=torch.rand(len(rows), generator=generator).to(device))


def wrong_draws(summary: Tensor, products: Tensor, softcap: float, sampling: SamplingMetadata) -> Tensor:
    """Rounding may tip a draw to a neighbouring token, so it is judged by where that lies in the distribution."""
    probs = weigh(products, softcap, sampling.scheduled_temperatures)[0]
    shaped = shape_rows(probs, sampling).double()
    best, drawn = summary[[0, 2], :, None].long()
    totals = shaped.sum(dim=1)
    ends = shaped.cumsum(dim=1).gather(1, drawn)[:, 0] / totals
    widths = shaped.gather(1, drawn)[:, 0] / totals
    on_target = (ends - widths / 2 - sampling.uniforms).abs() <= widths / 2 + _DRAW_TOLERANCE
    draw_is_right = torch.where(sampling.temperatures > 0, on_target, (drawn == best)[:, 0])
    best_is_right = probs.gather(1, best)[:, 0] > _NEARLY_BEST
    return ~(draw_is_right & best_is_right)


def sparse_expectation(hidden: Tensor, embedding: Tensor, softcap: float, sampling: SamplingMetadata) -> Tensor:
    probs, total, _, _ = weigh(hidden @ embedding.T, softcap, sampling.scheduled_temperatures)
    kept = probs.where(probs.log() >= SPARSE_CUTOFF, 0) / total[:, None]
    return kept.to(embedding.dtype) @ embedding


def random_draws(products: Tensor, generator: torch.Generator) -> tuple[DrawMetadata, DrawTables]:
    """A draw from each row. Half have each setting in turn, and the rest each penalty, on their best token."""
    count, vocabulary_size = products.shape
    device = products.device
    best = products.argmax(dim=1).cpu()
    token_counts = torch.zeros(2, 2, vocabulary_size)
    token_counts[0, COUNTS, best] = 1 + IN_PROMPT
    token_counts[1, BIASES] = torch.randn(vocabulary_size, generator=generator) * 0.3
    noise_places = torch.randint(NOISE_PLACES, (count,), generator=generator).tolist()
    rows = []
    for row in range(count):
        fields = SETTINGS[row % len(SETTINGS)] | PENALTIES[row % len(PENALTIES)]
        fields |= {"rows": row, "noise_places": noise_places[row], "uncounted": row % 2 * 2}
        if row % 4 == 3:
            fields["mask_indices"] = row % _MASKS
        if row >= count // 2:
            fields |= {"temperatures": 0, "count_slots": row % 2}
        rows.append(fields)
    masks = torch.randint(256, (_MASKS, mask_bytes(vocabulary_size)), generator=generator, dtype=torch.uint8)
    masks &= _QUARTER_OF_THE_BITS
    draws = DrawMetadata(**tensors_for(DrawMetadata, rows, device))
    return draws, DrawTables(best.int().to(device), masks.to(device), token_counts.to(device))
