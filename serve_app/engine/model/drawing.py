"""Draw causal tokens from hidden states. These few ops are queued while the device is still running the pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.blocks import Sampling
from serve_app.engine.kernels.sampler import LOWEST_TEMPERATURE
from serve_app.engine.model.head import TILE_ROWS, Head
from serve_app.engine.model.step import Adjustments, TokenInput

_NOISE_PLACES = 2**20


class _Piece(NamedTuple):
    hidden: Tensor
    step: TokenInput
    rows: slice  # of the step's


def draw_tokens(head: Head, requests: Sequence[tuple[Tensor, TokenInput]]) -> list[list[list[int]]]:
    """For each row of each request, the drawn token and the unmasked one. It waits for the device once."""
    alike: dict[Hashable, list[int]] = defaultdict(list)  # Requests with the same settings share their ops.
    for index, (_, step) in enumerate(requests):
        is_plain, given = step.adjustments is None and step.allowed is None, step.sampling
        alike[(given.temperature, given.top_k, given.top_p) if is_plain else index].append(index)
    drawn = []
    for tile in _tiles([_as_one([requests[index] for index in group]) for group in alike.values()]):
        logits = head.logits(torch.cat([piece.hidden for piece in tile]))
        parts = logits.split([len(piece.hidden) for piece in tile])
        drawn += [_choose(part, piece.step, piece.rows) for part, piece in zip(parts, tile, strict=True)]
    tokens = iter(torch.cat(drawn).cpu().tolist())
    by_index = {index: list(islice(tokens, len(requests[index][0]))) for group in alike.values() for index in group}
    return [by_index[index] for index in range(len(requests))]


def _as_one(requests: Sequence[tuple[Tensor, TokenInput]]) -> tuple[Tensor, TokenInput]:
    if len(requests) == 1:
        return requests[0]
    uniforms = np.concatenate([step.uniforms[: len(hidden)] for hidden, step in requests])
    return torch.cat([hidden for hidden, _ in requests]), TokenInput([], uniforms, requests[0][1].sampling)


def _tiles(requests: Sequence[tuple[Tensor, TokenInput]]) -> Iterator[list[_Piece]]:
    """Requests share a tile, since each tile reads the whole embedding."""
    tile: list[_Piece] = []
    for hidden, step in requests:
        for start in range(0, len(hidden), TILE_ROWS):
            rows = slice(start, min(start + TILE_ROWS, len(hidden)))
            if sum(len(piece.hidden) for piece in tile) + rows.stop - start > TILE_ROWS:
                yield tile
                tile = []
            tile.append(_Piece(hidden[rows], step, rows))
    yield tile


def _choose(logits: Tensor, step: TokenInput, rows: slice) -> Tensor:
    """[rows, vocabulary], which it overwrites, to [rows, 2]."""
    if step.adjustments:
        _adjust(logits, step.adjustments, rows)
    unmasked = None
    if step.allowed is not None:
        unmasked = logits.argmax(dim=-1)
        bits = _beside(logits, step.allowed[rows])[:, :, None] >> torch.arange(8, device=logits.device).byte()
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] & 1 == 0, -torch.inf)
    peak, tokens = logits.max(dim=-1)
    if step.sampling.temperature:
        probs = logits.sub_(peak[:, None]).div_(max(step.sampling.temperature, LOWEST_TEMPERATURE)).exp_()
        places = _beside(logits, (step.uniforms[rows] * _NOISE_PLACES).astype(np.int64))
        tokens = _truncate(probs, step.sampling).div_(_noise(logits.shape[1], logits.device)[places]).argmax(dim=-1)
    tokens = tokens.where(peak.isfinite(), -1)
    return tokens[:, None].expand(-1, 2) if unmasked is None else torch.stack([tokens, unmasked], dim=1)


@cache
def _noise(vocabulary_size: int, device: torch.device) -> Tensor:
    """[places, vocabulary]: overlapping rows of exponential noise. The largest probability over its noise is a draw.

    Rounding then changes a token only in a near tie. A search of the cumulative sum would add up every token's
    rounding, and in a flat distribution land on a neighbour whenever a pass had another number of rows.
    """
    noise = np.random.RandomState(0).standard_exponential(_NOISE_PLACES + vocabulary_size).astype(np.float32)
    return torch.from_numpy(noise).to(device, non_blocking=True).unfold(0, vocabulary_size, 1)


def _adjust(logits: Tensor, changes: Adjustments, rows: slice) -> None:
    arrays = changes.tokens, changes.biases, changes.divisors[rows], changes.penalties[rows]
    tokens, biases, divisors, penalties = (_beside(logits, each) for each in arrays)
    own = logits[:, tokens] + biases
    logits[:, tokens] = torch.where(own > 0, own / divisors, own * divisors) - penalties


def _truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Keep the `top_k` likeliest, and of those the fewest that hold `top_p` of their mass."""
    if not sampling.top_k and sampling.top_p == 1:
        return probs
    likeliest = probs.topk(min(sampling.top_k or probs.shape[1], probs.shape[1]), dim=-1).values
    masses = likeliest.cumsum(dim=-1)
    last = (masses < sampling.top_p * masses[:, -1:]).sum(dim=-1, keepdim=True)
    return probs.masked_fill_(probs < likeliest.gather(1, last), 0)


def _beside(tensor: Tensor, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(tensor.device, non_blocking=True)
