"""norms.py in Triton: one launch for each function, with a row held in registers throughout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.common_triton import gelu, launch, row_tile, row_tiling
from serve_app.engine.kernels.norms import Norms


class TritonNorms(Norms):
    name = "triton"

    def rms_norm(self, rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        normed = torch.empty_like(rows)
        programs, tiles = row_tiling(*rows.shape)
        launch(rms_norm_kernel, (programs,), rows, weight, eps, normed, len(rows), **tiles)
        return normed

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        gated = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        programs, tiles = row_tiling(*gated.shape)
        launch(gated_gelu_kernel, (programs,), gate_up, gated, len(gated), **tiles)
        return gated

    def after_attention(
        self, hidden: Tensor, attended: Tensor, post_norm: Tensor, next_norms: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        stream, normed = torch.empty_like(hidden), hidden.new_empty(len(next_norms), *hidden.shape)
        programs, tiles = row_tiling(*hidden.shape)
        arguments = hidden, attended, post_norm, next_norms, eps, stream, normed, len(hidden)
        launch(after_attention_kernel, (programs,), *arguments, NORMS=len(next_norms), **tiles)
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
    ) -> tuple[Tensor, Tensor]:
        stream, normed = torch.empty_like(hidden), torch.empty_like(hidden)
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
            normed,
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
    outputs: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    normed = _normed(_load(inputs + rows * WIDTH + columns, mask), eps, WIDTH)
    if weight is not None:
        normed *= _load(weight + columns, columns < WIDTH)
    tl.store(outputs + rows * WIDTH + columns, normed, mask)


@triton.jit(do_not_specialize=["row_count"])
def gated_gelu_kernel(
    gate_up: tl.tensor,
    outputs: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    gates = gate_up + rows * (2 * WIDTH) + columns
    tl.store(outputs + rows * WIDTH + columns, gelu(_load(gates, mask)) * _load(gates + WIDTH, mask), mask)


@triton.jit(do_not_specialize=["row_count"])
def after_attention_kernel(
    hidden: tl.tensor,
    attended: tl.tensor,
    post_norm: tl.tensor,
    next_norms: tl.tensor,
    eps: tl.tensor,
    stream_out: tl.tensor,
    normed_out: tl.tensor,
    row_count: tl.tensor,
    NORMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    at, in_width = rows * WIDTH + columns, columns < WIDTH
    added = _normed(_load(attended + at, mask), eps, WIDTH) * _load(post_norm + columns, in_width)
    stream = _load(hidden + at, mask) + added
    tl.store(stream_out + at, stream, mask)
    normed = _normed(stream, eps, WIDTH)
    for index in tl.static_range(NORMS):
        weight = _load(next_norms + index * WIDTH + columns, in_width)
        tl.store(normed_out + (index * row_count + rows) * WIDTH + columns, normed * weight, mask)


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
    normed_out: tl.tensor,
    row_count: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    at, in_width = rows * WIDTH + columns, columns < WIDTH
    summed = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    for part in tl.static_range(PARTS):
        summed += _load(routed + (rows * PARTS + part) * WIDTH + columns, mask)
    both = _normed(_load(dense + at, mask), eps, WIDTH) * _load(post_norms + columns, in_width)
    both += _normed(summed, eps, WIDTH) * _load(post_norms + WIDTH + columns, in_width)
    added = _normed(both, eps, WIDTH) * _load(post_norms + 2 * WIDTH + columns, in_width)
    scalar = tl.load(layer_scalars + tl.load(is_canvas + rows, rows < row_count, other=0))
    stream = (_load(hidden + at, mask) + added) * scalar
    tl.store(stream_out + at, stream, mask)
    tl.store(normed_out + at, _normed(stream, eps, WIDTH) * _load(next_norm + columns, in_width), mask)
