"""A checkpoint's tensors by name, checked and moved to a device. A matrix's format is told by the tensors it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serve_app.checkpoints.formats import NARROWEST_FIRST
from serve_app.engine.kernels.codecs import CODECS
from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.errors import StartupError

Shape = Sequence[int]


@dataclass(frozen=True)
class WeightSource:
    """The tensors whose names start with `prefix`."""

    tensors: Mapping[str, Tensor]
    shapes: Mapping[str, Shape]  # as the config describes them, unquantised
    dtype: torch.dtype  # of plain weights
    device: torch.device
    prefix: str = ""
    part: slice | None = None  # of each tensor's first dimension. Nothing else leaves the file.

    def under(self, name: str) -> "WeightSource":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def only(self, part: slice) -> "WeightSource":
        return replace(self, part=part)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def shape(self, name: str) -> Shape:
        return self.shapes[self.prefix + name]

    def tensor(self, name: str) -> Tensor:
        """Decoded, if it is stored quantised."""
        module = name.removesuffix(".weight")
        if self.format(module) != "plain":
            return self.matrix(module, self.shape(name)).decoded(self.dtype)
        return self._plain(name, self.shape(name))

    def format(self, module: str) -> str:
        for format in NARROWEST_FIRST:
            if any(self.has(f"{module}.{name}") for name in format.told_by):
                return format.name
        return "plain"

    def matrix(self, module: str, shape: Shape) -> Matrix:
        """In the format in which it is stored."""
        format = self.format(module)
        if format == "plain":
            return Matrix("plain", self._plain(f"{module}.weight", shape))
        rows, columns = shape
        return CODECS[format].read(self.under(module), rows, columns)

    def _plain(self, name: str, shape: Shape) -> Tensor:
        values = self.read(name, [shape])
        if values.element_size() == 1 or not values.is_floating_point():
            raise self._error(name, f"is {values.dtype} and has no scales that Easel knows. Name another checkpoint")
        return values.to(self.dtype)

    def read(self, name: str, shapes: Sequence[Shape], dtype: torch.dtype | None = None) -> Tensor:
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
        if self.part is not None and stored.numel() > 1:  # One scale may serve a whole matrix.
            stored = stored[self.part]
        # A CPU copies too, since a view would keep the whole file mapped, and change if the file did.
        values = stored.to(self.device, copy=self.device.type == "cpu")
        # A warm-up reaches only some of the experts, so it would not find every such fault.
        if has_nan_or_infinity(values):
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
