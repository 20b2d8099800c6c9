"""The experts in Triton: two grouped products, with no padding in memory and no host sync, so they fit in a graph.

The first product gathers its rows and applies the gated GELU, and for FP8 tensor cores it rounds what it writes. The
second applies the routing weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.engine.kernels.rows import INPUT_GROUP, Fp8Rows, RowFormat, Rows, tensors_of, unrounded
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import Entry, Tiles, TileTable, fp4_entry, product_entry
from serve_app.engine.kernels.triton import routing as routing_triton
from serve_app.engine.kernels.triton.common import find_tile, gelu, launch
from serve_app.engine.kernels.triton.fp4 import fp4_tile_product, round_to_fp4
from serve_app.engine.kernels.triton.products import backend_name, product_operands, row_format, tile_product
from serve_app.engine.kernels.triton.rows import fp8_scale

_INPUT_GROUP = tl.constexpr(INPUT_GROUP)
_FEWEST_COUNTS = 128  # that a program reads. With only the 16 of one rank in eight, the largest tiles spill.


class TritonExperts(Experts):
    capturable = True

    def __init__(self, target: Target, formats: set[str], native_fp8: bool, table: TileTable | None = None) -> None:
        self.name = backend_name(formats, native_fp8)
        self.native_fp8 = native_fp8
        self._table = table or TileTable(target)

    def input_format(self, matrix: Matrix) -> RowFormat:
        return row_format(matrix, self.native_fp8)

    def parts(self, top_k: int) -> int:
        return top_k

    def entry(self, matrix: Matrix, rows: int) -> Entry:
        """Of the table of tiles."""
        return product_entry("experts", matrix.format, self.native_fp8, rows)

    def route(self, scores: Tensor, expert_scales: Tensor, top_k: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        return routing_triton.route(scores, expert_scales, top_k, positions)

    def apply(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        experts, hidden, width = down.shape
        order, counts = routing_triton.sort_by_expert(topk_ids, experts)
        inner: Rows
        if self.input_format(gate_up) == self.input_format(down) == "fp8":
            # A program has only some of a row's columns, so each group of them gets a scale of its own.
            groups = triton.cdiv(width, INPUT_GROUP)
            scales = order.new_empty(len(order), groups, dtype=torch.float32)
            inner = Fp8Rows(order.new_empty(len(order), width, dtype=FP8), scales, rows.dtype)
        else:
            inner = order.new_empty(len(order), width, dtype=rows.dtype)
        outputs = order.new_empty(len(order), hidden, dtype=rows.dtype)
        self._multiply(rows, gate_up, inner, order, counts, topk_ids, None)
        self._multiply(inner, down, outputs, order, counts, topk_ids, topk_weights)
        return outputs.view(*topk_ids.shape, hidden)

    def apply_share(self, rows: Rows, topk_ids: Tensor, topk_weights: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        parts = self.apply(rows, topk_ids, topk_weights, gate_up, down)  # It leaves the other ranks' parts unwritten.
        return routing_triton.sum_own_parts(parts, topk_ids, len(down.values))[:, None]

    def _multiply(
        self,
        inputs: Rows,
        matrix: Matrix,
        outputs: Rows,
        order: Tensor,
        counts: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor | None,
    ) -> None:
        experts, columns, _ = matrix.shape
        choices = len(order)
        tiles = self._table.chosen(self.entry(matrix, len(topk_ids)), inputs.dtype)
        operands, constants = self._operands(inputs, matrix, topk_ids, tiles)
        plain, values, scales = tensors_of(outputs)
        written = plain if values is None else values
        launch(
            grouped_kernel,
            (triton.cdiv(columns, tiles.columns), choices // tiles.rows + min(experts, choices)),
            *(*operands, written, scales, order, counts, topk_weights),
            EXPERTS=experts,
            EXPERT_STRIDE=matrix.values.stride(0),
            COLUMNS=columns,
            CHOICES_PER_ROW=choices // len(operands[0]),
            TILE_EXPERTS=max(triton.next_power_of_2(experts), _FEWEST_COUNTS),
            **constants,
        )

    def _operands(
        self, inputs: Rows, matrix: Matrix, topk_ids: Tensor, tiles: Tiles
    ) -> tuple[tuple[Any, ...], dict[str, int]]:
        """The first six arguments of `grouped_kernel`, and the constants that go with them."""
        operands, constants = product_operands(inputs, matrix, self.native_fp8, tiles)
        return (*operands, None), constants


class TritonFp4Experts(TritonExperts):
    """A matrix with calibrated scales has its inputs rounded, in a launch of their own."""

    rounds_to_fp4 = True

    def __init__(self, target: Target, table: TileTable | None = None) -> None:
        super().__init__(target, set(), native_fp8=False, table=table)
        self.name = "triton (FP4 tensor cores)"

    def entry(self, matrix: Matrix, rows: int) -> Entry:
        if matrix.input_scales is None:
            return super().entry(matrix, rows)
        return fp4_entry(rows)

    def _operands(
        self, inputs: Rows, matrix: Matrix, topk_ids: Tensor, tiles: Tiles
    ) -> tuple[tuple[Any, ...], dict[str, int]]:
        if matrix.input_scales is None:
            return super()._operands(inputs, matrix, topk_ids, tiles)
        (_, _, weights, weight_scales, group_scales), constants = product_operands(inputs, matrix, False, tiles)
        codes, scales = round_to_fp4(unrounded(inputs), topk_ids, matrix.input_scales)
        return (codes, scales, weights, weight_scales, group_scales.view(FP8), matrix.input_scales), constants


@triton.jit
def grouped_kernel(
    inputs: tl.tensor,  # [choices / CHOICES_PER_ROW, DEPTH]
    input_scales: tl.tensor,
    weights: tl.tensor,  # [EXPERTS, COLUMNS, DEPTH]
    weight_scales: tl.tensor,
    group_scales: tl.tensor,
    calibrated_scales: tl.tensor,  # [EXPERTS] if the inputs are FP4, else None
    outputs: tl.tensor,  # one row for each choice
    output_scales: tl.tensor,  # if those are in FP8, else None
    order: tl.tensor,
    counts: tl.tensor,
    topk_weights: tl.tensor,  # None in the first product, whose columns are gates and then ups
    EXPERTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    INPUT_GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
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
    operands = (inputs, input_scales, weights, weight_scales, group_scales, choices // CHOICES_PER_ROW, read)
    if calibrated_scales is None:
        total = tile_product(*operands, DEPTH, INPUT_GROUPS, GROUP, COLUMN_STRIDE, DEPTH_STRIDE, TILE_DEPTH, STAGES)
    else:
        total = fp4_tile_product(*operands, DEPTH, TILE_DEPTH, STAGES) * tl.load(calibrated_scales + expert)
    total = tl.trans(total)

    if topk_weights is None:
        gate, up = tl.split(tl.reshape(total, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        pairs = tl.program_id(0) * (TILE_COLUMNS // 2) + tl.arange(0, TILE_COLUMNS // 2)
        inner = gelu(gate) * up
        if output_scales is not None:
            inner = _scale_groups(
                tl.where(pairs[None, :] < COLUMNS // 2, inner, 0.0), output_scales, choices, exists, COLUMNS // 2
            )
        _store_tile(outputs, inner, choices, exists, pairs, COLUMNS // 2)
    else:
        _store_tile(outputs, total * tl.load(topk_weights + choices)[:, None], choices, exists, columns, COLUMNS)


@triton.jit
def _scale_groups(
    tile: tl.tensor, scales_out: tl.tensor, rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Stores each group's scale, and returns the tile in FP8's range."""
    GROUPS: tl.constexpr = tile.shape[1] // _INPUT_GROUP
    grouped = tl.reshape(tile, (tile.shape[0], GROUPS, _INPUT_GROUP))
    scales = fp8_scale(tl.max(tl.abs(grouped), 2))
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    _store_tile(scales_out, scales, rows, exists, groups, (WIDTH + _INPUT_GROUP - 1) // _INPUT_GROUP)
    return tl.reshape(grouped * (1 / scales)[:, :, None], tile.shape)


@triton.jit
def _store_tile(
    outputs: tl.tensor, tile: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    mask = exists[:, None] & (columns < WIDTH)[None, :]
    tl.store(outputs + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile.to(outputs.dtype.element_ty), mask)
