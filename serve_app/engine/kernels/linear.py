"""Dense products: rows [rows, in] by a matrix [out, in]."""

from torch import Tensor
from torch.nn.functional import linear

from serve_app.engine.kernels.matrix import Matrix


class DenseProducts:
    """Plain weights always go to torch, whose libraries are as fast as any kernel of ours. Backends differ for FP8."""

    name = "torch"
    capturable = True

    def multiply(self, rows: Tensor, matrix: Matrix) -> Tensor:
        return self.multiply_fp8(rows, matrix) if matrix.quantized else linear(rows, matrix.values)

    def multiply_fp8(self, rows: Tensor, matrix: Matrix) -> Tensor:
        return linear(rows, matrix.decoded(rows.dtype))
