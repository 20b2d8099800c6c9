"""The tensors of each published checkpoint layout, with their names, shapes and types, but without their values."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from serve_app.checkpoints.formats import NVFP4_GROUP
from serve_app.engine.kernels.codecs import INT4_GROUP
from serve_app.engine.kernels.matrix import FP8

# The parts of a layer that each layout quantises.
LAYOUTS = {"bf16": (), "fp8": ("experts", "self_attn", "mlp"), "nvfp4": ("experts",), "int4": ("experts", "self_attn")}
_MATRIX = re.compile(r"model\.decoder\.layers\.\d+\.(\w+)\.\w*proj")


def stored_tensors(model: Any, layout: str) -> dict[str, Tensor]:
    """On the host, as a file's would be. Each takes one element of memory."""
    stored: dict[str, Tensor] = {}
    for name, empty in model.state_dict().items():
        if name == "lm_head.weight" or (".language_model." in name and not name.endswith("layer_scalar")):
            continue  # tied
        match = _MATRIX.match(name)
        if match and match[1] in LAYOUTS[layout]:
            for module, rows, columns in _matrices(name, empty.shape):
                stored |= {f"{module}.{part}": each for part, each in _parts(layout, rows, columns).items()}
        else:
            stored[name] = _blank(empty.dtype, *empty.shape)
    return stored


def _matrices(name: str, shape: torch.Size) -> Iterator[tuple[str, int, int]]:
    """Quantised experts are stored one by one, with their gate and up apart."""
    stem, _, last = name.rpartition(".")
    if len(shape) == 2:
        yield stem, shape[0], shape[1]
        return
    modules = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    for expert in range(shape[0]):
        yield from ((f"{stem}.{expert}.{module}", shape[1] // len(modules), shape[2]) for module in modules)


def _parts(layout: str, rows: int, columns: int) -> dict[str, Tensor]:
    if layout == "fp8":
        return {"weight": _blank(FP8, rows, columns), "weight_scale": _blank(torch.bfloat16, rows, 1)}
    if layout == "int4":
        scales = _blank(torch.float16, rows, columns // INT4_GROUP)
        return {"weight_packed": _blank(torch.int32, rows, columns // 8), "weight_scale": scales}
    codes = _blank(torch.uint8, rows, columns // 2)
    scales = _blank(FP8, rows, columns // NVFP4_GROUP)
    one = _blank(torch.float32)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": one, "input_scale": one}


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype)
