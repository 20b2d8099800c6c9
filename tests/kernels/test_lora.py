import pytest
import torch

from serve_app.engine.kernels.lora import Lora, LowRank
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.triton.lora import TritonLora
from tests.support.interpreter import DEVICE

# The base model; a rank of several tiles; two slots that share ranks; one with no update to this matrix; rank 1.
BOUNDS = [(0, 0), (0, 70), (70, 78), (73, 81), (0, 0), (81, 82)]
SLOTS = {
    "in runs": [1] * 40 + [0] * 35 + [3] * 5 + [5] * 9,
    "interleaved": list(range(6)) * 8,
    "one row": [2],
    "none adapted": [0, 4] * 20,
}


@pytest.mark.parametrize("slots", SLOTS.values(), ids=SLOTS)
@pytest.mark.parametrize("backend", [Lora, TritonLora])
def test_each_row_gets_its_own_adapter_and_no_other(backend, slots, dtype, tolerance):
    shapes = (len(slots), 600), (len(slots), 150), (82, 150), (82, 600)
    outputs, rows, a, b = (torch.randn(shape).to(DEVICE, dtype) for shape in shapes)
    ranks = [slice(*BOUNDS[slot]) for slot in slots]
    added = torch.stack([row.float() @ a[own].T.float() @ b[own].float() for row, own in zip(rows, ranks, strict=True)])
    bounds, slots = (torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in (BOUNDS, slots))
    found = backend().add(outputs.clone(), rows, LowRank(a, b, bounds), slots)
    require_agreement(found, outputs + added, tolerance)
    assert found[slots % 4 == 0].equal(outputs[slots % 4 == 0])
