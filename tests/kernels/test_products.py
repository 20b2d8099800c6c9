"""Routing, the experts and dense products in every format, each against its reference."""

import pytest
import torch

from serve_app.engine.kernels.codecs import CODECS, quantize_fp8, quantize_int4
from serve_app.engine.kernels.cpu.experts import BatchedExperts
from serve_app.engine.kernels.experts import Experts, GroupedMmExperts
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.engine.kernels.rows import in_fp8, widened
from serve_app.engine.kernels.self_check import require_agreement, worst_row_error
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.triton import routing as routing_triton
from serve_app.engine.kernels.triton.experts import TritonExperts
from serve_app.engine.kernels.triton.linear import ScaledMmProducts, TritonProducts
from tests.support.interpreter import DEVICE, needs_fp8
from tests.support.routing import FORMATS, ROUTINGS, routed

TARGET = Target.of([DEVICE])
NATIVE = pytest.param("fp8", True, marks=needs_fp8)


def summed(backend, inputs):
    return backend.apply(*inputs).float().sum(dim=1)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("format", FORMATS)
def test_torchs_grouped_products(routing, format):
    inputs = routed(routing, format)
    for backend in (BatchedExperts(), GroupedMmExperts()):
        require_agreement(summed(backend, inputs), summed(Experts(), inputs), 1e-4)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("format", "native"), [*((each, False) for each in FORMATS), NATIVE])
def test_tritons_experts(routing, format, native, dtype, tolerance):
    inputs = routed(routing, format, DEVICE, dtype, rows=70, experts=6)
    error = worst_row_error(summed(TritonExperts(TARGET, {format}, native), inputs), summed(Experts(), inputs))
    if native:
        assert 0.01 < error < 0.15
    else:
        assert error < tolerance


def test_routing_and_padding(dtype):
    scores = (torch.rand(70, 12).argsort(dim=-1) / 4).to(DEVICE, dtype)
    positions = torch.arange(70, device=DEVICE, dtype=torch.int32) % 7 - 1
    inputs = (scores, torch.rand(12, device=DEVICE), 3, positions)
    real = positions >= 0
    ids, weights = routing_triton.route(*inputs)
    expected_ids, expected_weights = Experts().route(*inputs)
    assert ids[real].tolist() == expected_ids[real].tolist()
    torch.testing.assert_close(weights[real], expected_weights[real])
    assert ids[~real].unique().tolist() == [-1]


def test_a_row_of_nan_still_names_experts_that_exist():
    scores = torch.full((2, 6), torch.nan, device=DEVICE)
    positions = torch.zeros(2, device=DEVICE, dtype=torch.int32)
    assert routing_triton.route(scores, torch.ones(6, device=DEVICE), 3, positions)[0].tolist() == [[0, 1, 2]] * 2


def test_sorting_is_stable_across_tiles_and_leaves_padding_out():
    topk_ids = torch.tensor([-1, 0, 1, 3], dtype=torch.int32)[torch.randint(4, (1700, 3))].to(DEVICE)
    order, counts = routing_triton.sort_by_expert(topk_ids, 5)
    assert counts.tolist() == [(topk_ids == expert).sum() for expert in range(5)]
    assert order[: counts.sum()].tolist() == topk_ids.flatten().argsort(stable=True)[-counts.sum() :].tolist()


@pytest.mark.parametrize("rows", [1, 70, 260])
@pytest.mark.parametrize(("format", "native"), [*((each, False) for each in CODECS), NATIVE])
def test_dense_products(rows, format, native, dtype, tolerance):
    inputs = torch.randn(rows, 224).to(DEVICE, dtype)
    matrix = CODECS[format].quantize(torch.randn(144, 224, device=DEVICE))
    found = TritonProducts(TARGET, {format}, native).multiply(inputs, matrix)
    # With the rows rounded to FP8 beforehand, even the native product must be nearly exact.
    rounded = widened(in_fp8(inputs)).to(dtype) if native else inputs
    require_agreement(found, DenseProducts().multiply(rounded, matrix), max(tolerance, 2e-3 * native))
    require_agreement(rounded, inputs, 0.08)


def test_nvfp4_of_a_width_that_16_does_not_divide(dtype, tolerance):
    inputs = torch.randn(5, 88).to(DEVICE, dtype)
    values = torch.randn(40, 88, device=DEVICE)
    found = TritonProducts(TARGET, {"nvfp4"}, False).multiply(inputs, matrix := CODECS["nvfp4"].quantize(values))
    require_agreement(found, DenseProducts().multiply(inputs, matrix), tolerance)
    require_agreement(matrix.decoded(torch.float32), values, 0.13)


@pytest.mark.parametrize(("group", "depth"), [(16, 48), (16, 128), (64, 192), (128, 384)])
def test_int4_groups_smaller_and_larger_than_a_tile(group, depth, dtype, tolerance):
    values = torch.randn(40, depth, device=DEVICE) * torch.rand(depth // group, device=DEVICE).repeat_interleave(group)
    inputs = torch.randn(5, depth).to(DEVICE, dtype)
    matrix = quantize_int4(values, group)
    found = TritonProducts(TARGET, {"int4"}, False).multiply(inputs, matrix)
    require_agreement(found, DenseProducts().multiply(inputs, matrix), tolerance)


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_every_pair_of_codes_is_unpacked_exactly_with_any_scale(format):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(16, 16).repeat(4, 1)
    scales = torch.arange(128, dtype=torch.uint8, device=DEVICE).clamp(max=126).view(FP8).view(64, 2)
    outer = torch.ones(64, 1, device=DEVICE)
    matrix = Matrix("nvfp4", codes, outer, scales) if format == "nvfp4" else Matrix("int4", codes, None, scales.half())
    found = TritonProducts(TARGET, {format}, False).multiply(torch.eye(32, device=DEVICE), matrix)
    assert found.T.equal(matrix.decoded(torch.float32))


def test_every_fp8_value_is_decoded():
    values = torch.arange(256, dtype=torch.uint8).view(FP8)
    values = values.float().nan_to_num().to(DEVICE, FP8).view(16, 16)
    matrix = Matrix("fp8", values, torch.ones(16, 1, device=DEVICE))
    assert TritonProducts(TARGET, {"fp8"}, False).multiply(torch.eye(16, device=DEVICE), matrix).T.equal(values.float())


@needs_fp8
def test_torchs_scaled_product_gets_its_operands_as_it_wants_them(monkeypatch):
    def by_rows(left, right, left_scales, right_scales, out_dtype):
        assert left.stride(1) == 1
        assert right.stride(0) == 1
        assert left_scales.shape == (5, 1)
        assert right_scales.shape == (1, 32)
        return (left.float() @ right.float() * left_scales * right_scales).to(out_dtype)

    if DEVICE.type == "cpu":  # A CPU has the op only with one scale for the whole tensor.
        monkeypatch.setattr(torch, "_scaled_mm", by_rows)
    inputs = torch.randn(5, 64).to(DEVICE, torch.bfloat16)
    matrix = quantize_fp8(torch.randn(32, 64, device=DEVICE) * torch.rand(32, 1, device=DEVICE))
    require_agreement(
        ScaledMmProducts(TARGET, {"fp8"}).multiply(inputs, matrix), DenseProducts().multiply(inputs, matrix), 0.1
    )


@pytest.mark.parametrize("routing", ["even", "one row"])
@pytest.mark.parametrize("backend", [BatchedExperts(), GroupedMmExperts(), None], ids=["cpu", "grouped", "triton"])
def test_the_ranks_shares_of_the_experts_add_up(routing, backend):
    device = "cpu" if backend else DEVICE
    backend = backend or TritonExperts(TARGET, {"plain"}, False)
    rows, topk_ids, topk_weights, gate_up, down = inputs = routed(routing, "plain", device, rows=20, experts=6)
    shares = [
        backend.apply_share(rows, topk_ids - first, topk_weights, gate_up[first : first + 2], down[first : first + 2])
        for first in (0, 2, 4)
    ]
    require_agreement(sum(shares), summed(Experts(), inputs), 1e-4)
