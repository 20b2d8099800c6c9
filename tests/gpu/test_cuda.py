"""Every CUDA path. Needs only torch, transformers, accelerate and pytest: python -m pytest tests/gpu"""

import warnings
from dataclasses import replace

import pytest
import torch

from serve_app.blocks import DecodedImage, PlacedImage
from serve_app.checkpoint import Checkpoint
from serve_app.engine.backends import choose_backends, reference_backends
from serve_app.engine.core import Core
from serve_app.engine.engine import Engine
from serve_app.engine.kernels import experts, fp8
from serve_app.engine.loading.loader import LoadedModel, load, load_reference, share_weights
from serve_app.engine.options import EngineOptions
from serve_app.engine.self_check import relative_error
from serve_app.tools import shapes, verify
from serve_app.tools.logits import our_logits, reference_logits
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, core_of, job_of, prompt_of, run_alone, run_together
from tests.support.routing import ROUTINGS, routed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
ON_GPU = EngineOptions(device="cuda", prefill_chunk=64)
EVERY_PATH = {"fused attention", "Triton experts", "compiled sampler", "compiled layers", "CUDA graphs"}
JOBS = [job_of(length, seed=length, top_logprobs=0, branch_points=(2,)) for length in (3, 21, 300)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()  # Each test's shapes would count toward torch's limit on recompiles.


@pytest.fixture(scope="module")
def on_gpu(tiny_folder):
    return load(Checkpoint(str(tiny_folder)), ON_GPU)


def assert_as_on_the_cpu(core, tiny, jobs=JOBS):
    for found, expected in zip(run_together(core, jobs), run_together(core_of(tiny), jobs), strict=True):
        assert found.tokens == expected.tokens
        assert found.logprobs == pytest.approx(expected.logprobs, abs=5e-3)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("form", ["float32", "bfloat16", "fp8", "native fp8"])
def test_triton_experts(routing, form):
    from serve_app.engine.kernels.experts_triton import TritonExperts

    if form == "native fp8" and not fp8.has_native_products(torch.device("cuda")):
        pytest.skip("this card has no FP8 products")
    dtype = torch.float32 if form == "float32" else torch.bfloat16
    inputs = routed(routing, "fp8" in form, "cuda", dtype, rows=300, hidden=2816, inner=704)
    error = relative_error(TritonExperts(form == "native fp8")(*inputs), experts.one_by_one(*inputs))
    assert error < {"float32": 1e-4, "native fp8": 0.08}.get(form, 0.02)


@pytest.mark.parametrize(("compiled", "graphs"), [(True, True), (True, False), (False, True), (False, False)])
def test_each_combination_of_paths_matches_transformers_and_the_cpu(tiny, on_gpu, tiny_folder, compiled, graphs):
    backends = choose_backends(on_gpu.weights, CANVAS, replace(ON_GPU, compile=compiled, cuda_graphs=graphs))
    assert set(backends.names) == {
        name for name in EVERY_PATH if (compiled or "compiled" not in name) and (graphs or "graphs" not in name)
    }
    prompt, canvas = prompt_of(300), prompt_of(CANVAS, 1)
    expected = reference_logits(load_reference(Checkpoint(str(tiny_folder)), ON_GPU), prompt, canvas)
    torch.testing.assert_close(our_logits(backends, prompt, canvas, chunk=50), expected, atol=5e-3, rtol=5e-3)
    assert_as_on_the_cpu(core_of(on_gpu, backends, prefill_chunk=64), tiny)


def test_the_reference_backends_and_the_prefix_cache(tiny, on_gpu):
    core = core_of(on_gpu, reference_backends(on_gpu.weights))
    for _ in range(2):
        assert_as_on_the_cpu(core, tiny)
    assert run_alone(core, JOBS[2]).cached == 2


def test_a_step_waits_for_the_device_once(on_gpu):
    core = core_of(on_gpu)
    for seed in range(3):
        Run(core, job_of(20, seed=seed, steps=2))
    for _ in range(4):  # a prefill, a block's end, a commit and a plain step
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                core.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_the_published_widths_pass_every_self_check_in_bfloat16(tiny):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = shapes.random_model("full", "cuda", torch.bfloat16, **layers)
    denoising = replace(tiny.denoising, canvas_length=shapes.CANVAS, stop_tokens=())
    core = Core(LoadedModel(share_weights(model), denoising), EngineOptions(device="cuda"))
    assert set(core.backends.names) == EVERY_PATH
    assert 0 < core.load.budget_bytes < torch.cuda.mem_get_info()[0]
    runs = [Run(core, job_of(100, seed=seed, steps=9)) for seed in range(8)]
    core.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    core.step()
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert not any(run.error for run in runs)


def test_fp8_loads_and_stays_close(tiny_folder, on_gpu):
    quantized = load(Checkpoint(str(tiny_folder)), replace(ON_GPU, quantization="fp8"))
    backends = choose_backends(quantized.weights, CANVAS, ON_GPU)
    assert ("native FP8 experts" in backends.names) == fp8.has_native_products(torch.device("cuda"))
    found, expected = (
        our_logits(each, prompt_of(30), prompt_of(CANVAS, 1))[0]
        for each in (backends, reference_backends(on_gpu.weights))
    )
    assert relative_error(found, expected) < 0.25


def test_images(tiny, on_gpu):
    pytest.importorskip("PIL")
    image = DecodedImage(bytes(range(256)) * 54, 96, 48, token_count=2, digest=b"a")
    assert_as_on_the_cpu(core_of(on_gpu, compile=False), tiny, [replace(JOBS[1], images=(PlacedImage(5, image),))])


def test_real_exhaustion_of_memory_fails_only_the_request_that_caused_it(on_gpu):
    core = core_of(on_gpu, compile=False, kv_cache_gb=10**4)
    greedy, modest = run_together(core, [job_of(5, max_tokens=2**30 - 9), job_of(5)])
    assert "even alone" in greedy.error.message
    assert len(modest.tokens) == 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_layers_spread_over_two_cards(tiny_folder, quantization):
    one, two = (
        load(Checkpoint(str(tiny_folder)), replace(ON_GPU, gpus_per_replica=n, quantization=quantization))
        for n in (1, 2)
    )
    assert [layer.device.index for layer in two.weights.layers] == [0, 1, 1]
    assert run_alone(core_of(two), JOBS[2]).tokens == run_alone(core_of(one, compile=False), JOBS[2]).tokens


def test_the_engines_thread_and_verify(tiny_folder):
    engine = Engine.of(Checkpoint(str(tiny_folder)), ON_GPU, 300, lambda load: None)
    assert set(engine.core.backends.names) == EVERY_PATH
    engine.close()
    assert verify.main([str(tiny_folder)]) == 0
