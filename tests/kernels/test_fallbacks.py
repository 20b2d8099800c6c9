"""A fallback is right, or start-up stops."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.torch_version import TorchVersion

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels import attention, choice, faults, fp8_reference, self_check
from serve_app.engine.kernels.choice import candidates, choose_backends
from serve_app.engine.kernels.codecs import quantize_fp8
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.norms import gated_gelu
from serve_app.engine.kernels.rows import widened
from serve_app.engine.kernels.self_check import Disagreement, SelfCheck
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.kernels.triton.experts import TritonExperts
from serve_app.engine.kernels.triton.linear import TritonProducts
from serve_app.engine.loading.loader import load
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import record_graphs
from serve_app.errors import StartupError
from tests.support.checkpoints import CANVAS
from tests.support.driving import core_of, job_of, run_alone
from tests.support.interpreter import DEVICE

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
in_the_interpreter = pytest.mark.skipif(DEVICE.type != "cpu", reason="its tensors are on the CPU")


@pytest.fixture(scope="module")
def workload(tiny):
    return workload_of(tiny.weights, CANVAS)


@pytest.fixture
def break_cuda(monkeypatch):
    """From then on every wait fails, as after a real fault."""

    def wait_for(device):
        raise RuntimeError(f"{ILLEGAL_ACCESS}\nCUDA kernel errors might be asynchronously reported")

    return lambda: monkeypatch.setattr(faults, "wait_for", wait_for)


def test_torchs_attention_never_gets_keys_with_stride_0(tiny, monkeypatch):
    strides = []
    attend = attention.scaled_dot_product_attention

    def noting(queries, keys, values, mask=None, **options):
        strides.extend(stride for each in (keys, values) if mask is not None for stride in each.stride())
        return attend(queries, keys, values, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noting)
    run_alone(core_of(tiny), job_of(33))
    assert strides
    assert 0 not in strides


@pytest.mark.parametrize(
    ("capability", "version", "is_offered"), [(89, "2.11.0+cu130", False), (89, "2.12.0", True), (90, "2.11.0", True)]
)
def test_scaled_mm_is_skipped_on_sm_89_before_torch_2_12(
    quantized_folders, monkeypatch, capability, version, is_offered
):
    weights = load(Checkpoint(str(quantized_folders("fp8")[0])), EngineOptions()).weights
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    table = TileTable(Target.card(capability, 100))
    found = candidates(replace(workload_of(weights, CANVAS), dtype=torch.bfloat16), EngineOptions(), table)
    assert any("_scaled_mm" in each.label for each in found["linear"]) == is_offered


@in_the_interpreter
def test_a_kernel_that_faults_is_named_and_nothing_falls_back(workload, break_cuda, monkeypatch, caplog):
    as_on_a_gpu = candidates(workload, EngineOptions(compile=False), TileTable(Target.of([])))
    monkeypatch.setattr(choice, "candidates", lambda *arguments: as_on_a_gpu)
    right = TritonExperts._multiply
    monkeypatch.setattr(TritonExperts, "_multiply", lambda *inputs: (break_cuda(), right(*inputs)))
    with pytest.raises(StartupError, match=rf"^grouped_kernel faulted on the GPU \(RuntimeError: {ILLEGAL_ACCESS}\)"):
        choose_backends(workload, EngineOptions())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_so_is_one_of_torchs(workload, break_cuda, monkeypatch, caplog):
    def faulting(*inputs):
        break_cuda()
        raise RuntimeError(ILLEGAL_ACCESS)

    monkeypatch.setattr(choice.BatchedExperts, "apply", faulting)
    with pytest.raises(StartupError, match=r"^torch's grouped products for experts faulted on the GPU"):
        choose_backends(workload, EngineOptions())
    assert "Using" not in caplog.text


def test_and_a_graph(tiny, break_cuda):
    def record(step):
        break_cuda()
        raise RuntimeError(ILLEGAL_ACCESS)

    runner = core_of(tiny).runner
    for backend in vars(runner.backends).values():
        backend.capturable = True
    with pytest.raises(StartupError, match=r"a CUDA graph faulted.*Set cuda_graphs to false"), torch.inference_mode():
        record_graphs(runner, record, "auto")


def heavy_tailed(*shape):
    """A few columns outweigh all the rest, so that a row's result rests on one or two inputs."""
    columns = torch.where(torch.arange(shape[-1]) % 61 == 0, 300.0, 1.0)
    return quantize_fp8(torch.randn(shape) * columns / 3000)


@pytest.fixture
def heavy(workload):
    experts = [(heavy_tailed(4, 256, 128), heavy_tailed(4, 128, 128))]
    return SelfCheck(
        replace(workload, dense=[heavy_tailed(64, 128)], experts=experts, expert_count=4, top_k=2)
    ).at_rows(200)


@in_the_interpreter
def test_right_fp8_kernels_pass_on_heavy_tailed_weights_where_an_unrounded_reference_would_not_agree(
    heavy, monkeypatch
):
    kernel = TritonExperts(Target.of([]), {"fp8"}, native_fp8=True)
    heavy.experts(kernel)
    heavy.linear(TritonProducts(Target.of([]), {"fp8"}, native_fp8=True))
    monkeypatch.setattr(
        self_check, "fp8_experts", lambda rows, *rest: (Experts().apply(widened(rows), *rest), torch.zeros(1))
    )
    with pytest.raises(Disagreement):
        heavy.experts(kernel)


def test_the_tensor_cores_own_rounding_fails_no_kernel_even_where_one_column_decides_a_row(workload, monkeypatch):
    class SummingCoarsely(Experts):
        def input_format(self, matrix):
            return "fp8"

        def apply(self, *operands):
            with monkeypatch.context() as patched:
                patched.setattr(
                    fp8_reference, "gated_gelu", lambda rows: gated_gelu(rows * (1 + 3e-4 * torch.randn_like(rows)))
                )
                return fp8_reference.fp8_experts(*operands)[0][:, None]

    down = torch.randn(4, 64, 704)
    down[..., 5] *= 100
    experts = [(quantize_fp8(torch.randn(4, 1408, 64) / 8), quantize_fp8(down))]
    check = SelfCheck(replace(workload, experts=experts, expert_count=4, top_k=2)).at_rows(1025)
    check.experts(SummingCoarsely())
    monkeypatch.setattr(fp8_reference, "_NEAR_TIE", 0)
    with pytest.raises(Disagreement):
        check.experts(SummingCoarsely())


@in_the_interpreter
@pytest.mark.parametrize(
    ("kind", "check", "method"), [(TritonExperts, "experts", "apply"), (TritonProducts, "linear", "multiply")]
)
def test_an_fp8_kernel_that_is_wrong_by_a_twentieth_fails(heavy, kind, check, method):
    kernel = kind(Target.of([]), {"fp8"}, native_fp8=True)
    right = getattr(kernel, method)
    setattr(kernel, method, lambda *inputs: 1.05 * right(*inputs))
    with pytest.raises(Disagreement):
        getattr(heavy, check)(kernel)
