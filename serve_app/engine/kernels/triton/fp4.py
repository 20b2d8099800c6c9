"""fp4.py on Blackwell's tensor cores, which take E2M1 codes and their e4m3 scales as the checkpoint stores them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.checkpoints.formats import E2M1_MAGNITUDES, NVFP4_GROUP
from serve_app.engine.kernels import matrix
from serve_app.engine.kernels.triton.common import launch, row_tile, row_tiling

_GROUP = tl.constexpr(NVFP4_GROUP)
_E2M1_MAX = tl.constexpr(E2M1_MAGNITUDES[-1])
_FP8_MAX = tl.constexpr(matrix.FP8_MAX)
_SMALLEST_SCALE = tl.constexpr(matrix.SMALLEST_SCALE)


def round_to_fp4(rows: Tensor, topk_ids: Tensor, calibrated_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and group scales, in one row for each choice, since each expert has its own calibrated scale."""
    choices = topk_ids.numel()
    width = rows.shape[1]
    codes = rows.new_empty(choices, width // 2, dtype=torch.uint8)
    scales = rows.new_empty(choices, width // NVFP4_GROUP, dtype=matrix.FP8)
    programs, tiles = row_tiling(choices, width)
    launch(
        round_kernel,
        (programs,),
        *(rows, topk_ids, calibrated_scales, codes, scales, choices),
        EXPERTS=len(calibrated_scales),
        CHOICES_PER_ROW=choices // len(rows),
        **tiles,
    )
    return codes, scales


@triton.jit(do_not_specialize=["choice_count"])
def round_kernel(
    rows: tl.tensor,
    topk_ids: tl.tensor,
    calibrated_scales: tl.tensor,
    codes_out: tl.tensor,
    scales_out: tl.tensor,
    choice_count: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    choices, columns, mask = row_tile(choice_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    experts = tl.load(topk_ids + choices, choices < choice_count, other=-1)
    is_own = (experts >= 0) & (experts < EXPERTS)
    values = tl.load(rows + choices // CHOICES_PER_ROW * WIDTH + columns, mask & is_own, other=0.0).to(tl.float32)
    # 16-bit inputs often fall exactly on a tie. The usual division is approximate, and would tip those at random.
    values = tl.div_rn(values, tl.load(calibrated_scales + experts, is_own, other=1.0))
    groups = tl.reshape(values, (TILE_ROWS, TILE_WIDTH // _GROUP, _GROUP))
    scales = tl.minimum(tl.div_rn(tl.max(tl.abs(groups), 2), _E2M1_MAX), _FP8_MAX).to(tl.float8e4nv)
    size = tl.div_rn(tl.abs(groups), tl.maximum(scales.to(tl.float32), _SMALLEST_SCALE)[:, :, None])
    # A code counts the midpoints below its size, and a tie goes to the even one.
    codes = (
        (size > 0.25).to(tl.int32) + (size > 1.25).to(tl.int32) + (size > 2.5).to(tl.int32) + (size > 5).to(tl.int32)
    )
    codes += (size >= 0.75).to(tl.int32) + (size >= 1.75).to(tl.int32) + (size >= 3.5).to(tl.int32)
    codes += tl.where(groups < 0, 8, 0)
    low, high = tl.split(tl.reshape(codes, (TILE_ROWS, TILE_WIDTH // 2, 2)))

    pairs = tl.arange(0, TILE_WIDTH // 2)[None, :]
    tl.store(codes_out + choices * (WIDTH // 2) + pairs, (low | high << 4).to(tl.uint8), is_own & (pairs < WIDTH // 2))
    places = tl.arange(0, TILE_WIDTH // _GROUP)[None, :]
    tl.store(scales_out + choices * (WIDTH // _GROUP) + places, scales, is_own & (places < WIDTH // _GROUP))


@triton.jit
def fp4_tile_product(
    inputs: tl.tensor,  # These two are as `round_to_fp4` gives them.
    input_scales: tl.tensor,
    weights: tl.tensor,  # These three are a `Matrix` of [columns, DEPTH].
    weight_scales: tl.tensor,
    group_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[columns, rows] in float32, but for the calibrated scale."""
    rows = rows.to(tl.int64)
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for tile in tl.range((DEPTH + TILE_DEPTH - 1) // TILE_DEPTH, num_stages=STAGES):
        pairs = tile * (TILE_DEPTH // 2) + tl.arange(0, TILE_DEPTH // 2)
        groups = tile * (TILE_DEPTH // _GROUP) + tl.arange(0, TILE_DEPTH // _GROUP)
        weight = _load(weights, columns[:, None], pairs[None, :], DEPTH // 2, DEPTH % TILE_DEPTH)
        row = _load(inputs, rows[None, :], pairs[:, None], DEPTH // 2, DEPTH % TILE_DEPTH)
        of_weights = _load(group_scales, columns[:, None], groups[None, :], DEPTH // _GROUP, DEPTH % TILE_DEPTH)
        of_rows = _load(input_scales, rows[:, None], groups[None, :], DEPTH // _GROUP, DEPTH % TILE_DEPTH)
        total = tl.dot_scaled(weight, of_weights, "e2m1", row, of_rows, "e2m1", total)
    return total * tl.load(weight_scales + columns)[:, None]


@triton.jit
def _load(
    start: tl.tensor, lines: tl.tensor, within: tl.tensor, LENGTH: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    pointers = start + lines * LENGTH + within
    return tl.load(pointers, within < LENGTH, other=0.0) if MASKED else tl.load(pointers)
