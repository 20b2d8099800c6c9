"""norms.py in Triton: one launch for each function, with a row held in registers throughout."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.rows import RowFormat, Rows, empty_rows, tensors_of
from serve_app.engine.kernels.triton.common import gelu, launch, row_tile, row_tiling
from serve_app.engine.kernels.triton.rows import store_rows


class TritonNorms(Norms):
    name = "triton"

    def rms_norm(self, rows: Tensor, weight: Tensor | None, eps: float, format: RowFormat = "plain") -> Rows:
        normed = empty_rows(rows, rows.shape, format)
        programs, tiles = row_tiling(*rows.shape)
        launch(rms_norm_kernel, (programs,), rows, weight, eps, *tensors_of(normed), len(rows), **tiles)
        return normed

    def gated_gelu(self, gate_up: Tensor, format: RowFormat = "plain") -> Rows:
        gated = empty_rows(gate_up, (len(gate_up), gate_up.shape[1] // 2), format)
        programs, tiles = row_tiling(*gated.shape)
        launch(gated_gelu_kernel, (programs,), gate_up, *tensors_of(gated), len(gate_up), **tiles)
        return gated

    def after_attention(
        self,
        hidden: Tensor,
        attended: Tensor,
        post_norm: Tensor,
        next_norms: Tensor,
        eps: float,
        formats: Sequence[RowFormat] = ("plain",) * 3,
    ) -> tuple[Tensor, Sequence[Rows]]:
        stream = torch.empty_like(hidden)
        normed = [empty_rows(hidden, hidden.shape, format) for format in formats]
        programs, tiles = row_tiling(*hidden.shape)
        outputs = [tensor for rows in normed for tensor in tensors_of(rows)]
        arguments = hidden, attended, post_norm, next_norms, eps, stream, *outputs, len(hidden)
        launch(after_attention_kernel, (programs,), *arguments, **tiles)
        return stream, normed

    def after_feedforward(
        self,
        hidden: Tensor,
        dense: Tensor,
        routed: Tensor,
        post_norms: Tensor,
        layer_scalars: Tensor,
        is_canvas: Tensor,
        next_norm: Tensor,
        eps: float,
        format: RowFormat = "plain",
    ) -> tuple[Tensor, Rows]:
        stream = torch.empty_like(hidden)
        normed = empty_rows(hidden, hidden.shape, format)
        programs, tiles = row_tiling(*hidden.shape)
        arguments = (
            hidden,
            dense,
            routed,
            post_norms,
            layer_scalars,
            is_canvas,
            next_norm,
            eps,
            stream,
            *tensors_of(normed),
            len(hidden),
        )
        launch(after_feedforward_kernel, (programs,), *arguments, PARTS=routed.shape[1], **tiles)
        return stream, normed


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _normed(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    plain: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    normed = _normed(_load(inputs + rows * WIDTH + columns, mask), eps, WIDTH)
    if weight is not None:
        normed *= _load(weight + columns, columns < WIDTH)
    store_rows(normed, plain, values, scales, rows, columns, row_count, WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def gated_gelu_kernel(
    gate_up: tl.tensor,
    plain: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    gates = gate_up + rows * (2 * WIDTH) + columns
    gated = gelu(_load(gates, mask)) * _load(gates + WIDTH, mask)
    store_rows(gated, plain, values, scales, rows, columns, row_count, WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def after_attention_kernel(
    hidden: tl.tensor,
    attended: tl.tensor,
    post_norm: tl.tensor,
    next_norms: tl.tensor,
    eps: tl.tensor,
    stream_out: tl.tensor,
    dense_plain: tl.tensor,
    dense_values: tl.tensor,
    dense_scales: tl.tensor,
    router_plain: tl.tensor,
    router_values: tl.tensor,
    router_scales: tl.tensor,
    expert_plain: tl.tensor,
    expert_values: tl.tensor,
    expert_scales: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    at = rows * WIDTH + columns
    in_width = columns < WIDTH
    added = _normed(_load(attended + at, mask), eps, WIDTH) * _load(post_norm + columns, in_width)
    stream = _load(hidden + at, mask) + added
    tl.store(stream_out + at, stream, mask)
    normed = _normed(stream, eps, WIDTH)
    for_dense = normed * _load(next_norms + columns, in_width)
    for_router = normed * _load(next_norms + WIDTH + columns, in_width)
    for_experts = normed * _load(next_norms + 2 * WIDTH + columns, in_width)
    store_rows(for_dense, dense_plain, dense_values, dense_scales, rows, columns, row_count, WIDTH)
    store_rows(for_router, router_plain, router_values, router_scales, rows, columns, row_count, WIDTH)
    store_rows(for_experts, expert_plain, expert_values, expert_scales, rows, columns, row_count, WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def after_feedforward_kernel(
    hidden: tl.tensor,
    dense: tl.tensor,
    routed: tl.tensor,
    post_norms: tl.tensor,
    layer_scalars: tl.tensor,
    is_canvas: tl.tensor,
    next_norm: tl.tensor,
    eps: tl.tensor,
    stream_out: tl.tensor,
    plain: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    at = rows * WIDTH + columns
    in_width = columns < WIDTH
    summed = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    for part in tl.static_range(PARTS):
        summed += _load(routed + (rows * PARTS + part) * WIDTH + columns, mask)
    both = _normed(_load(dense + at, mask), eps, WIDTH) * _load(post_norms + columns, in_width)
    both += _normed(summed, eps, WIDTH) * _load(post_norms + WIDTH + columns, in_width)
    added = _normed(both, eps, WIDTH) * _load(post_norms + 2 * WIDTH + columns, in_width)
    scalar = tl.load(layer_scalars + tl.load(is_canvas + rows, rows < row_count, other=0))
    stream = (_load(hidden + at, mask) + added) * scalar
    tl.store(stream_out + at, stream, mask)
    normed = _normed(stream, eps, WIDTH) * _load(next_norm + columns, in_width)
    store_rows(normed, plain, values, scales, rows, columns, row_count, WIDTH)
