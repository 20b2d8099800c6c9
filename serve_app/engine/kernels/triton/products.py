"""One tile of a product with weights in any format, which the dense kernel and the experts' kernel share.

FP8 weights meet FP8 rows on the tensor cores from sm_89 on. Older cards decode them in registers, and every card does
so with 4-bit weights, unless their rows are rounded to 4 bits too: see fp4.py.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from serve_app.checkpoints.formats import FORMATS
from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.engine.kernels.rows import INPUT_GROUP, RowFormat, Rows, in_fp8, unrounded
from serve_app.engine.kernels.tiles import Tiles

_SHALLOWEST_TILE = 64
_E2M1_BITS = tl.constexpr(0x81C00000 - 2**32)  # as a signed integer
_BITS_OF_2_TO_THE_23 = tl.constexpr(0x4B000000)  # in float32


def backend_name(formats: set[str], native_fp8: bool) -> str:
    labels = {name: format.kernel_label for name, format in FORMATS.items() if name in formats}
    if native_fp8 and "fp8" in labels:
        labels["fp8"] = "FP8 tensor cores"
    used = ", ".join(label for label in labels.values() if label)
    return f"triton ({used})" if used else "triton"


def row_format(matrix: Matrix, native_fp8: bool) -> RowFormat:
    """In which `tile_product` takes the rows that meet this matrix."""
    if native_fp8 and matrix.format == "fp8":
        return "fp8"
    return "plain"


def product_operands(
    rows: Rows, matrix: Matrix, native_fp8: bool, tiles: Tiles
) -> tuple[tuple[Any, ...], dict[str, int]]:
    """The first five arguments of a kernel that calls `tile_product`, and the constants that go with them."""
    if row_format(matrix, native_fp8) == "fp8":
        rounded = in_fp8(rows)
        inputs = rounded.values
        input_scales = rounded.scales
        input_groups = input_scales.shape[1]
    else:
        inputs = unrounded(rows)
        input_scales = None
        input_groups = 1
        # Cards before sm_89 have no FP8 type, so whatever the kernel decodes itself goes as bytes.
        matrix = matrix.map(_fp8_as_bytes)
    if matrix.packed:  # The interpreter gets a CPU's, which are stored by columns.
        matrix = matrix.map(torch.Tensor.contiguous)
    weights = matrix.values
    group_scales = matrix.group_scales
    depth = inputs.shape[1]
    tile_depth = tiles.depth if input_groups == 1 else INPUT_GROUP
    while depth % tile_depth and tile_depth > _SHALLOWEST_TILE:  # A depth that the tiles divide needs no mask.
        tile_depth //= 2
    return (inputs, input_scales, weights, matrix.scales, group_scales), {
        "DEPTH": depth,
        "INPUT_GROUPS": input_groups,
        "GROUP": 0 if group_scales is None else depth // group_scales.shape[-1],
        "COLUMN_STRIDE": weights.stride(-2),
        "DEPTH_STRIDE": weights.stride(-1),
        "TILE_ROWS": tiles.rows,
        "TILE_COLUMNS": tiles.columns,
        "TILE_DEPTH": tile_depth,
        "num_warps": tiles.warps,
        "STAGES": tiles.stages,
    }


def _fp8_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == FP8:
        return tensor.view(torch.uint8)
    return tensor


@triton.jit
def tile_product(
    inputs: tl.tensor,  # [rows, DEPTH]
    input_scales: tl.tensor,  # [rows, INPUT_GROUPS] if the inputs are FP8, else None
    weights: tl.tensor,  # These three are a `Matrix` of [columns, DEPTH].
    weight_scales: tl.tensor,
    group_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    INPUT_GROUPS: tl.constexpr,  # 1, or one for each tile of the depth
    GROUP: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[columns, rows] in float32. The indices must all exist.

    The weights are the left operand because Hopper's FP8 instruction needs 64 rows there, and an expert has about 24.
    """
    weights += columns[:, None] * COLUMN_STRIDE
    inputs += rows.to(tl.int64)[None, :] * DEPTH
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    # Named on the loop, the stages apply to the inputs' scales too, and not only to what the tensor cores read.
    for tile in tl.range((DEPTH + TILE_DEPTH - 1) // TILE_DEPTH, num_stages=STAGES):
        depth = tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH)
        row = _load_along(inputs, depth[:, None], 1, DEPTH, DEPTH % TILE_DEPTH)
        if group_scales is not None:
            weight = _unpack(
                weights, group_scales + columns[:, None] * (DEPTH // GROUP), tile, DEPTH, GROUP, TILE_DEPTH
            )
        else:
            weight = _load_along(weights, depth[None, :], DEPTH_STRIDE, DEPTH, DEPTH % TILE_DEPTH)
        # FP8 tensor cores sum in less than float32, so each tile is added apart. Triton's own option for that,
        # max_num_imprecise_acc, makes ptxas serialise Hopper's instructions.
        if INPUT_GROUPS > 1:
            total += tl.dot(weight, row) * tl.load(input_scales + rows * INPUT_GROUPS + tile)[None, :]
        elif input_scales is not None:
            total += tl.dot(weight, row)
        elif weight.dtype == tl.uint8:
            total = tl.dot(_decode_fp8(weight).to(row.dtype), row, total, input_precision="ieee")
        else:
            total = tl.dot(weight.to(row.dtype), row, total, input_precision="ieee")
    if INPUT_GROUPS > 1:
        total *= tl.load(weight_scales + columns)[:, None]
    elif input_scales is not None:
        total *= tl.load(weight_scales + columns)[:, None] * tl.load(input_scales + rows)[None, :]
    elif weight_scales is not None:
        total *= 256 * tl.load(weight_scales + columns)[:, None]  # for `_decode_fp8`
    return total


@triton.jit
def _load_along(
    pointers: tl.tensor, offsets: tl.tensor, STRIDE: tl.constexpr, LENGTH: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    pointers += offsets * STRIDE
    return tl.load(pointers, offsets < LENGTH, other=0.0) if MASKED else tl.load(pointers)


@triton.jit
def _unpack(
    weights: tl.tensor,  # [columns, 1]: where each column's bytes start
    group_scales: tl.tensor,  # and its scales
    tile: tl.tensor,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """[columns, TILE_DEPTH] in float32. Each code's bits are moved into a float, since conversions are slower."""
    COLUMNS: tl.constexpr = weights.shape[0]
    GROUPS: tl.constexpr = (TILE_DEPTH + GROUP - 1) // GROUP
    pairs = tile * (TILE_DEPTH // 2) + tl.arange(0, TILE_DEPTH // 2)
    groups = tile * GROUPS // ((GROUP + TILE_DEPTH - 1) // TILE_DEPTH) + tl.arange(0, GROUPS)
    packed = _load_along(weights, pairs[None, :], 1, DEPTH // 2, DEPTH % TILE_DEPTH).to(tl.int32)
    scales = _load_along(group_scales, groups[None, :], 1, DEPTH // GROUP, DEPTH % TILE_DEPTH)
    if scales.dtype == tl.uint8:
        # E2M1's sign goes to the top, and its other bits to where the exponent ends: 2^-126 of its value.
        values = (tl.join(packed << 28, packed << 24) >> 6 & _E2M1_BITS).to(tl.float32, bitcast=True)
        scales = _decode_fp8(scales).to(tl.float32) * 2.0**126
    else:
        # With these bits above it, an integer reads as 2^23 more.
        codes = tl.join(packed & 15, packed >> 4)
        values = (codes | _BITS_OF_2_TO_THE_23).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    scaled = tl.reshape(values, (COLUMNS, GROUPS, TILE_DEPTH // GROUPS)) * scales.to(tl.float32)[:, :, None]
    return tl.reshape(scaled, (COLUMNS, TILE_DEPTH))


@triton.jit
def _decode_fp8(bits: tl.tensor) -> tl.tensor:
    """e4m3's bits, moved into a float16, give its value over 256."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
