"""The experts in Triton: two grouped products, with no padding in memory and no host sync, so they fit in a graph.

The first product gathers its rows and applies the gated GELU. The second applies the routing weights.
"""

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import routing_triton
from serve_app.engine.kernels.common_triton import find_tile, gelu, launch
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.products_triton import backend_name, product_operands, tile_product
from serve_app.engine.kernels.target import Target


class TritonExperts(Experts):
    capturable = True

    def __init__(self, target: Target, formats: set[str], native_fp8: bool) -> None:
        self.name = backend_name(formats, native_fp8)
        self._target, self._native_fp8 = target, native_fp8

    def route(self, scores: Tensor, expert_scales: Tensor, top_k: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        return routing_triton.route(scores, expert_scales, top_k, positions)

    def apply(self, rows: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        order, counts = routing_triton.sort_by_expert(topk_ids, len(down.values))
        inner = self._multiply(rows, gate_up, order, counts, None)
        return self._multiply(inner, down, order, counts, topk_weights).view(*topk_ids.shape, -1)

    def _multiply(
        self, rows: Tensor, matrix: Matrix, order: Tensor, counts: Tensor, topk_weights: Tensor | None
    ) -> Tensor:
        experts, columns, _ = matrix.values.shape
        choices, gated = len(order), topk_weights is None
        outputs = rows.new_empty(choices, columns // 2 if gated else columns)
        # Each tile reads its expert's weights again, so it should hold all the rows of a typical expert.
        tile_rows = 16 if choices <= 4 * experts else 32 if choices <= 16 * experts else 64
        # One token reaches only a few experts, and wide tiles would make too few programs to occupy a card.
        tile_columns = 64 if 8 * choices <= experts else 128
        operands, constants = product_operands(rows, matrix, self._target, self._native_fp8, tile_rows, tile_columns)
        launch(
            grouped_kernel,
            (triton.cdiv(columns, tile_columns), choices // tile_rows + min(experts, choices)),
            *(*operands, outputs, order, counts, topk_weights),
            EXPERTS=experts,
            EXPERT_STRIDE=matrix.values.stride(0),
            COLUMNS=columns,
            CHOICES_PER_ROW=choices // len(rows),
            TILE_EXPERTS=triton.next_power_of_2(experts),
            **constants,
        )
        return outputs


@triton.jit
def grouped_kernel(
    inputs: tl.tensor,  # [choices / CHOICES_PER_ROW, DEPTH]
    input_scales: tl.tensor,
    weights: tl.tensor,  # [EXPERTS, COLUMNS, DEPTH]
    weight_scales: tl.tensor,
    group_scales: tl.tensor,
    outputs: tl.tensor,  # one row for each choice
    order: tl.tensor,
    counts: tl.tensor,
    topk_weights: tl.tensor,  # None in the first product, whose columns are gates and then ups
    EXPERTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile of rows, and then an expert, so both are read from the cache.
    experts = tl.arange(0, TILE_EXPERTS)
    all_counts = tl.load(counts + experts, experts < EXPERTS, other=0)
    expert, first = find_tile(all_counts, tl.program_id(1), TILE_ROWS)
    if expert >= EXPERTS:
        return
    ranks = first + tl.arange(0, TILE_ROWS)
    exists = ranks < tl.load(counts + expert)
    choices = tl.load(order + tl.sum(tl.where(experts < expert, all_counts, 0)) + ranks, exists, other=0)

    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    read = tl.minimum(columns, COLUMNS - 1)
    if topk_weights is None:  # Read gates and ups in turn, so that a tile has both halves of each pair.
        read = read // 2 + read % 2 * (COLUMNS // 2)
    weights += expert.to(tl.int64) * EXPERT_STRIDE
    if weight_scales is not None:
        weight_scales += expert * COLUMNS
    if group_scales is not None:
        group_scales += expert * (COLUMNS * (DEPTH // GROUP))
    total = tile_product(
        inputs,
        input_scales,
        weights,
        weight_scales,
        group_scales,
        choices // CHOICES_PER_ROW,
        read,
        DEPTH,
        GROUP,
        COLUMN_STRIDE,
        DEPTH_STRIDE,
        TILE_DEPTH,
    )
    total = tl.trans(total)

    if topk_weights is None:
        gate, up = tl.split(tl.reshape(total, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        pairs = tl.program_id(0) * (TILE_COLUMNS // 2) + tl.arange(0, TILE_COLUMNS // 2)
        _store_tile(outputs, gelu(gate) * up, choices, exists, pairs, COLUMNS // 2)
    else:
        _store_tile(outputs, total * tl.load(topk_weights + choices)[:, None], choices, exists, columns, COLUMNS)


@triton.jit
def _store_tile(
    outputs: tl.tensor, tile: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    mask = exists[:, None] & (columns < WIDTH)[None, :]
    tl.store(outputs + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile, mask)
