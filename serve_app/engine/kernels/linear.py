"""Dense products: rows [rows, in] by a matrix [out, in]."""

from torch import Tensor
from torch.nn.functional import linear

from serve_app.engine.kernels.matrix import Matrix


class DenseProducts:
    """Plain weights always go to torch, whose libraries are as fast as any kernel of ours."""

    name = "torch"
    capturable = True

    def multiply(self, rows: Tensor, matrix: Matrix) -> Tensor:
        if matrix.format == "plain":
            return linear(rows, matrix.values.to(rows.dtype))
        return self.multiply_quantized(rows, matrix)

    def multiply_quantized(self, rows: Tensor, matrix: Matrix) -> Tensor:
        return linear(rows, matrix.decoded(rows.dtype))
