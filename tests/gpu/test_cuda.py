"""Every CUDA path. Needs only torch, transformers, accelerate and pytest: python -m pytest tests/gpu tests/kernels"""

import json
import logging
import os
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.engine import Engine
from serve_app.engine.kernels.choice import candidates, choose_backends
from serve_app.engine.kernels.self_check import SelfCheck, require_agreement
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.loader import LoadedModel, load, load_reference, share_weights
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.leader import Leader
from serve_app.engine.startup import build_core, describe_engine, warm_up
from serve_app.engine.tuning import start
from serve_app.jobs import DecodedImage, PlacedImage
from serve_app.tools import shapes, verify
from serve_app.tools.layouts import LAYOUTS
from serve_app.tools.logits import our_logits, reference_logits
from tests.support import adapters, layouts
from tests.support.checkpoints import CANVAS
from tests.support.driving import (
    Run,
    assert_same_replies,
    causal_job,
    core_of,
    job_of,
    prompt_of,
    run_alone,
    run_together,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
ON_GPU = EngineOptions(device="cuda", tune=False)
JOBS = [job_of(length, seed=length, top_logprobs=0, branch_points=(2,)) for length in (3, 21, 300)]


@pytest.fixture(scope="module")
def on_gpu(tiny_folder):
    return load(Checkpoint(str(tiny_folder)), ON_GPU)


@pytest.fixture(scope="module", params=LAYOUTS)
def published(request):
    """The published widths, in one layer of each kind."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = shapes.random_model("full", "cuda", torch.bfloat16, **layers)
    for layer in model.model.decoder.layers:  # Sharper attention would magnify rounding.
        layer.self_attn.q_norm.weight.fill_(0.1)
    weights = share_weights(model)
    if parts := LAYOUTS[request.param]:
        weights = replace(weights, layers=[shapes.quantized(layer, request.param, parts) for layer in weights.layers])
    return LoadedModel(weights, DenoisingConfig(shapes.CANVAS, ()))


def warm(model, pages=800, **options):
    options = {"max_batch_size": 3, "prefill_chunk": 64, "tune": False} | options
    core = core_of(model, pages=pages, **options)
    warm_up(core, replace(ON_GPU, **options))
    return core


@pytest.mark.parametrize(("kernels", "graphs"), [("triton", True), ("triton", False), ("torch", False)])
def test_each_path_matches_transformers_and_the_cpu(tiny, on_gpu, tiny_folder, kernels, graphs):
    core = warm(on_gpu, kernels=kernels, cuda_graphs=graphs)
    backends = describe_engine(core)["backends"]
    assert backends["attention"] == kernels
    assert bool(backends["graphs"]) == graphs
    prompt = prompt_of(300)
    canvas = prompt_of(CANVAS, 1)
    expected = reference_logits(load_reference(Checkpoint(str(tiny_folder)), ON_GPU), prompt, canvas)
    torch.testing.assert_close(our_logits(core, prompt, canvas), expected, atol=5e-3, rtol=5e-3)
    for _ in range(2):  # the second time from the prefix cache
        assert_same_replies(run_together(core, JOBS), run_together(core_of(tiny), JOBS), 5e-3)


@pytest.mark.parametrize("layout", ["nvfp4", "nvfp4-compressed", "int4"])
def test_a_4_bit_checkpoint_with_adapters_matches_its_twin_on_the_cpu(quantized_folders, tmp_path, layout):
    folder, twin = quantized_folders(layout)
    adapter = adapters.write(tmp_path, adapters.factors(**layouts.WIDTHS))
    jobs = [replace(job, adapter=name) for job, name in zip(JOBS, ("a", None, "a"), strict=True)]
    core = warm(adapters.load_with(folder, ON_GPU, a=adapter), kernels="triton")
    expected = run_together(core_of(adapters.load_with(twin, a=adapter)), jobs)
    assert_same_replies(run_together(core, jobs), expected, 0.01)


def test_preemption_under_graphs(tiny, on_gpu):
    jobs = [job_of(30, max_tokens=150, seed=seed, steps=2) for seed in range(3)]
    assert_same_replies(run_together(warm(on_gpu, pages=12), jobs), run_together(core_of(tiny), jobs))


def test_causal_decoding_drafts_and_scoring_match_the_cpu(tiny, on_gpu):
    settings = [{"temperature": 0}, {"top_k": 5, "frequency_penalty": 1}, {"top_p": 0.8, "repetition_penalty": 2}]
    jobs = [causal_job(40, 30, **each).with_sampling(top_logprobs=0, prompt_logprobs=0) for each in settings]
    expected = run_together(core_of(tiny), jobs)
    core = warm(on_gpu)
    drafted = [replace(job, prediction=tuple(run.tokens[2:])) for job, run in zip(jobs, expected, strict=True)]
    for each in (jobs, drafted):
        runs = run_together(core, each)
        assert_same_replies(runs, expected, 5e-3)
        found, wanted = ([score.logprob for score in run[0].blocks[0].prompt_scores] for run in (runs, expected))
        assert found == pytest.approx(wanted, abs=5e-3)


@pytest.mark.parametrize("decoding", ["diffusion", "causal"])
def test_a_step_waits_for_nothing_but_its_own_results(on_gpu, decoding):
    core = warm(on_gpu)
    for seed in range(3):
        Run(core, job_of(20, seed=seed, steps=2).with_sampling(decoding=decoding, draft_sources=()))
    for _ in range(4):  # a prefill, a block's end, a commit and a plain step
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                core.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) == 0  # An event is not one.


@torch.inference_mode()
def test_every_candidate_passes_its_self_check_at_the_published_widths(published):
    workload = workload_of(published.weights, shapes.CANVAS)
    table = TileTable(Target.of(workload.devices))
    check = SelfCheck(workload).beside(choose_backends(workload, ON_GPU))
    for operation, found in candidates(
        workload, replace(ON_GPU, compile=False, sparse_conditioning=True), table
    ).items():
        for candidate in found:
            getattr(check, operation)(candidate.build(), **candidate.check_options)


def test_a_full_batch_at_the_published_widths_falls_back_nowhere_and_agrees_with_torch(published, caplog):
    with caplog.at_level(logging.WARNING):
        core = warm(published, pages=6000, max_batch_size=8, prefill_chunk=2048)
    assert not caplog.records
    assert describe_engine(core)["backends"]["graphs"] == 48
    prompt = prompt_of(5000)
    canvas = prompt_of(shapes.CANVAS, 1)
    plain = core_of(published, pages=6000, kernels="torch", compile=False)
    require_agreement(our_logits(core, prompt, canvas)[0], our_logits(plain, prompt, canvas)[0], 0.5)
    runs = run_together(core, [job_of(100 * seed + 1, max_tokens=300, seed=seed) for seed in range(8)])
    assert [len(run.tokens) for run in runs] == [300] * 8


def test_a_second_start_reads_what_the_first_one_tuned(published, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(start, "_FOLDER", tmp_path)
    first, second = (warm(published, pages=6000, tune=True, max_batch_size=1) for _ in range(2))
    assert first.tuning["source"] == "timed"
    assert second.tuning["source"] == "cache"
    assert first.tuning["tiles"] == second.tuning["tiles"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    prompt = prompt_of(500)
    canvas = prompt_of(shapes.CANVAS, 1)
    untuned = warm(published, pages=6000, max_batch_size=1)
    require_agreement(our_logits(second, prompt, canvas)[0], our_logits(untuned, prompt, canvas)[0], 0.5)


def test_passes_that_overlap_give_the_cpus_replies(tiny, on_gpu):
    jobs = [
        job_of(9, steps=5),
        *(causal_job(9, 30, seed, frequency_penalty=-1).with_sampling(draft_sources=()) for seed in (1, 2)),
    ]
    core = warm(on_gpu)
    assert core.runner.is_asynchronous
    assert_same_replies(run_together(core, jobs), run_together(core_of(tiny), jobs))


def test_images(tiny, on_gpu):
    pytest.importorskip("PIL")
    image = DecodedImage(bytes(range(256)) * 54, 96, 48, token_count=2, digest=b"a")
    jobs = [replace(JOBS[1], images=(PlacedImage(5, image),))]
    assert_same_replies(run_together(warm(on_gpu), jobs), run_together(core_of(tiny), jobs), 5e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.parametrize("quantization", [None, "fp8", "nvfp4"])
def test_layers_spread_over_two_cards(tiny_folder, quantization):
    options = [replace(ON_GPU, gpus_per_replica=count, quantization=quantization) for count in (1, 2)]
    one, two = (load(Checkpoint(str(tiny_folder)), each) for each in options)
    assert [layer.device.index for layer in two.weights.layers] == [0, 1, 1]
    found = warm(two, kernels="triton", gpus_per_replica=2)
    expected = core_of(one, kernels="triton")
    assert run_alone(found, JOBS[2]).tokens == run_alone(expected, JOBS[2]).tokens


def test_the_engines_thread_with_a_cache_of_the_default_size_and_verify(tiny_folder):
    free = torch.cuda.mem_get_info()[0]
    engine = Engine.of(Checkpoint(str(tiny_folder)), replace(ON_GPU, max_batch_size=1), 300, lambda load: None)
    described = describe_engine(engine.core)
    engine.close()
    assert described["backends"]["graphs"]
    assert described["cache"]["bytes"] > free / 2
    del engine
    assert verify.main([str(tiny_folder)]) == 0


@pytest.mark.parametrize("compiler", [{}, {"CC": "absent"}], ids=["Triton's launcher", "cuda-bindings"])
def test_the_doctors_trial_passes_with_and_without_a_c_compiler(compiler):
    options = json.dumps({"device": "cuda", "quantization": "fp8"})
    command = [sys.executable, "-m", "serve_app.tools.trial", "bf16", options]
    printed = subprocess.run(command, env=os.environ | compiler, capture_output=True, text=True, check=True).stdout
    checks = [line for line in map(json.loads, printed.splitlines()) if "stage" not in line]
    assert [check.get("ok") for check in checks] == [True] * 3, checks


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_two_ranks_record_their_graphs_and_say_what_one_says(tiny_folder, on_gpu):
    options = replace(ON_GPU, tensor_parallel_size=2, max_batch_size=3, prefill_chunk=64, kv_cache_gb=0.1)
    leader = Leader(options)
    try:
        leader.connect()
        core = build_core(load(Checkpoint(str(tiny_folder)), options, leader), options)
        warm_up(core, options)
        assert core.runner.graphs
        jobs = [*JOBS, causal_job(9, top_logprobs=0)]
        assert_same_replies(run_together(core, jobs), run_together(core_of(on_gpu, stops=True), jobs), 0.01)
    finally:
        leader.close()
