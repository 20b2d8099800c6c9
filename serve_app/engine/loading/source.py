"""A checkpoint's tensors by name, checked and moved to a device. A matrix's format is told by the tensors it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import FP8, NVFP4_GROUP, Format, Matrix
from serve_app.errors import StartupError

Shape = Sequence[int]
_INT4_GROUPS = (16, 32, 64, 128)


@dataclass(frozen=True)
class WeightSource:
    """The tensors whose names start with `prefix`."""

    tensors: Mapping[str, Tensor]
    shapes: Mapping[str, Shape]  # as the config describes them, unquantised
    dtype: torch.dtype  # of plain weights
    device: torch.device
    prefix: str = ""

    def under(self, name: str) -> "WeightSource":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def shape(self, name: str) -> Shape:
        return self.shapes[self.prefix + name]

    def tensor(self, name: str, part: slice | None = None) -> Tensor:
        """Decoded, if it is stored quantised. With `part`, only that slice leaves the file."""
        module = name.removesuffix(".weight")
        if self.format(module) != "plain":
            return self.matrix(module, self.shape(name)).decoded(self.dtype)
        return self._plain(name, self.shape(name), part)

    def format(self, module: str) -> Format:
        if self.has(f"{module}.weight_scale_2") or self.has(f"{module}.weight_global_scale"):
            return "nvfp4"
        return (
            "int4" if self.has(f"{module}.weight_packed") else "fp8" if self.has(f"{module}.weight_scale") else "plain"
        )

    def matrix(self, module: str, shape: Shape) -> Matrix:
        """In the format in which it is stored."""
        if (format := self.format(module)) == "plain":
            return Matrix(self._plain(f"{module}.weight", shape))
        read = {"fp8": WeightSource._fp8, "nvfp4": WeightSource._nvfp4, "int4": WeightSource._int4}[format]
        return read(self.under(module), *shape)

    def _plain(self, name: str, shape: Shape, part: slice | None = None) -> Tensor:
        values = self._read(name, [shape], part=part)
        if values.element_size() == 1 or not values.is_floating_point():
            raise self._error(name, f"is {values.dtype} and has no scales that Easel knows. Name another checkpoint")
        return values.to(self.dtype)

    def _fp8(self, rows: int, columns: int) -> Matrix:
        scales = self._read("weight_scale", [(rows, 1), (rows,), (1, 1), (1,), ()]).float().reshape(-1, 1)
        return Matrix(self._read("weight", [(rows, columns)], FP8), scales.expand(rows, 1))

    def _nvfp4(self, rows: int, columns: int) -> Matrix:
        """modelopt's outer scale multiplies, and compressed-tensors' divides."""
        name = "weight_scale_2" if self.has("weight_scale_2") else "weight_global_scale"
        scale = self._read(name, [(), (1,)]).float()
        codes = self._read(
            "weight_packed" if self.has("weight_packed") else "weight", [(rows, columns // 2)], torch.uint8
        )
        group_scales = self._read("weight_scale", [(rows, columns // NVFP4_GROUP)], FP8)
        return Matrix(codes, (scale if name == "weight_scale_2" else scale.reciprocal()).expand(rows, 1), group_scales)

    def _int4(self, rows: int, columns: int) -> Matrix:
        """Eight codes to an int32, low bits first, are the same bytes as two to a uint8."""
        codes = self._read("weight_packed", [(rows, columns // 8)], torch.int32).view(torch.uint8)
        shapes = [(rows, columns // group) for group in _INT4_GROUPS if columns % group == 0]
        return Matrix(codes, None, self._read("weight_scale", shapes))

    def _read(
        self, name: str, shapes: Sequence[Shape], dtype: torch.dtype | None = None, part: slice | None = None
    ) -> Tensor:
        if not self.has(name):
            raise StartupError(f"model: the weights have no tensor {self.prefix}{name}. Download them again")
        stored = self.tensors[self.prefix + name]
        if tuple(stored.shape) not in map(tuple, shapes):
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise self._error(
                name,
                f"has the shape {list(stored.shape)} where config.json gives {wanted}. "
                "Download both from one revision, and check any config_dir",
            )
        if dtype and stored.dtype != dtype:
            raise self._error(name, f"is {stored.dtype} where its format has {dtype}. Name another checkpoint")
        # A CPU copies too, since a view would keep the whole file mapped, and change if the file did.
        values = (stored if part is None else stored[part]).to(self.device, copy=self.device.type == "cpu")
        if has_nan_or_infinity(
            values
        ):  # A warm-up reaches only some of the experts, so it would not find every such fault.
            raise self._error(name, "holds NaN or infinity. Download or convert the weights again")
        return values

    def _error(self, name: str, predicate: str) -> StartupError:
        return StartupError(f"model: the tensor {self.prefix}{name} {predicate}")


def has_nan_or_infinity(values: Tensor) -> bool:
    if values.is_meta or not values.is_floating_point() or not values.numel():
        return False
    if values.dtype == FP8:  # Its two NaNs are the largest signed byte and the largest unsigned one.
        return bool((values.view(torch.int8).max() == 127) | (values.view(torch.uint8).max() == 255))
    return not bool(torch.stack(values.aminmax()).isfinite().all())
