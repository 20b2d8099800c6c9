"""Read the scales with which a checkpoint's makers round its experts' inputs to FP4."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from serve_app.checkpoints.formats import NEEDS_CALIBRATION
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.loading.source import WeightSource
from serve_app.errors import StartupError

_ONE_NUMBER = [(), (1,)]


def with_input_scales(matrix: Matrix, source: WeightSource, modules: Sequence[str], own: slice) -> Matrix:
    """A gate and its up share their input, so they take the larger of their scales, which clips neither."""
    if matrix.format != "nvfp4":
        return matrix
    experts = range(own.start, own.stop)
    scales = [_input_scale(source.under(f"{expert}.{module}")) for expert in experts for module in modules]
    by_expert = torch.stack(scales).view(len(experts), 1, -1)
    if not by_expert.is_meta and not ((by_expert > 0) & by_expert.isfinite()).all():
        raise StartupError(f"{NEEDS_CALIBRATION}, but one under {source.prefix[:-1]} is not a positive number")
    return replace(matrix, input_scales=by_expert.amax(dim=2, keepdim=True))


def _input_scale(module: WeightSource) -> Tensor:
    """modelopt's multiplies, and compressed-tensors' divides."""
    if module.has("input_global_scale"):
        return module.read("input_global_scale", _ONE_NUMBER).float().reciprocal().view(())
    if module.has("input_scale"):
        return module.read("input_scale", _ONE_NUMBER).float().view(())
    raise StartupError(f"{NEEDS_CALIBRATION}, but {module.prefix[:-1]} has none")
