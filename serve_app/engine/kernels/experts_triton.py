"""The experts' products on a GPU: grouped, with no padding in memory and no host sync, so they fit a CUDA graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import fp8
from serve_app.engine.kernels.activation import gated
from serve_app.engine.kernels.matrix import ExpertMatrix, Experts

_TILE_COLUMNS = 128
_TILE_DEPTH_BYTES = 128


@triton.jit
def _decode_fp8(bits: tl.tensor) -> tl.tensor:
    # For cards without FP8: e4m3's bits, moved into a float16, give the value over 256.
    wide = bits.to(tl.uint16)
    moved = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
    return moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def grouped_product(
    inputs: tl.tensor,  # [choices / CHOICES_PER_INPUT, DEPTH]
    input_scales: tl.tensor,  # one for each input, if NATIVE_FP8
    weights: tl.tensor,  # [experts, COLUMNS, DEPTH]
    weight_scales: tl.tensor,  # [experts, COLUMNS], if SCALED
    outputs: tl.tensor,  # [choices, COLUMNS]
    order: tl.tensor,  # the choices, sorted by expert
    tiles: tl.tensor,  # [tiles, 3]: an expert, and a range of `order`
    CHOICES_PER_INPUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile of rows, and then an expert, so both are read from the cache.
    tile = tiles + 3 * tl.program_id(1)
    expert, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if start >= end:
        return
    places = start + tl.arange(0, TILE_ROWS)
    choices = tl.load(order + places, mask=places < end, other=0)
    rows = choices // CHOICES_PER_INPUT
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    weight_rows = expert * COLUMNS + columns
    in_rows, in_columns = (places < end)[:, None], (columns < COLUMNS)[None, :]

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for offset in range(0, DEPTH, TILE_DEPTH):
        depth = offset + tl.arange(0, TILE_DEPTH)
        left_mask, right_mask = in_rows & (depth < DEPTH)[None, :], in_columns & (depth < DEPTH)[:, None]
        left = tl.load(inputs + rows[:, None] * DEPTH + depth[None, :], mask=left_mask, other=0.0)
        right = tl.load(weights + weight_rows[None, :] * DEPTH + depth[:, None], mask=right_mask, other=0.0)
        if NATIVE_FP8:
            total += tl.dot(left, right)  # Added outside: FP8 tensor cores accumulate in less than float32.
        elif SCALED:
            total = tl.dot(left, _decode_fp8(right).to(left.dtype), total, input_precision="ieee")
        else:
            total = tl.dot(left, right, total, input_precision="ieee")
    if SCALED:
        total *= tl.load(weight_scales + weight_rows[None, :], mask=in_columns, other=0.0)
    if NATIVE_FP8:
        total *= tl.load(input_scales + rows)[:, None]
    targets = outputs + choices[:, None] * COLUMNS + columns[None, :]
    tl.store(targets, total.to(outputs.dtype.element_ty), mask=in_rows & in_columns)


class TritonExperts:
    """With `native_fp8`, FP8 experts also get FP8 inputs, quantised row by row."""

    def __init__(self, native_fp8: bool = False) -> None:
        self._native_fp8 = native_fp8

    def __call__(self, rows: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts) -> Tensor:
        expert_count = len(experts.down.values)
        # A tile reads its expert's weights, so it should hold all the rows of a typical expert.
        tile_rows = 32 if topk_ids.numel() <= 16 * expert_count else 64
        by_expert, order = topk_ids.flatten().to(torch.int16).sort()  # Narrow keys take fewer radix passes.
        tiles = _tiles(by_expert, expert_count, tile_rows)
        inner = gated(self._product(rows, experts.gate_up, order, tiles, tile_rows))
        outputs = self._product(inner, experts.down, order, tiles, tile_rows).view(*topk_ids.shape, -1)
        return (topk_weights.to(rows.dtype)[:, None] @ outputs)[:, 0]

    def _product(self, inputs: Tensor, matrix: ExpertMatrix, order: Tensor, tiles: Tensor, tile_rows: int) -> Tensor:
        _, columns, depth = matrix.values.shape
        outputs = inputs.new_empty(len(order), columns)
        scaled = matrix.scales is not None
        native = scaled and self._native_fp8
        weights = matrix.values.view(torch.uint8) if scaled and not native else matrix.values
        left, input_scales = fp8.quantize(inputs) if native else (inputs, None)
        with torch.cuda.device_of(inputs):
            grouped_product[triton.cdiv(columns, _TILE_COLUMNS), len(tiles)](
                *(left.contiguous(), input_scales, weights, matrix.scales, outputs, order, tiles),
                CHOICES_PER_INPUT=len(order) // len(inputs),
                COLUMNS=columns,
                DEPTH=depth,
                SCALED=scaled,
                NATIVE_FP8=native,
                TILE_ROWS=tile_rows,
                TILE_COLUMNS=_TILE_COLUMNS,
                TILE_DEPTH=_TILE_DEPTH_BYTES // left.element_size(),
            )
        return outputs


def _tiles(by_expert: Tensor, expert_count: int, tile_rows: int) -> Tensor:
    """As many tiles as any routing could need. Those to spare have an empty range."""
    device = by_expert.device
    bounds = torch.searchsorted(by_expert, torch.arange(expert_count + 1, dtype=by_expert.dtype, device=device))
    tile_counts = (bounds.diff() + tile_rows - 1) // tile_rows
    tile_ends = tile_counts.cumsum(0)
    index = torch.arange(len(by_expert) // tile_rows + min(expert_count, len(by_expert)), device=device)
    expert = torch.searchsorted(tile_ends, index, right=True).clamp_(max=expert_count - 1)
    start = bounds[expert] + (index - (tile_ends - tile_counts)[expert]) * tile_rows
    return torch.stack([expert, start, bounds[expert + 1]], dim=1)
