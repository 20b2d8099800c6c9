"""The row-wise arithmetic between a layer's products: norms, residual sums and the gated GELU.

Norm weights are float32, and so is the arithmetic. Each `format` is what the next product would like: see rows.py.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from serve_app.engine.kernels.rows import RowFormat, Rows

# GELU's tanh approximation is x * sigmoid(linear * x + cubic * x^3).
_GELU_LINEAR = 1.5957691216057308
_GELU_CUBIC = 0.07135481627260025


def rms_norm(rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _normed(rows.float(), weight, eps).to(rows.dtype)


def gated_gelu(gate_up: Tensor) -> Tensor:
    """[rows, 2 * inner] to [rows, inner]"""
    gate, up = gate_up.chunk(2, dim=-1)
    if gate.device.type != "cpu":
        return torch.nn.functional.gelu(gate, approximate="tanh").mul_(up)
    # The same function. A CPU's sigmoid is three times as fast as its tanh.
    wide = gate.float()
    inner = (wide * wide).mul_(_GELU_CUBIC).add_(_GELU_LINEAR).mul_(wide)
    return inner.sigmoid_().mul_(wide).mul_(up).to(gate.dtype)


class Norms:
    name = "torch"
    capturable = True

    def rms_norm(self, rows: Tensor, weight: Tensor | None, eps: float, format: RowFormat = "plain") -> Rows:
        return rms_norm(rows, weight, eps)

    def gated_gelu(self, gate_up: Tensor, format: RowFormat = "plain") -> Rows:
        return gated_gelu(gate_up)

    def after_attention(
        self,
        hidden: Tensor,
        attended: Tensor,
        post_norm: Tensor,
        next_norms: Tensor,  # [3, hidden]: for the inputs of the dense MLP, the router and the experts
        eps: float,
        formats: Sequence[RowFormat] = ("plain",) * 3,
    ) -> tuple[Tensor, Sequence[Rows]]:
        """Add attention's output to the stream. Returns the stream, and the stream under each of `next_norms`."""
        stream = _normed(attended.float(), post_norm, eps).add_(hidden)
        normed = _normed(stream, None, eps) * next_norms[:, None]
        return stream.to(hidden.dtype), normed.to(hidden.dtype).unbind()

    def after_feedforward(
        self,
        hidden: Tensor,
        dense: Tensor,
        routed: Tensor,  # [rows, parts, hidden]: the experts' outputs, still to be summed
        post_norms: Tensor,  # [3, hidden]: for the dense MLP, for the experts, and for their sum
        layer_scalars: Tensor,  # [2]: the encoder's and the decoder's, which is all that differs between the two
        is_canvas: Tensor,  # [rows]: 0 or 1
        next_norm: Tensor,
        eps: float,
        format: RowFormat = "plain",
    ) -> tuple[Tensor, Rows]:
        """End a layer. Returns the stream, and the stream normed for whatever reads it next."""
        summed = routed[:, 0].float() if routed.shape[1] == 1 else routed.sum(dim=1, dtype=torch.float32)
        both = _normed(dense.float(), post_norms[0], eps).add_(_normed(summed, post_norms[1], eps))
        stream = _normed(both, post_norms[2], eps).add_(hidden).mul_(layer_scalars[is_canvas][:, None])
        return stream.to(hidden.dtype), _normed(stream, next_norm, eps).to(hidden.dtype)


def _normed(rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    mean_square = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_().div_(rows.shape[-1])
    normed = rows * mean_square.add_(eps).rsqrt_()
    if weight is not None:
        normed.mul_(weight)
    return normed
