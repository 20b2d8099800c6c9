"""The sampler in Triton. The head's two products stay with torch, and between them the logits are read twice.

1. `weigh_kernel` soft-caps them, applies the temperature, and reduces each tile of the vocabulary to four numbers.
2. `draw_kernel` gets a row's entropy from those numbers, and rereads only the tiles of its best and its drawn token.
3. `normalize_kernel` overwrites the logits with probabilities, for the product that conditions the next step.

A request's settings are data and not constants, so one graph serves them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import sampler
from serve_app.engine.kernels.sampler import Sampler, SamplingMetadata
from serve_app.engine.kernels.triton.common import launch
from serve_app.engine.kernels.triton.conditioning import condition_sparsely
from serve_app.engine.kernels.triton.logits import load_tile, rank_of, ranked_probs, shifted_logits
from serve_app.engine.kernels.triton.nucleus import NO_FLOOR, floor_of, is_limited, kept_by

_TILE_ROWS = 512  # 256 MiB of logits in bfloat16
_TILE_ELEMENTS = 4096
_LOWEST_TEMPERATURE = tl.constexpr(sampler.LOWEST_TEMPERATURE)


class TritonSampler(Sampler):
    name = "triton"
    capturable = True

    def _tile_rows(self, device: torch.device) -> int:
        return _TILE_ROWS

    def summarize(self, products: Tensor, softcap: float, sampling: SamplingMetadata, summary: Tensor) -> Tensor:
        return _summarize(products, softcap, sampling, summary)

    def expect(
        self,
        products: Tensor,
        embedding: Tensor,
        softcap: float,
        temperatures: Tensor,
        peaks: Tensor,
        summary: Tensor,
        expected: Tensor,
    ) -> None:
        torch.mm(_normalized(products, softcap, temperatures, peaks, summary), embedding, out=expected)

    def _sample_tile(self, products: Tensor, softcap: float, sampling: SamplingMetadata, summary: Tensor) -> Tensor:
        peaks = _summarize(products, softcap, sampling, summary)
        return _normalized(products, softcap, sampling.scheduled_temperatures, peaks, summary)


class SparseTritonSampler(TritonSampler):
    name = "triton (sparse conditioning)"

    def _tile_rows(self, device: torch.device) -> int:
        return _TILE_ROWS // 2  # The listed probabilities take as much memory again.

    def expect(
        self,
        products: Tensor,
        embedding: Tensor,
        softcap: float,
        temperatures: Tensor,
        peaks: Tensor,
        summary: Tensor,
        expected: Tensor,
    ) -> None:
        condition_sparsely(products, softcap, temperatures, peaks, summary, embedding, expected)

    def _condition_tile(
        self,
        products: Tensor,
        embedding: Tensor,
        softcap: float,
        sampling: SamplingMetadata,
        summary: Tensor,
        expected: Tensor,
    ) -> None:
        peaks = _summarize(products, softcap, sampling, summary)
        self.expect(products, embedding, softcap, sampling.scheduled_temperatures, peaks, summary, expected)


def _normalized(products: Tensor, softcap: float, temperatures: Tensor, peaks: Tensor, summary: Tensor) -> Tensor:
    """In place."""
    grid, shape = _tiling(products)
    launch(
        normalize_kernel,
        grid,
        products,
        softcap,
        temperatures,
        peaks,
        summary,
        summary.stride(0),
        len(products),
        **shape,
    )
    return products


def _tiling(products: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    rows, vocabulary = products.shape
    tile = min(triton.next_power_of_2(vocabulary), _TILE_ELEMENTS)
    tile_rows = _TILE_ELEMENTS // tile
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(vocabulary, tile)
    return grid, {"VOCABULARY": vocabulary, "TILE_ROWS": tile_rows, "TILE": tile, "num_warps": 8}


def _summarize(products: Tensor, softcap: float, sampling: SamplingMetadata, summary: Tensor) -> Tensor:
    """Fills `summary`, and returns each row's highest product."""
    rows, vocabulary = products.shape
    grid, shape = _tiling(products)
    _, tiles = grid
    stats = summary.new_empty(rows, 4, tiles)
    peaks = summary.new_empty(rows)
    common = products, softcap, sampling.scheduled_temperatures, sampling.temperatures
    launch(weigh_kernel, grid, *common, stats, rows, **shape)
    launch(
        draw_kernel,
        (rows,),
        *(*common, sampling.top_k, sampling.top_p, sampling.min_p),
        *(sampling.uniforms, stats, peaks, summary, summary.stride(0)),
        VOCABULARY=vocabulary,
        TILES=tiles,
        PADDED_TILES=max(triton.next_power_of_2(tiles), 2),
        TILE=shape["TILE"],
        num_warps=8,
    )
    return peaks


@triton.jit(do_not_specialize=["row_count"])
def weigh_kernel(
    products: tl.tensor,
    softcap: tl.tensor,
    scheduled_temperatures: tl.tensor,
    temperatures: tl.tensor,
    stats: tl.tensor,  # [rows, 4, tiles]: the peak, and relative to it the sums of p, of p log p and of the draw's p
    row_count: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), row_count - 1).to(tl.int64)
    tokens = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    exists = tokens < VOCABULARY
    tile = tl.load(products + rows[:, None] * VOCABULARY + tokens, exists, other=float("-inf")).to(tl.float32)
    peak = tl.max(tile, 1)
    logits = shifted_logits(tile, peak[:, None], softcap, tl.load(scheduled_temperatures + rows)[:, None])
    probs = tl.where(exists, tl.exp(logits), 0.0)
    sharpness = 1 / tl.maximum(tl.load(temperatures + rows), _LOWEST_TEMPERATURE)
    shaped = tl.where(exists, tl.exp(logits * sharpness[:, None]), 0.0)
    tiles = tl.num_programs(1)
    out = stats + rows * 4 * tiles + tl.program_id(1)
    tl.store(out, peak)
    tl.store(out + tiles, tl.sum(probs, 1))
    tl.store(out + 2 * tiles, tl.sum(probs * logits, 1))
    tl.store(out + 3 * tiles, tl.sum(shaped, 1))


@triton.jit(do_not_specialize=["summary_stride"])
def draw_kernel(
    products: tl.tensor,
    softcap: tl.tensor,
    scheduled_temperatures: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    uniforms: tl.tensor,
    stats: tl.tensor,
    peaks_out: tl.tensor,
    summary: tl.tensor,
    summary_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    products += row.to(tl.int64) * VOCABULARY
    tiles = tl.arange(0, PADDED_TILES)
    stats += row * 4 * TILES + tiles
    peaks = tl.load(stats, tiles < TILES, other=float("-inf"))
    peak = tl.max(peaks)
    scheduled = tl.load(scheduled_temperatures + row)
    shifts = shifted_logits(peaks, peak, softcap, scheduled)
    totals = tl.load(stats + TILES, tiles < TILES, other=0.0)
    total = tl.sum(tl.exp(shifts) * totals)
    weighted = tl.sum(tl.exp(shifts) * (tl.load(stats + 2 * TILES, tiles < TILES, other=0.0) + shifts * totals))
    best_tile = tl.argmax(rank_of(peaks), 0)
    best = best_tile * TILE + tl.argmax(rank_of(load_tile(products, best_tile, VOCABULARY, TILE)), 0)

    drawn = best
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        temperature = tl.maximum(temperature, _LOWEST_TEMPERATURE)
        masses = tl.exp(shifts / temperature) * tl.load(stats + 3 * TILES, tiles < TILES, other=0.0)
        drawn_from = (products, peak, softcap, scheduled * temperature)
        limits = (tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row))
        floor = tl.full((), NO_FLOOR, tl.int32)
        if is_limited(limits):
            peak_ranks = tl.where(tiles < TILES, rank_of(peaks.to(products.dtype.element_ty)), NO_FLOOR)
            floor = floor_of(drawn_from, peak_ranks, limits, tl.sum(masses), VOCABULARY, TILE)
            if floor > NO_FLOOR:
                masses = kept_by(drawn_from, peak_ranks, floor, VOCABULARY, TILE)[1]
        tile, left = _invert(masses, tl.load(uniforms + row) * tl.sum(masses))
        ranks, probs = ranked_probs(drawn_from, tile, VOCABULARY, TILE)
        drawn = tile * TILE + _invert(tl.where(ranks >= floor, probs, 0.0), left)[0]

    # With NaN logits the request fails, but its tokens must still be ones that can be looked up.
    tl.store(summary + row, tl.minimum(best, VOCABULARY - 1).to(tl.float32))
    tl.store(summary + summary_stride + row, 1 / total)
    tl.store(summary + 2 * summary_stride + row, tl.minimum(drawn, VOCABULARY - 1).to(tl.float32))
    tl.store(summary + 3 * summary_stride + row, tl.log(total) - weighted / total)
    tl.store(peaks_out + row, peak)


@triton.jit(do_not_specialize=["summary_stride", "row_count"])
def normalize_kernel(
    products: tl.tensor,
    softcap: tl.tensor,
    scheduled_temperatures: tl.tensor,
    peaks: tl.tensor,
    summary: tl.tensor,
    summary_stride: tl.tensor,
    row_count: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    tokens = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    mask = (rows < row_count) & (tokens < VOCABULARY)
    read = tl.minimum(rows, row_count - 1)
    tile = tl.load(products + rows * VOCABULARY + tokens, mask, other=0.0)
    logits = shifted_logits(tile, tl.load(peaks + read), softcap, tl.load(scheduled_temperatures + read))
    tl.store(products + rows * VOCABULARY + tokens, tl.exp(logits) * tl.load(summary + summary_stride + read), mask)


@triton.jit
def _invert(masses: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which the running sum passes `target`, and how far into it. Never an entry with no mass."""
    entries = tl.arange(0, masses.shape[0])
    last = tl.max(tl.where(masses > 0, entries, 0))
    entry = tl.min(tl.where((tl.cumsum(masses, 0) > target) & (masses > 0), entries, last))
    return entry, target - tl.sum(tl.where(entries < entry, masses, 0.0))
