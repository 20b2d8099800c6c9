"""Whole requests through Triton's kernels, with and without graphs."""

from dataclasses import replace

import pytest
import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine import runner
from serve_app.engine.graphs import cuda_graph_recorder, graph_sizes
from serve_app.engine.loading.loader import load
from serve_app.engine.model.transfer import Download
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import describe_engine, record_graphs
from serve_app.jobs import DecodedImage, Job, PlacedImage, SamplingParams
from tests.support import adapters, layouts, replay
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, assert_same_replies, causal_job, core_of, finish, job_of, prompt_of, run_together
from tests.support.interpreter import DEVICE

IMAGE = PlacedImage(5, DecodedImage(bytes(range(256)) * 162, 144, 96, token_count=6, digest=b"a"))


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(Checkpoint(str(tiny_folder)), EngineOptions(DEVICE.type, kernels="triton"))


@pytest.fixture(scope="module")
def backends(model):
    return core_of(model, kernels="triton").runner.backends


def test_prompts_images_cached_prefixes_and_canvases_in_one_batch(tiny, model, backends):
    shared = job_of(35, max_tokens=4, steps=1, top_logprobs=0, branch_points=(21,))
    jobs = [
        shared,
        replace(shared, tokens=shared.tokens[:21] + prompt_of(2, 1)),
        job_of(14, max_tokens=CANVAS + 1, seed=2, steps=2, top_logprobs=0, images=(IMAGE,)),
    ]
    core = core_of(model, backends, prefill_chunk=40)
    runs = run_together(core, jobs)
    assert_same_replies(runs, run_together(core_of(tiny), jobs))
    assert runs[1].cached == 21
    names = describe_engine(core)["backends"]
    assert [names[each] for each in ("attention", "experts", "norms", "sampler")] == ["triton"] * 4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Rows of padding hold whatever was in memory.
def test_one_replay_a_step_whatever_the_context_or_the_settings(tiny, model, backends, monkeypatch):
    core = core_of(model, backends, max_batch_size=2)
    with torch.inference_mode():
        record_graphs(core.runner, cuda_graph_recorder() if DEVICE.type == "cuda" else replay.record, "triton")
    jobs = [
        Job(
            prompt_of(70),
            6,
            SamplingParams(1, temperature=0.7, max_steps=2, canvas_length=3, entropy_bound=9, top_logprobs=0),
        ),
        Job(prompt_of(9), 2, SamplingParams(2, top_k=2, max_steps=3, canvas_length=2, entropy_bound=9, top_logprobs=0)),
    ]
    runs = [Run(core, job) for job in jobs]
    core.step()  # the prompts
    monkeypatch.setattr(core.runner, "_forward", None)
    finish(core)
    assert_same_replies(runs, run_together(core_of(tiny), jobs))
    shown = job_of(14, max_tokens=2, seed=2, steps=1, top_logprobs=0, images=(IMAGE,))
    penalised = [causal_job(3, 4, seed, frequency_penalty=-9, top_k=5) for seed in range(2)]
    for jobs in ([shown], [job.with_sampling(draft_sources=(), min_tokens=2) for job in penalised]):
        assert_same_replies(run_together(core, jobs), run_together(core_of(tiny), jobs))
    drafted = replace(causal_job(2, 4), prediction=(40, 41)).with_sampling(
        draft_sources=("prediction",), top_logprobs=0
    )
    assert_same_replies(run_together(core, [drafted]), run_together(core_of(tiny), [drafted]))
    assert describe_engine(core)["backends"]["graphs"] == 10


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layout", ["nvfp4", "int4"])
def test_adapters_over_4_bit_weights_share_one_replay(quantized_folders, tmp_path, monkeypatch, layout):
    folder, twin = quantized_folders(layout)
    stacks = {"trl": adapters.TRL, "nemo": adapters.NEMO}
    made = {
        name: adapters.write(tmp_path / name, adapters.factors(each, seed=len(name), **layouts.WIDTHS))
        for name, each in stacks.items()
    }
    model = adapters.load_with(folder, EngineOptions(DEVICE.type, kernels="triton"), **made)
    core = core_of(model, kernels="triton", max_batch_size=3)
    monkeypatch.setattr(runner, "graph_sizes", lambda *inputs: graph_sizes(*inputs)[1::13])  # The interpreter is slow.
    with torch.inference_mode():
        record_graphs(core.runner, cuda_graph_recorder() if DEVICE.type == "cuda" else replay.record, "triton")
    monkeypatch.setattr(core.runner, "_forward", None)
    jobs = [job_of(2, max_tokens=CANVAS, steps=2, top_logprobs=0, adapter=name) for name in (None, *made)]
    assert_same_replies(run_together(core, jobs), run_together(core_of(adapters.load_with(twin, **made)), jobs), 5e-3)
    assert describe_engine(core)["backends"]["lora"] == "triton"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_next_replay_comes_before_the_last_one_is_read(tiny, model, backends, monkeypatch):
    events = []
    wait = Download.wait
    recorder = cuda_graph_recorder() if DEVICE.type == "cuda" else replay.record

    def record(step):
        recorded = recorder(step)
        return lambda: events.append("replay") or recorded()

    core = core_of(model, backends, max_batch_size=1)
    with torch.inference_mode():
        record_graphs(core.runner, record, "triton")
    monkeypatch.setattr(Download, "wait", lambda download: events.append("sync") or wait(download))
    for job in (job_of(3, CANVAS, steps=3), causal_job(3, 3).with_sampling(draft_sources=())):
        expected = run_together(core_of(tiny), [job])
        events.clear()
        assert_same_replies(run_together(core, [job]), expected)
        assert events == ["replay", "replay", "sync", "replay", "sync", "sync"]
