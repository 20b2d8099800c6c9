import pytest
import torch
from torch.nn.functional import gelu, rms_norm

from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.rows import widened
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.triton.norms import TritonNorms
from tests.support.interpreter import DEVICE, needs_fp8

EPS = 0.01  # large enough to matter


@pytest.mark.parametrize("backend", [Norms(), TritonNorms()], ids=lambda backend: backend.name)
@pytest.mark.parametrize(("rows", "width"), [(1, 24), (131, 40), (3, 2816)])
def test_each_fused_step_equals_its_parts(backend, rows, width, dtype, tolerance):
    hidden, added, dense = (torch.randn(rows, width).to(DEVICE, dtype) for _ in range(3))
    routed = torch.randn(rows, 3, width).to(DEVICE, dtype)
    is_canvas = torch.arange(rows, device=DEVICE).int() % 2
    one, three, scalars = (torch.rand(shape, device=DEVICE) + 0.5 for shape in (width, (3, width), 2))

    def norm(rows, weight=None):
        return rms_norm(rows.float(), [width], weight, EPS)

    def check(found, expected):
        for each, wanted in zip(found, expected, strict=True):
            require_agreement(each, wanted, tolerance)

    check([backend.rms_norm(hidden, weight, EPS) for weight in (one, None)], [norm(hidden, one), norm(hidden)])
    check([backend.gated_gelu(torch.cat([4 * hidden, dense], 1))], [gelu(4 * hidden, approximate="tanh") * dense])

    stream, normed = backend.after_attention(hidden, added, one, three, EPS)
    expected = hidden + norm(added, one)
    check([stream, *normed], [expected, *(norm(expected, weight) for weight in three)])

    both = norm(norm(dense, three[0]) + norm(routed.float().sum(1), three[1]), three[2])
    expected = (hidden + both) * torch.where(is_canvas[:, None] == 1, scalars[1], scalars[0])
    found = backend.after_feedforward(hidden, dense, routed, three, scalars, is_canvas, one, EPS)
    check(found, [expected, norm(expected, one)])


@needs_fp8
@pytest.mark.parametrize("format", ["fp8", "both"])
def test_each_kernel_rounds_the_rows_that_it_writes(format, dtype, tolerance):
    hidden, added = (torch.randn(5, 40).mul(torch.logspace(-1, 1, 5)[:, None]).to(DEVICE, dtype) for _ in range(2))
    three = torch.rand(3, 40, device=DEVICE) + 0.5
    is_canvas = torch.zeros(5, device=DEVICE, dtype=torch.int32)

    def outputs(backend):
        _, (dense, router, experts) = backend.after_attention(
            hidden, added, three[0], three, EPS, (format, "plain", format)
        )
        assert torch.is_tensor(router)
        _, last = backend.after_feedforward(
            hidden, added, added[:, None], three, three[0, :2], is_canvas, three[1], EPS, format
        )
        return dense, experts, last, backend.rms_norm(hidden, three[0], EPS, format), backend.gated_gelu(hidden, format)

    for rounded, expected in zip(outputs(TritonNorms()), outputs(Norms()), strict=True):
        require_agreement(widened(rounded), expected, 0.06)
        assert rounded.values.float().abs().amax(dim=1).tolist() == [448] * 5
        if format == "both":
            require_agreement(rounded.plain, expected, tolerance)
