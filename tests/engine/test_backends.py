"""Fast backends against their plain self_check, as far as a CPU can run them. tests/gpu does the rest."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from serve_app.engine.backends import choose_backends, reference_backends
from serve_app.engine.graphs import BucketedStack, bucket_sizes
from serve_app.engine.kernels import experts
from serve_app.engine.model.stack import Stack
from serve_app.engine.options import EngineOptions
from serve_app.engine.self_check import SelfCheck
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, core_of, job_of, run_together
from tests.support.routing import ROUTINGS, routed

JOBS = [job_of(length, seed=length, top_logprobs=0) for length in (3, 21, 90)]


def assert_same_replies(tiny, backends):
    for found, expected in zip(
        *(run_together(core_of(tiny, each), JOBS) for each in (backends, reference_backends(tiny.weights))), strict=True
    ):
        assert found.tokens == expected.tokens
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("quantized", [False, True])
def test_grouped_experts(routing, quantized):
    inputs = routed(routing, quantized)
    torch.testing.assert_close(experts.in_groups(*inputs), experts.one_by_one(*inputs), atol=1e-4, rtol=1e-4)


def test_buckets_pad_and_overflow_without_changing_a_reply(tiny):
    assert bucket_sizes(256, 1100) == [8, 256, 512, 768, 1024, 1280]
    plain, stack = reference_backends(tiny.weights), Stack(tiny.weights)
    with torch.inference_mode():
        bucketed = BucketedStack(stack, bucket_sizes(CANVAS, 40), lambda piece: piece, oversize=stack)
        SelfCheck(tiny.weights, CANVAS).check_stack(bucketed, stack)
    assert_same_replies(tiny, replace(plain, network=replace(plain.network, stack=bucketed)))


def test_compiled_paths_agree_and_no_request_recompiles(tiny, monkeypatch):
    # Traced as on a GPU, but without generating code, which takes minutes on a CPU.
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend="aot_eager", **options)
    )
    backends = choose_backends(tiny.weights, CANVAS, EngineOptions(compile=True, prefill_chunk=64))
    assert {"compiled sampler", "compiled layers"} <= set(backends.names)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_replies(tiny, backends)


def test_a_path_that_disagrees_or_cannot_be_built_falls_back_with_a_warning(tiny, monkeypatch, caplog):
    def no_compiler(function, **options):
        raise FileNotFoundError("no C compiler")

    monkeypatch.setattr(experts, "in_groups", lambda *inputs: 1.1 * experts.one_by_one(*inputs))
    monkeypatch.setattr(torch, "compile", no_compiler)
    backends = choose_backends(tiny.weights, CANVAS, EngineOptions(compile=True))
    assert backends.names == ["fused attention"]
    assert "without grouped experts, more slowly: Disagreement: it differs from the plain path by 10.0%" in caplog.text
    assert "without compiled layers, more slowly: FileNotFoundError: no C compiler" in caplog.text
    assert_same_replies(tiny, backends)


class Allocations(TorchDispatchMode):
    """The shapes of the tensors that operations make, apart from views and in-place results."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            inputs = [each.untyped_storage().data_ptr() for each in args if isinstance(each, torch.Tensor)]
            self.shapes += [] if result.untyped_storage().data_ptr() in inputs else [result.shape]
        return result


def test_a_step_copies_no_cache_and_holds_no_batch_by_vocabulary_tensor(tiny):
    core = core_of(tiny, prefill_chunk=8192)
    for seed in range(4):
        Run(core, job_of(1000, seed=seed))
    core.step()
    with Allocations() as made:
        core.step()
    assert core.load.batch_size == 4
    assert not [shape for shape in made.shapes if max(shape, default=0) >= 1000]
    assert max(shape.numel() for shape in made.shapes if 384 in shape) == CANVAS * 384


def test_a_long_prompt_makes_no_prompt_by_prompt_mask(tiny):
    core = core_of(tiny, prefill_chunk=4000)
    Run(core, job_of(4000))
    with Allocations() as made:
        core.step()
    assert max(shape.numel() for shape in made.shapes) <= 256 * 4000


def test_the_triton_kernel_in_its_interpreter_and_its_compiler():
    pytest.importorskip("triton")
    for check, variables in (("interpret", {"TRITON_INTERPRET": "1"}), ("build", {})):  # Triton reads it on import.
        command = [sys.executable, "-m", "tests.support.triton_checks", check]
        done = subprocess.run(
            command, env=os.environ | variables, cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
