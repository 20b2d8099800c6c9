"""Sparse conditioning: the expected embedding over only the tokens that are within e^-10 of a row's best.

It is an approximation. A row's error is at most the probability that it drops, times the longest embedding.

A block of rows shares one list of the tokens that any of them keeps, so the work is still a matrix product, as deep as
that list. Each row has zeros for the tokens that it does not keep itself, so its neighbours never change its result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import sampler
from serve_app.engine.kernels.triton.common import dynamic_range, launch
from serve_app.engine.kernels.triton.logits import shifted_logits

_CUTOFF = tl.constexpr(sampler.SPARSE_CUTOFF)
_BLOCK_ROWS = 64
_TILE_TOKENS = 256
_TILE_COLUMNS = 128
_TILE_DEPTH_BYTES = 128
_SPLITS = 3  # of the list, since one canvas has too few tiles to occupy a card


def condition_sparsely(
    products: Tensor,
    softcap: float,
    temperatures: Tensor,
    peaks: Tensor,
    summary: Tensor,
    embedding: Tensor,
    expected: Tensor,
) -> None:
    rows, vocabulary = products.shape
    width = embedding.shape[1]
    blocks = triton.cdiv(rows, _BLOCK_ROWS)
    tiles = triton.cdiv(vocabulary, _TILE_TOKENS)
    depth = tiles * _TILE_TOKENS
    is_kept = products.new_empty(blocks, depth, dtype=torch.int8)
    counts = products.new_empty(blocks, tiles, dtype=torch.int32)
    tokens = products.new_empty(blocks, depth, dtype=torch.int32)
    probs = products.new_empty(blocks * _BLOCK_ROWS, depth)
    parts = products.new_empty(_SPLITS, rows, width, dtype=torch.float32)

    shape = {"TILES": tiles, "BLOCK_ROWS": _BLOCK_ROWS, "TILE": _TILE_TOKENS}
    reading = products, softcap, temperatures, peaks, is_kept, counts, rows
    launch(mark_kernel, (tiles, blocks), *reading, VOCABULARY=vocabulary, **shape, num_warps=8)
    shape["PADDED_TILES"] = triton.next_power_of_2(tiles)
    listing = tokens, probs, summary, summary.stride(0)
    launch(list_kernel, (tiles, blocks), *reading, *listing, VOCABULARY=vocabulary, **shape, num_warps=8)
    launch(
        expect_kernel,
        (triton.cdiv(width, _TILE_COLUMNS), blocks, _SPLITS),
        *(probs, tokens, counts, embedding, parts, rows),
        WIDTH=width,
        TILE_COLUMNS=_TILE_COLUMNS,
        TILE_DEPTH=_TILE_DEPTH_BYTES // embedding.element_size(),
        **shape,
        num_stages=5,  # Half of them go to looking the tokens up.
    )
    expected.copy_(parts.sum(dim=0))


@triton.jit
def _tile_logits(
    products: tl.tensor,
    softcap: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    row_count: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Relative to each row's best, and minus infinity where the row drops the token."""
    rows = tl.minimum(tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), row_count - 1).to(tl.int64)[:, None]
    tokens = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    tile = tl.load(products + rows * VOCABULARY + tokens, tokens < VOCABULARY, other=0.0)
    logits = shifted_logits(tile, tl.load(peaks + rows), softcap, tl.load(temperatures + rows))
    return tl.where((logits >= _CUTOFF) & (tokens < VOCABULARY), logits, float("-inf"))


@triton.jit(do_not_specialize=["row_count"])
def mark_kernel(
    products: tl.tensor,
    softcap: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    is_kept: tl.tensor,
    counts: tl.tensor,
    row_count: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    logits = _tile_logits(products, softcap, temperatures, peaks, row_count, VOCABULARY, BLOCK_ROWS, TILE)
    kept = (tl.max(logits, 0) >= _CUTOFF).to(tl.int32)
    tile = tl.program_id(1) * TILES + tl.program_id(0)
    tl.store(is_kept + tile * TILE + tl.arange(0, TILE), kept.to(tl.int8))
    tl.store(counts + tile, tl.sum(kept))


@triton.jit(do_not_specialize=["row_count", "summary_stride"])
def list_kernel(
    products: tl.tensor,
    softcap: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    is_kept: tl.tensor,
    counts: tl.tensor,
    row_count: tl.tensor,
    tokens: tl.tensor,
    probs: tl.tensor,
    summary: tl.tensor,
    summary_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    block = tl.program_id(1)
    counts += block * TILES
    if tl.load(counts + tile) == 0:
        return
    earlier = tl.arange(0, PADDED_TILES)
    first = tl.sum(tl.load(counts + earlier, earlier < tile, other=0))
    own = tile * TILE + tl.arange(0, TILE)
    kept = tl.load(is_kept + block * (TILES * TILE) + own).to(tl.int32)
    places = first + tl.cumsum(kept, 0) - 1
    tl.store(tokens + block * (TILES * TILE) + places, own, kept > 0)

    rows = (block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    best_probs = tl.load(summary + summary_stride + rows, rows < row_count, other=0.0)
    logits = _tile_logits(products, softcap, temperatures, peaks, row_count, VOCABULARY, BLOCK_ROWS, TILE)
    tl.store(probs + rows * (TILES * TILE) + places[None, :], tl.exp(logits) * best_probs, kept[None, :] > 0)

    # Zeros fill the list's last tile, so that the product reads whole tiles with no mask.
    end = first + tl.sum(kept)
    if end == tl.sum(tl.load(counts + earlier, earlier < TILES, other=0)):
        filler = end // TILE * TILE + tl.arange(0, TILE)
        is_filler = (filler >= end) & (filler < TILES * TILE)
        tl.store(tokens + block * (TILES * TILE) + filler, 0, is_filler)
        tl.store(probs + rows * (TILES * TILE) + filler[None, :], 0.0, is_filler[None, :])


@triton.jit(do_not_specialize=["row_count"])
def expect_kernel(
    probs: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    embedding: tl.tensor,
    parts: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    block = tl.program_id(1)
    split = tl.program_id(2)
    tiles = tl.arange(0, PADDED_TILES)
    listed = tl.sum(tl.load(counts + block * TILES + tiles, tiles < TILES, other=0))
    rows = (block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    total = tl.zeros((BLOCK_ROWS, TILE_COLUMNS), tl.float32)
    for start in dynamic_range(split * TILE_DEPTH, listed, tl.num_programs(2) * TILE_DEPTH):
        places = start + tl.arange(0, TILE_DEPTH)
        own_tokens = tl.load(tokens + block * (TILES * TILE) + places).to(tl.int64)
        embedded = tl.load(embedding + own_tokens[:, None] * WIDTH + columns, columns < WIDTH, other=0.0)
        own_probs = tl.load(probs + rows * (TILES * TILE) + places[None, :])
        total = tl.dot(own_probs, embedded, total, input_precision="ieee")
    tl.store(parts + (split * row_count + rows) * WIDTH + columns, total, (rows < row_count) & (columns < WIDTH))
