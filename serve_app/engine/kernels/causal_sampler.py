"""Draw causal tokens from hidden states. Every setting is data for each row, so one graph serves all requests.

A draw is a race: the token whose probability is largest over its own exponential noise wins. Rounding then changes a
token only in a near tie. A search of the cumulative sum would add up every token's rounding, and in a flat distribution
land on a neighbour whenever a pass had another number of rows.
"""

from dataclasses import dataclass
from functools import cache
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.kernels.columns import Column
from serve_app.engine.kernels.sampler import LOWEST_TEMPERATURE, NO_LIMITS, DrawSettings, truncate

NOISE_PLACES = 2**20
FAILED = -1  # in place of the unmasked token, if the logits were not finite
# A slot of `token_counts` has a count and a bias for each token. A token of the prompt starts with this count, so that
# it has been seen and yet has never been written.
COUNTS = 0
BIASES = 1
IN_PROMPT = 0.5
_TILE_ROWS = 64  # 64 MiB of float32 logits at the published vocabulary


@dataclass(frozen=True, kw_only=True)
class DrawMetadata(DrawSettings):
    """For causal tokens. Each is [draws]."""

    rows: Annotated[Tensor, Column(0)]  # of the pass
    noise_places: Annotated[Tensor, Column(0)]
    mask_indices: Annotated[Tensor, Column(-1)]  # -1 for none
    count_slots: Annotated[Tensor, Column(-1)]  # -1 for none, and then the fields below are not read
    uncounted: Annotated[Tensor, Column(0)]  # how many of the pass's tokens, up to its own row's, count as written too
    repetition_penalties: Annotated[Tensor, Column(1.0, "repetition_penalty")]
    frequency_penalties: Annotated[Tensor, Column(0.0, "frequency_penalty")]
    presence_penalties: Annotated[Tensor, Column(0.0, "presence_penalty")]

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class DrawTables:
    token_ids: Tensor  # [rows of the pass]
    masks: Tensor  # [count, vocabulary / 8]: a bit for each token that may be drawn, lowest first
    token_counts: Tensor  # [count, 2, vocabulary] in float32


class CausalSampler:
    name = "torch"
    capturable = False
    tile_rows = _TILE_ROWS

    def draw(
        self, hidden: Tensor, embedding: Tensor, softcap: float, draws: DrawMetadata, tables: DrawTables
    ) -> Tensor:
        """[2, draws] in int32: each token, and the likeliest without its mask. A token always exists, even for NaN."""
        drawn = hidden.new_empty(2, len(draws), dtype=torch.int32)
        hidden = hidden.index_select(0, draws.rows)
        for start in range(0, len(draws), self.tile_rows):
            tile = slice(start, start + self.tile_rows)
            self.draw_tile(hidden[tile] @ embedding.T, softcap, draws[tile], tables, drawn[:, tile])
        return drawn

    def draw_tile(
        self, products: Tensor, softcap: float, draws: DrawMetadata, tables: DrawTables, drawn: Tensor
    ) -> None:
        """Fills `drawn`, from the head's products for at most `tile_rows` draws."""
        logits = products.float().div_(softcap).tanh_().mul_(softcap)
        penalised = draws.count_slots >= 0
        if penalised.any():
            logits[penalised] = _penalised(logits[penalised], draws[penalised], tables)
        peak, tokens = logits.max(dim=-1)
        unmasked = tokens.clone()
        masked = draws.mask_indices >= 0
        if masked.any():
            logits[masked] = _masked(logits[masked], tables.masks[draws.mask_indices[masked]])
            peak, tokens = logits.max(dim=-1)
        if draws.temperatures.any():
            winners = _race(logits.sub_(peak[:, None]), draws)
            tokens = torch.where(draws.temperatures > 0, winners, tokens)
        drawn.copy_(torch.stack([tokens, unmasked.where(peak.isfinite(), FAILED)]))


def mask_bytes(vocabulary_size: int) -> int:
    return -(-vocabulary_size // 8)


@cache
def race_noise(vocabulary_size: int, device: torch.device) -> Tensor:
    """A draw reads one number for each token, from its place on."""
    noise = np.random.RandomState(0).standard_exponential(NOISE_PLACES + vocabulary_size).astype(np.float32)
    return torch.from_numpy(noise).to(device, non_blocking=True)


def _penalised(logits: Tensor, draws: DrawMetadata, tables: DrawTables) -> Tensor:
    """As in OpenAI's API, frequency and presence count the reply. As in transformers, repetition counts all."""
    token_counts = tables.token_counts[draws.count_slots]
    counts = token_counts[:, COUNTS]
    back = torch.arange(int(draws.uncounted.max()), device=logits.device)
    recent = tables.token_ids[(draws.rows[:, None] - back).clamp(min=0)].long()
    counts.scatter_add_(1, recent, (back < draws.uncounted[:, None]).float())
    logits = logits + token_counts[:, BIASES]
    divisors = torch.where(counts > 0, draws.repetition_penalties[:, None], 1)
    written = counts.floor()
    penalties = draws.frequency_penalties[:, None] * written + draws.presence_penalties[:, None] * (written > 0)
    return torch.where(logits > 0, logits / divisors, logits * divisors) - penalties


def _masked(logits: Tensor, masks: Tensor) -> Tensor:
    bits = masks[:, :, None] >> torch.arange(8, device=logits.device).byte()
    is_allowed = bits.flatten(1)[:, : logits.shape[1]] & 1
    return logits.masked_fill_(is_allowed == 0, -torch.inf)


def _race(shifted_logits: Tensor, draws: DrawMetadata) -> Tensor:
    temperatures = draws.temperatures.where(draws.temperatures > 0, 1).clamp(min=LOWEST_TEMPERATURE)
    probs = shifted_logits.div_(temperatures[:, None]).exp_()
    for rows, _, limits in draws.groups():
        if limits != NO_LIMITS:
            probs[rows] = truncate(probs[rows], **limits)
    vocabulary_size = probs.shape[1]
    noise = race_noise(vocabulary_size, probs.device).unfold(0, vocabulary_size, 1)
    return probs.div_(noise[draws.noise_places]).argmax(dim=-1)
