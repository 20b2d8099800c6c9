"""The experts' inputs in FP4: the reference beside its definition, and the kernels beside the reference."""

from dataclasses import replace

import pytest
import torch
from triton.runtime import interpreter

from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.fp4 import Fp4Experts, rounded_to_fp4
from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.engine.kernels.self_check import worst_row_error
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.triton.experts import TritonFp4Experts
from serve_app.engine.kernels.triton.fp4 import round_to_fp4
from tests.support.interpreter import DEVICE, needs_fp8
from tests.support.routing import ROUTINGS, routed

TARGET = Target.of([DEVICE])


@pytest.fixture
def block_scales(monkeypatch):
    if DEVICE.type == "cuda" and not TARGET.native_fp4:
        pytest.skip("this card has no FP4")
    if DEVICE.type == "cuda":
        return
    if not hasattr(interpreter, "_e8m0_to_f32"):
        pytest.skip("this Triton's interpreter has no scaled product")
    # The interpreter takes every scale for a power of two. A GPU reads e4m3.
    monkeypatch.setattr(interpreter, "_e8m0_to_f32", lambda bits: torch.tensor(bits).view(FP8).float().numpy())


def calibrated(routing, dtype):
    *routes, gate_up, down = routed(routing, "nvfp4", DEVICE, dtype, rows=40, experts=6)
    scales = torch.tensor([0.002, 0.01, 0.0007, 0.3, 0.05, 0.001], device=DEVICE).view(6, 1, 1)  # The smallest clip.
    return *routes, replace(gate_up, input_scales=scales), replace(down, input_scales=scales.flip(0))


def test_a_number_goes_to_the_nearest_code_and_a_tie_to_the_even_one():
    numbers = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.3, -0.7, -1.3, -1.7, -2.6, -3.4, -5.1, 0])
    expected = torch.tensor([6, 0, 1, 1, 2, 2, 4, 4, -0.5, -0.5, -1.5, -1.5, -3, -3, -6, 0])
    two_groups = torch.cat([numbers, 8 * numbers]) / 4
    assert rounded_to_fp4(two_groups, torch.tensor(0.25)).tolist() == (torch.cat([expected, 8 * expected]) / 4).tolist()


def test_what_is_beyond_the_calibration_is_clipped():
    assert rounded_to_fp4(torch.full((16,), 1e6), torch.tensor(0.5)).tolist() == [0.5 * 448 * 6] * 16


@needs_fp8
def test_the_kernel_rounds_each_choice_by_its_experts_scale(dtype):
    rows, topk_ids, _, gate_up, _ = calibrated("even", dtype)
    codes, group_scales = round_to_fp4(rows, topk_ids, gate_up.input_scales)
    scales = gate_up.input_scales[topk_ids.flatten(), 0]
    found = Matrix("nvfp4", codes, scales, group_scales).decoded(torch.float32)
    expected = rounded_to_fp4(rows.repeat_interleave(3, dim=0), scales)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_products_agree_with_the_reference_and_not_with_unrounded_inputs(routing, dtype, tolerance, block_scales):
    inputs = calibrated(routing, dtype)
    found = TritonFp4Experts(TARGET).apply(*inputs).float().sum(dim=1)
    assert worst_row_error(found, Fp4Experts().apply(*inputs)) < tolerance
    assert worst_row_error(found, Experts().apply(*inputs)) > 0.08


def test_a_layer_in_another_format_is_multiplied_as_usual(dtype, tolerance):
    inputs = routed("even", "int4", DEVICE, dtype, rows=20, experts=6)
    found = TritonFp4Experts(TARGET).apply(*inputs).float().sum(dim=1)
    assert worst_row_error(found, Experts().apply(*inputs)) < tolerance
