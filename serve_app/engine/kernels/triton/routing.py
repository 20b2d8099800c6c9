"""Routing in Triton: each row's best experts, and then those choices sorted by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.triton.common import dynamic_range, launch, row_tile, row_tiling

_SORT_TILE = 2048  # one canvas's choices
_ROUTE_TILE_ELEMENTS = 512
_LARGEST_SCORE = tl.constexpr(1e30)


def route(scores: Tensor, expert_scales: Tensor, top_k: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    topk_ids = scores.new_empty(len(scores), top_k, dtype=torch.int32)
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    programs, tiles = row_tiling(len(scores), scores.shape[1], elements=_ROUTE_TILE_ELEMENTS)
    arguments = scores, expert_scales, positions, topk_ids, topk_weights, len(scores)
    launch(route_kernel, (programs,), *arguments, TOP_K=top_k, TILE_K=triton.next_power_of_2(top_k), **tiles)
    return topk_ids, topk_weights


def sort_by_expert(topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Indices into the flattened `topk_ids` in order of expert, and how many each expert has. Padding is left out."""
    order = topk_ids.new_empty(topk_ids.numel())
    counts = topk_ids.new_empty(experts)
    launch(sort_kernel, (experts,), topk_ids, order, counts, topk_ids.numel(), TILE=_SORT_TILE, num_warps=8)
    return order, counts


def sum_own_parts(parts: Tensor, topk_ids: Tensor, experts: int) -> Tensor:
    """[rows, top_k, width] to [rows, width], over the choices whose ids are in `range(experts)`."""
    rows, top_k, width = parts.shape
    total = parts.new_empty(rows, width)
    programs, tiles = row_tiling(rows, width)
    launch(sum_parts_kernel, (programs,), parts, topk_ids, total, rows, EXPERTS=experts, TOP_K=top_k, **tiles)
    return total


@triton.jit(do_not_specialize=["row_count"])
def route_kernel(
    scores: tl.tensor,
    expert_scales: tl.tensor,
    positions: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    row_count: tl.tensor,
    TOP_K: tl.constexpr,
    TILE_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, experts, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    left = tl.load(scores + rows * WIDTH + experts, mask, other=0.0).to(tl.float32)
    left = tl.where(tl.abs(left) < _LARGEST_SCORE, left, 0.0)  # A row of NaN must still name experts that exist.
    left = tl.where(experts < WIDTH, left, float("-inf"))
    ranks = tl.arange(0, TILE_K)[None, :]
    ids = tl.zeros((TILE_ROWS, TILE_K), tl.int32)
    best = tl.full((TILE_ROWS, TILE_K), float("-inf"), tl.float32)
    for rank in tl.static_range(TOP_K):
        score, expert = tl.max(left, 1, return_indices=True)
        ids = tl.where(ranks == rank, expert[:, None], ids)
        best = tl.where(ranks == rank, score[:, None], best)
        left = tl.where(experts == expert[:, None], float("-inf"), left)
    weights = tl.exp(best - tl.max(best, 1)[:, None])
    weights *= tl.load(expert_scales + ids) / tl.sum(weights, 1)[:, None]
    is_padding = tl.load(positions + rows, rows < row_count, other=-1) < 0
    stored = (rows < row_count) & (ranks < TOP_K)
    tl.store(topk_ids + rows * TOP_K + ranks, tl.where(is_padding, -1, ids), stored)
    tl.store(topk_weights + rows * TOP_K + ranks, weights, stored)


@triton.jit(do_not_specialize=["choice_count"])
def sort_kernel(
    topk_ids: tl.tensor, order: tl.tensor, counts: tl.tensor, choice_count: tl.tensor, TILE: tl.constexpr
) -> None:
    # A counting sort with one program for each expert. It needs no atomics, so the order is always the same.
    expert = tl.program_id(0)
    lower = tl.zeros((TILE,), tl.int32)
    for start in dynamic_range(0, choice_count, TILE):
        choices = start + tl.arange(0, TILE)
        ids = tl.load(topk_ids + choices, choices < choice_count, other=-1)
        lower += ((ids >= 0) & (ids < expert)).to(tl.int32)
    first = tl.sum(lower)
    end = first
    for start in dynamic_range(0, choice_count, TILE):
        choices = start + tl.arange(0, TILE)
        own = tl.load(topk_ids + choices, choices < choice_count, other=-1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, choices, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit(do_not_specialize=["row_count"])
def sum_parts_kernel(
    parts: tl.tensor,
    topk_ids: tl.tensor,
    total_out: tl.tensor,
    row_count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    total = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    for choice in tl.static_range(TOP_K):
        expert = tl.load(topk_ids + rows * TOP_K + choice, rows < row_count, other=-1)
        is_own = mask & (expert >= 0) & (expert < EXPERTS)
        total += tl.load(parts + (rows * TOP_K + choice) * WIDTH + columns, is_own, other=0.0).to(tl.float32)
    tl.store(total_out + rows * WIDTH + columns, total, mask)
