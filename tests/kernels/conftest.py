"""These tests run in Triton's interpreter, or on the GPU if there is one."""

import pytest
import torch

from serve_app.engine.kernels.matrix import FP8
from tests.support.interpreter import DEVICE

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[torch.float32, *([torch.bfloat16] if DEVICE.type == "cuda" else [])], ids=str)
def dtype(request):
    """The interpreter cannot multiply bfloat16."""
    return request.param


@pytest.fixture
def tolerance(dtype):
    return 1e-4 if dtype == torch.float32 else 3e-2


@pytest.fixture(autouse=True)
def true_fp8_rounding(monkeypatch):
    """The interpreter loses the carry when a value rounds up to a power of two. A GPU does not."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def exactly(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", exactly)
