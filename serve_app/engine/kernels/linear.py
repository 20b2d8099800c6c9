"""Dense products: rows [rows, in] by a matrix [out, in]."""

from torch import Tensor
from torch.nn.functional import linear

from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import RowFormat, Rows, unrounded


class DenseProducts:
    """Plain weights always go to torch, whose libraries are as fast as any kernel of ours."""

    name = "torch"
    capturable = True

    def input_format(self, matrix: Matrix) -> RowFormat:
        return "plain"

    def multiply(self, rows: Rows, matrix: Matrix) -> Tensor:
        if matrix.format == "plain":
            return linear(unrounded(rows), matrix.values.to(rows.dtype))
        return self.multiply_quantized(rows, matrix)

    def multiply_quantized(self, rows: Rows, matrix: Matrix) -> Tensor:
        return linear(unrounded(rows), matrix.decoded(rows.dtype))
