"""A CPU's products with narrow weights, against the same weights decoded whole."""

import pytest
import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels.choice import choose_backends
from serve_app.engine.kernels.codecs import quantize_int4
from serve_app.engine.kernels.cpu import experts as experts_cpu
from serve_app.engine.kernels.cpu import products as products_cpu
from serve_app.engine.kernels.cpu.experts import BatchedExperts
from serve_app.engine.kernels.cpu.products import SlicedProducts, product
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.matrix import FP8, Matrix
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.loading.fusing import quantized_experts
from serve_app.engine.loading.loader import load
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from tests.support.routing import FORMATS, routed


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for module in (products_cpu, experts_cpu):
        monkeypatch.setattr(module, "SLICE_ELEMENTS", 1000)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("count", "rows"), [(1, 1), (3, 1), (1, 5), (2, 5), (1, 130)])
@pytest.mark.parametrize(("threads", "dtype"), [(1, torch.float32), (6, torch.float32), (2, torch.bfloat16)])
def test_any_slices_lanes_and_rows(format, count, rows, threads, dtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    values = (torch.randn(count, 41, 576) * torch.rand(18).repeat_interleave(32)).half()
    matrix = quantized_experts(values, None if format == "plain" else format)
    inputs = torch.randn(count, rows, 576).to(dtype)
    found = product(inputs, matrix)
    assert found.dtype == dtype
    expected = inputs.float() @ matrix.decoded(torch.float32).mT
    require_agreement(found.flatten(0, 1), expected.flatten(0, 1), 1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8"])
def test_every_byte_is_widened_exactly_with_any_scale(format):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(8, 1)
    finite = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().to(FP8).view(128, 2)
    outer = torch.ones(128, 1)
    matrices = {
        "nvfp4": Matrix("nvfp4", codes, outer, finite),
        "int4": Matrix("int4", codes, None, finite.half()),
        "fp8": Matrix("fp8", finite, outer),
    }
    expected = matrices[format].decoded(torch.float32)
    identity = torch.eye(matrices[format].shape[1])
    assert SlicedProducts().multiply(identity, matrices[format]).T.equal(expected)
    one_by_one = [SlicedProducts().multiply(row[None], matrices[format]) for row in identity]
    assert torch.cat(one_by_one).T.equal(expected)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("group", [16, 128, 384])
def test_int4_groups_of_other_sizes(group, rows):
    inputs = torch.randn(rows, 384)
    matrix = quantize_int4(torch.randn(40, 384), group)
    require_agreement(SlicedProducts().multiply(inputs, matrix), inputs @ matrix.decoded(torch.float32).T, 1e-5)


def test_large_bf16_experts_are_widened_in_slices_too():
    rows, *routing, gate_up, down = routed("skewed", "plain", dtype=torch.bfloat16)
    found, expected = (each.apply(rows.float(), *routing, gate_up, down) for each in (BatchedExperts(), Experts()))
    require_agreement(found, expected, 1e-4)


def test_a_cpu_stores_4_bits_by_columns_and_widens_them_in_slices(quantized_folders):
    weights = load(Checkpoint(str(quantized_folders("int4")[0])), EngineOptions()).weights
    layer = weights.layers[0]
    assert all(each.mT.is_contiguous() for each in layer.qkv.matrix.tensors + layer.moe.down.tensors)
    assert choose_backends(workload_of(weights, 8), EngineOptions()).linear.name == SlicedProducts.name
