"""Tensor parallelism on a CPU: two and four processes give what one gives."""

from dataclasses import replace

import pytest
import torch

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import Conversation, Image, Message, Text
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.loading.adapters import AdapterWeights
from serve_app.engine.loading.loader import load
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core
from serve_app.gemma.prompt.images import decode
from serve_app.gemma.prompt.render import render
from serve_app.jobs import Constraint, Job, SamplingParams
from tests.support import adapters, checkpoints
from tests.support.driving import assert_same_replies, causal_job, changed, job_of, run_alone, run_together
from tests.support.images import encoded, noise
from tests.support.ranks import connected, rerunning

SCORED = {"top_logprobs": 2}
JOBS = [
    job_of(30, 12, **SCORED),
    job_of(5, 7, seed=1, canvas_length=3, top_k=5, temperature=0.7, **SCORED),
    causal_job(20, 6, seed=2, repetition_penalty=1.5, **SCORED),
]


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    with connected(request.param) as leader:
        yield leader


def cores_of(checkpoint, ranks, **changes):
    """One over the ranks, and one alone."""
    options = EngineOptions(dtype="float32", kv_cache_gb=0.01, **changes)
    shared = replace(options, tensor_parallel_size=ranks.count)
    return build_core(load(checkpoint, shared, ranks), shared), build_core(load(checkpoint, options), options)


def assert_agree(cores, jobs=JOBS):
    found, expected = (run_together(core, jobs) for core in cores)
    assert_same_replies(found, expected)
    return found, expected


def test_both_decodings_in_one_batch(tiny_folder, ranks):
    assert_agree(cores_of(Checkpoint(str(tiny_folder)), ranks, prefill_chunk=16))


@pytest.mark.parametrize("layout", ["fp8", "nvfp4", "nvfp4-compressed", "int4"])
def test_each_published_format(quantized_folders, ranks, layout):
    folder, _ = quantized_folders(layout)
    assert_agree(cores_of(Checkpoint(str(folder)), ranks))


def test_inputs_that_are_rounded_to_fp4(quantized_folders, ranks):
    folder, _ = quantized_folders("nvfp4")
    assert_agree(cores_of(Checkpoint(str(folder)), ranks, fp4_activations=True), JOBS[1:2])


@pytest.mark.parametrize("quantization", ["fp8", "nvfp4"])
def test_weights_that_are_quantised_while_loading(tiny_folder, ranks, quantization):
    assert_agree(cores_of(Checkpoint(str(tiny_folder)), ranks, quantization=quantization, dense_quantization="fp8"))


def test_a_model_with_fewer_heads_and_experts_than_ranks_and_an_odd_vocabulary(tmp_path, ranks):
    few = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 3, "intermediate_size": 16}
    folder = checkpoints.save(checkpoints.random_model(vocab_size=387, **few), tmp_path)
    assert_agree(cores_of(Checkpoint(str(folder)), ranks))


def test_adapters_that_are_deployed_and_that_are_loaded_later(tiny_folder, tmp_path, ranks):
    first = adapters.write(tmp_path / "first")
    later = adapters.write(tmp_path / "later", adapters.factors(seed=1))
    cores = cores_of(adapters.checkpoint_with(tiny_folder, first=first), ranks, max_adapters=2, max_adapter_rank=4)
    for core in cores:
        slots = core.model.weights.adapters
        updates = AdapterWeights.for_slots(Adapter.of("later", str(later)), slots).updates_for(slots)
        assert core.install_adapter("later", updates, spared=["first"])
    runs, _ = assert_agree(cores, [replace(JOBS[0], adapter=name) for name in (None, "first", "later")])
    assert len({tuple(run.logprobs) for run in runs}) == 3


def test_an_image_and_its_cached_prefix(tiny_folder, vocabulary, ranks):
    images = {Image("1"): decode(encoded(noise(1)), {"max_soft_tokens": 70})}
    prompt = render(Conversation([Message("user", [Text("Look"), *images])]), vocabulary, images)
    job = Job(prompt.tokens, 8, SamplingParams(0, max_steps=2, **SCORED), images=prompt.images)
    job = replace(job, branch_points=(len(prompt.tokens) - 1,))
    cores = cores_of(Checkpoint(str(tiny_folder)), ranks)
    assert_agree(cores, [job])
    (again,), _ = assert_agree(cores, [job])
    assert again.cached == len(prompt.tokens) - 1


def test_drafts(tiny_folder, ranks):
    cores = cores_of(Checkpoint(str(tiny_folder)), ranks)
    job = causal_job(9, 20, ignore_eos=True, **SCORED)
    for core in cores:
        core.costs = Costs(causal_passes=(1, 1, 1))
    (run,), _ = assert_agree(cores, [replace(job, prediction=tuple(run_alone(cores[1], job).tokens))])
    assert run.steps < 10


def test_a_prompts_scores(tiny_folder, ranks):
    job = causal_job(40, 0, prompt_logprobs=1)
    runs = [run_alone(core, job) for core in cores_of(Checkpoint(str(tiny_folder)), ranks, prefill_chunk=16)]
    found, expected = ([score.logprob for score in run.blocks[0].prompt_scores] for run in runs)
    assert len(found) == 39
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_grammars_and_the_faster_samplers(tiny_folder, ranks):
    grammar = Constraint("start: /[a-f]{9}/")
    jobs = [changed(job, constraint=grammar) for job in JOBS]
    jobs += [changed(JOBS[0], freeze=True), changed(JOBS[0], temperature_schedule="entropy", max_steps=6)]
    assert_agree(cores_of(Checkpoint(str(tiny_folder)), ranks), jobs)


def test_graphs_and_passes_that_are_queued_ahead(tiny_folder, ranks):
    cores = cores_of(Checkpoint(str(tiny_folder)), ranks, max_batch_size=2)
    ranks.ask("__setattr__", "recorder", rerunning)
    with torch.inference_mode():
        cores[0].runner.record_graphs(rerunning())
    assert_agree(cores, [*JOBS, causal_job(4, 9, draft_sources=())])


def test_each_rank_holds_only_its_share_and_all_have_the_same_pages(tmp_path, ranks):
    even = {"num_key_value_heads": 4, "num_global_key_value_heads": 4, "num_experts": 32, "intermediate_size": 512}
    folder = checkpoints.save(checkpoints.random_model(**even), tmp_path)
    shared, alone = cores_of(Checkpoint(str(folder)), ranks)
    whole = sum(each.nbytes for each in tensors_in(alone.model.weights))
    unsplit = sum(each.nbytes for each in tensors_in(alone.model.weights.conditioning))
    for held in ranks.ask("weight_bytes"):
        assert held - unsplit == pytest.approx((whole - unsplit) / ranks.count, rel=0.05)
    assert shared.runner.cache.pages == alone.runner.cache.pages
    assert shared.load.budget_bytes == alone.load.budget_bytes
    (own,) = shared.runner.cache.memory.values()
    assert own.nbytes == shared.load.budget_bytes // ranks.count


def test_the_cache_is_as_large_as_the_fullest_rank_allows(tiny_folder, ranks, monkeypatch):
    ask = ranks.ask
    allocated = []

    def with_a_full_card(method, *arguments):
        if method == "allocate":
            allocated.extend(arguments)
        return [17] if method == "spare_pages" else ask(method, *arguments)

    monkeypatch.setattr(ranks, "ask", with_a_full_card)
    shared, _ = cores_of(Checkpoint(str(tiny_folder)), ranks)
    assert allocated == [shared.runner.cache.pages] == [17]
