"""top_k, top_p and min_p without sorting: search for the lowest rank that `sampler.truncate` would keep.

The search reads the tiles with the highest peaks first, and never one that peaks too low to matter. So a position of
which the model is sure costs a few reads of one tile, and only a flat one has all its tiles read.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels.triton.logits import ranked_probs

NO_FLOOR = tl.constexpr(-(2**31))
_UNLIMITED = tl.constexpr(1e30)
_PROBES = tl.constexpr(8)  # floors that one round of the search tries together


@triton.jit
def is_limited(limits: tl.tensor) -> tl.tensor:
    """`limits` holds a row's top_k, top_p and min_p."""
    return (limits[0] > 0) | (limits[1] < 1) | (limits[2] > 0)


@triton.jit
def floor_of(
    row: tl.tensor,
    peak_ranks: tl.tensor,  # of each tile; NO_FLOOR beyond the last
    limits: tl.tensor,
    total: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    top_k, top_p, min_p = limits
    floor = tl.full((), NO_FLOOR, tl.int32)
    if (top_k > 0) | (top_p < 1):
        floor = _nucleus_floor(row, peak_ranks, top_k, top_p, total, VOCABULARY, TILE)
    if min_p > 0:
        floor = tl.maximum(floor, _min_p_floor(row, peak_ranks, min_p, VOCABULARY, TILE))
    return floor


@triton.jit
def _min_p_floor(
    row: tl.tensor, peak_ranks: tl.tensor, min_p: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    tiles = tl.arange(0, peak_ranks.shape[0])
    floor = tl.max(peak_ranks)
    highest, tile = tl.max(peak_ranks, 0, return_indices=True)
    while highest > NO_FLOOR:
        ranks, probs = ranked_probs(row, tile, VOCABULARY, TILE)
        floor = tl.minimum(floor, tl.min(tl.where(probs >= min_p, ranks, floor)))
        peak_ranks = tl.where(tiles == tile, NO_FLOOR, peak_ranks)
        highest, tile = tl.max(peak_ranks, 0, return_indices=True)
        highest = tl.where(tl.max(probs) >= min_p, highest, NO_FLOOR)  # The other tiles peak lower still.
    return floor


@triton.jit
def _nucleus_floor(
    row: tl.tensor,
    peak_ranks: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    total: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    candidates = tl.minimum(tl.where(top_k > 0, top_k, VOCABULARY), VOCABULARY).to(tl.float32)
    floor = tl.max(peak_ranks)
    if top_p * total > 1:  # Otherwise the best token, whose prob is 1, is enough alone.
        wanted = tl.where(top_k > 0, _UNLIMITED, top_p * total)
        floor = _search(row, peak_ranks, candidates, wanted, VOCABULARY, TILE)
        if (top_k > 0) & (top_p < 1):
            # Several tokens may tie at the floor, and only some of them are among the candidates.
            count, masses = kept_by(row, peak_ranks, floor, VOCABULARY, TILE)
            above, masses_above = kept_by(row, peak_ranks, floor + 1, VOCABULARY, TILE)
            tied_share = tl.minimum((candidates - above) / tl.maximum(count - above, 1.0), 1.0)
            mass = tl.sum(masses_above) + tl.sum(masses - masses_above) * tied_share
            floor = _search(row, peak_ranks, candidates, top_p * mass, VOCABULARY, TILE)
    return floor


@triton.jit
def kept_by(
    row: tl.tensor, peak_ranks: tl.tensor, floor: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many tokens rank at `floor` or above, and their mass in each tile."""
    tiles = tl.arange(0, peak_ranks.shape[0])
    count = tl.zeros((), tl.float32)
    masses = tl.zeros(peak_ranks.shape, tl.float32)
    highest, tile = tl.max(peak_ranks, 0, return_indices=True)
    while (highest >= floor) & (highest > NO_FLOOR):
        ranks, probs = ranked_probs(row, tile, VOCABULARY, TILE)
        count += tl.sum((ranks >= floor).to(tl.float32))
        masses = tl.where(tiles == tile, tl.sum(tl.where(ranks >= floor, probs, 0.0)), masses)
        peak_ranks = tl.where(tiles == tile, NO_FLOOR, peak_ranks)
        highest, tile = tl.max(peak_ranks, 0, return_indices=True)
    return count, masses


@triton.jit
def _search(
    row: tl.tensor,
    peak_ranks: tl.tensor,
    tokens: tl.tensor,
    mass: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps this many tokens or this much mass. `low` always does, and `high` never."""
    tiles = tl.arange(0, peak_ranks.shape[0])
    low = tl.full((), -(2 ** (row[0].dtype.element_ty.primitive_bitwidth - 1)), tl.int64)
    high = tl.max(peak_ranks).to(tl.int64) + 1
    while high - low > 1:
        floors = low + 1 + (high - low - 1) * (2 * tl.arange(0, _PROBES) + 1) // (2 * _PROBES)
        counts = tl.zeros((_PROBES,), tl.float32)
        masses = tl.zeros((_PROBES,), tl.float32)
        unread = peak_ranks
        unmet = tl.min(floors)
        highest, tile = tl.max(unread, 0, return_indices=True)
        while highest >= unmet:
            ranks, probs = ranked_probs(row, tile, VOCABULARY, TILE)
            kept = ranks[None, :] >= floors.to(tl.int32)[:, None]
            counts += tl.sum(kept.to(tl.float32), 1)
            masses += tl.sum(tl.where(kept, probs[None, :], 0.0), 1)
            unmet = tl.min(tl.where((counts >= tokens) | (masses >= mass), high, floors))
            unread = tl.where(tiles == tile, NO_FLOOR, unread)
            highest, tile = tl.max(unread, 0, return_indices=True)
        low = tl.max(tl.where(floors < unmet, floors, low))
        high = unmet
    return low.to(tl.int32)
