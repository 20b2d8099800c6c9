"""causal_sampler.py in Triton. After the head's product, one kernel runs the race within each tile of the vocabulary,
and another between the tiles.

Any top_k, top_p and min_p keep the best token, so they need a search only if another token wins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import causal_sampler, sampler
from serve_app.engine.kernels.causal_sampler import CausalSampler, DrawMetadata, DrawTables, race_noise
from serve_app.engine.kernels.triton.common import dynamic_range, launch
from serve_app.engine.kernels.triton.logits import rank_of, ranked_probs
from serve_app.engine.kernels.triton.nucleus import NO_FLOOR, floor_of, is_limited

_TILE_ELEMENTS = 4096
_LOWEST_TEMPERATURE = tl.constexpr(sampler.LOWEST_TEMPERATURE)
_LOWEST_PEAK = tl.constexpr(-1e30)  # finite, so that a tile with no allowed token makes no NaN
_FAILED = tl.constexpr(causal_sampler.FAILED)
_COUNTS = tl.constexpr(causal_sampler.COUNTS)
_BIASES = tl.constexpr(causal_sampler.BIASES)
# What the first kernel says of each tile. The mass and the winner's score are relative to the tile's peak.
_PEAK, _BEST, _MASS, _SCORE, _WINNER, _UNMASKED_PEAK, _UNMASKED_BEST, _STATS = map(tl.constexpr, range(8))


class TritonCausalSampler(CausalSampler):
    name = "triton"
    capturable = True
    tile_rows = 256  # Every tile reads the whole embedding again.

    def draw_tile(
        self, products: Tensor, softcap: float, draws: DrawMetadata, tables: DrawTables, drawn: Tensor
    ) -> None:
        rows, vocabulary = products.shape
        tile = min(triton.next_power_of_2(vocabulary), _TILE_ELEMENTS)
        tiles = triton.cdiv(vocabulary, tile)
        stats = products.new_empty(rows, _STATS.value, tiles, dtype=torch.float32)
        logits = products.new_empty(rows, vocabulary, dtype=torch.float32)
        noise = race_noise(vocabulary, products.device)
        common = logits, stats, noise, draws.noise_places, draws.temperatures, draws.top_k, draws.top_p, draws.min_p
        shape = {"VOCABULARY": vocabulary, "TILE": tile, "TILES": tiles, "num_warps": 8}
        launch(
            race_kernel,
            (rows, tiles),
            *(*common, products, softcap, tables.masks, draws.mask_indices, tables.token_counts, draws.count_slots),
            *(tables.token_ids, draws.rows, draws.uncounted),
            *(draws.repetition_penalties, draws.frequency_penalties, draws.presence_penalties),
            **shape,
        )
        padded_tiles = max(triton.next_power_of_2(tiles), 2)
        launch(winner_kernel, (rows,), *common, drawn, drawn.stride(0), PADDED_TILES=padded_tiles, **shape)


@triton.jit
def race_kernel(
    logits_out: tl.tensor,  # written only for a row with a top_k, a top_p or a min_p
    stats: tl.tensor,
    noise: tl.tensor,
    noise_places: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    products: tl.tensor,
    softcap: tl.tensor,
    masks: tl.tensor,
    mask_indices: tl.tensor,
    token_counts: tl.tensor,
    count_slots: tl.tensor,
    token_ids: tl.tensor,
    rows: tl.tensor,
    uncounted: tl.tensor,
    repetition_penalties: tl.tensor,
    frequency_penalties: tl.tensor,
    presence_penalties: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * TILE
    tokens = first + tl.arange(0, TILE)
    exists = tokens < VOCABULARY
    raw = tl.load(products + draw * VOCABULARY + tokens, exists, other=0.0).to(tl.float32)
    logits = softcap - 2 * softcap / (1 + tl.exp(raw * (2 / softcap)))  # softcap * tanh(raw / softcap)

    slot = tl.load(count_slots + draw).to(tl.int64)
    if slot >= 0:
        counts = tl.load(token_counts + (2 * slot + _COUNTS) * VOCABULARY + tokens, exists, other=0.0)
        own_token = token_ids + tl.load(rows + draw)
        for back in dynamic_range(tl.load(uncounted + draw)):
            counts += (tokens == tl.load(own_token - back)).to(tl.float32)
        logits += tl.load(token_counts + (2 * slot + _BIASES) * VOCABULARY + tokens, exists, other=0.0)
        divisors = tl.where(counts > 0, tl.load(repetition_penalties + draw), 1.0)
        logits = tl.where(logits > 0, logits / divisors, logits * divisors)
        written = counts.to(tl.int32).to(tl.float32)
        logits -= written * tl.load(frequency_penalties + draw)
        logits -= tl.where(written > 0, tl.load(presence_penalties + draw), 0.0)
    logits = tl.where(exists, logits, float("-inf"))
    unmasked_peak, unmasked_best = _highest(logits)

    mask = tl.load(mask_indices + draw).to(tl.int64)
    if mask >= 0:
        bits = tl.load(masks + mask * ((VOCABULARY + 7) // 8) + tokens // 8, exists, other=0).to(tl.int32)
        logits = tl.where((bits >> (tokens % 8)) & 1 == 1, logits, float("-inf"))
    if is_limited((tl.load(top_ks + draw), tl.load(top_ps + draw), tl.load(min_ps + draw))):
        tl.store(logits_out + draw * VOCABULARY + tokens, logits, exists)

    peak, best = _highest(logits)
    peak = tl.maximum(peak, _LOWEST_PEAK)
    probs = tl.exp((logits - peak) / tl.maximum(tl.load(temperatures + draw), _LOWEST_TEMPERATURE))
    own_noise = tl.load(noise + tl.load(noise_places + draw) + tokens, exists, other=1.0)
    score, winner = _highest(probs / own_noise)
    stats += draw * (_STATS * TILES) + tl.program_id(1)
    tl.store(stats + _PEAK * TILES, peak)
    tl.store(stats + _BEST * TILES, (first + best).to(tl.float32))
    tl.store(stats + _MASS * TILES, tl.sum(probs))
    tl.store(stats + _SCORE * TILES, score)
    tl.store(stats + _WINNER * TILES, (first + winner).to(tl.float32))
    tl.store(stats + _UNMASKED_PEAK * TILES, unmasked_peak)
    tl.store(stats + _UNMASKED_BEST * TILES, (first + unmasked_best).to(tl.float32))


@triton.jit
def _highest(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And its place. A NaN has no order, and it is the tile's mass that reports one."""
    return tl.max(tl.where(values == values, values, float("-inf")), 0, return_indices=True)


@triton.jit(do_not_specialize=["drawn_stride"])
def winner_kernel(
    logits: tl.tensor,
    stats: tl.tensor,
    noise: tl.tensor,
    noise_places: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    drawn: tl.tensor,
    drawn_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    tiles = tl.arange(0, PADDED_TILES)
    exists = tiles < TILES
    stats += draw * (_STATS * TILES)
    peaks = tl.load(stats + _PEAK * TILES + tiles, exists, other=_LOWEST_PEAK)
    peak = tl.max(peaks)
    temperature = tl.load(temperatures + draw)
    divisor = tl.maximum(temperature, _LOWEST_TEMPERATURE)
    shares = tl.exp((peaks - peak) / divisor)
    total = tl.sum(shares * tl.load(stats + _MASS * TILES + tiles, exists, other=0.0))
    token = _token_of_highest(stats + _BEST * TILES, peaks, TILES)

    is_finite = (total > 0) & (total < float("inf"))
    if is_finite & (temperature > 0):
        scores = shares * tl.load(stats + _SCORE * TILES + tiles, exists, other=0.0)
        winner = _token_of_highest(stats + _WINNER * TILES, scores, TILES)
        limits = (tl.load(top_ks + draw), tl.load(top_ps + draw), tl.load(min_ps + draw))
        if (winner != token) & is_limited(limits):
            row = (logits + draw * VOCABULARY, peak, None, divisor)
            peak_ranks = tl.where(peaks > _LOWEST_PEAK, rank_of(peaks), NO_FLOOR)
            floor = floor_of(row, peak_ranks, limits, total, VOCABULARY, TILE)
            winner = _winner_above(row, peak_ranks, floor, noise + tl.load(noise_places + draw), VOCABULARY, TILE)
        token = winner

    unmasked_peaks = tl.load(stats + _UNMASKED_PEAK * TILES + tiles, exists, other=float("-inf"))
    unmasked = _token_of_highest(stats + _UNMASKED_BEST * TILES, unmasked_peaks, TILES)
    tl.store(drawn + draw, tl.minimum(token, VOCABULARY - 1))
    tl.store(drawn + drawn_stride + draw, tl.where(is_finite, unmasked, _FAILED))


@triton.jit
def _token_of_highest(tokens: tl.tensor, values: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return tl.load(tokens + tl.minimum(tl.argmax(values, 0), TILES - 1)).to(tl.int32)


@triton.jit
def _winner_above(
    row: tl.tensor,
    peak_ranks: tl.tensor,
    floor: tl.tensor,
    noise: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The race again, among the tokens that rank at `floor` or above."""
    tiles = tl.arange(0, peak_ranks.shape[0])
    winner = tl.zeros((), tl.int32)
    best_score = tl.zeros((), tl.float32)
    highest, tile = tl.max(peak_ranks, 0, return_indices=True)
    while (highest >= floor) & (highest > NO_FLOOR):
        tokens = tile * TILE + tl.arange(0, TILE)
        ranks, probs = ranked_probs(row, tile, VOCABULARY, TILE)
        scores = tl.where(ranks >= floor, probs, 0.0) / tl.load(noise + tokens, tokens < VOCABULARY, other=1.0)
        score, within = tl.max(scores, 0, return_indices=True)
        winner = tl.where(score > best_score, tile * TILE + within, winner)
        best_score = tl.maximum(score, best_score)
        peak_ranks = tl.where(tiles == tile, NO_FLOOR, peak_ranks)
        highest, tile = tl.max(peak_ranks, 0, return_indices=True)
    return winner
