"""A checkpoint's tensors by name, as they should be on a device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.errors import StartupError


@dataclass(frozen=True)
class Source:
    """The tensors whose names start with `prefix`."""

    tensors: Mapping[str, Tensor]
    dtype: torch.dtype  # of the weights
    working_dtype: torch.dtype  # of activations
    device: torch.device
    prefix: str = ""

    def under(self, name: str) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def tensor(self, name: str) -> Tensor:
        """Decoded, if it is stored in FP8."""
        stored = self._read(name)
        return stored.decoded(self.dtype) if stored.quantized else stored.values

    def matrix(self, *modules: str) -> Matrix:
        """The modules' weights, one above the other. They stay in FP8 if all are stored so."""
        parts = [self._read(f"{module}.weight") for module in modules]
        scales = [part.scales for part in parts if part.scales is not None]
        if len(scales) == len(parts):
            return Matrix(_joined([part.values for part in parts]), _joined(scales))
        return Matrix(_joined([part.decoded(self.dtype) for part in parts]))

    def _read(self, name: str) -> Matrix:
        values = self._stored(name)
        if values.dtype != FP8:
            return Matrix(values.to(self.dtype) if values.is_floating_point() else values)
        scales = self._stored(f"{name}_scale").float().reshape(-1, 1)  # one for each row, or one for all
        return Matrix(values, scales.expand(len(values), 1).contiguous())

    def _stored(self, name: str) -> Tensor:
        if not self.has(name):
            raise StartupError(f"model: the weights have no tensor {self.prefix}{name}")
        values = self.tensors[self.prefix + name].to(self.device)
        # A warm-up reaches only some of the experts, so it would not find every such fault.
        if _has_nan(values):
            raise StartupError(
                f"model: the tensor {self.prefix}{name} holds NaN. Download or convert the weights again"
            )
        return values


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _has_nan(values: Tensor) -> bool:
    if values.is_meta or not values.is_floating_point() or not values.numel():
        return False
    if values.dtype == FP8:  # Its two NaNs are the largest signed byte and the largest unsigned one.
        return bool((values.view(torch.int8).max() == 127) | (values.view(torch.uint8).max() == 255))
    return bool(values.max().isnan())
