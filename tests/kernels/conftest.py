"""These tests run in Triton's interpreter, or on the GPU if there is one."""

import pytest
import torch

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
