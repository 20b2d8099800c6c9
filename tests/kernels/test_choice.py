"""Choosing backends: what falls back, what stops start-up, and that each self-check can fail."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels import choice
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.choice import candidates, choose_backends
from serve_app.engine.kernels.cpu.experts import BatchedExperts
from serve_app.engine.kernels.self_check import Disagreement, SelfCheck
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.loader import load
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import warm_up
from serve_app.errors import StartupError
from tests.support import adapters
from tests.support.checkpoints import CANVAS
from tests.support.driving import assert_same_replies, core_of, job_of, run_together

H100 = TileTable(Target.card(90, 132))
JOBS = [job_of(length, seed=length, top_logprobs=0) for length in (3, 21, 90)]


@pytest.fixture(scope="module")
def workload(tiny):
    return workload_of(tiny.weights, CANVAS)


@pytest.fixture(scope="module")
def adapted_workload(tiny_folder, tmp_path_factory):
    return workload_of(adapters.load_with(tiny_folder, a=adapters.write(tmp_path_factory.mktemp("a"))).weights, CANVAS)


def with_a_wrong_row(backend, method):
    right = getattr(backend, method)

    def wrong(*arguments, **formats):
        result = right(*arguments, **formats)
        tree_leaves(result)[-1][..., -1, :] *= 1.05
        return result

    setattr(backend, method, wrong)
    return backend


@pytest.mark.parametrize(
    ("operation", "method"),
    [
        *(("attention", method) for method in ("rotate_and_cache", "attend")),
        *(("experts", method) for method in ("route", "apply")),
        ("linear", "multiply"),
        ("lora", "add"),
        *(("norms", method) for method in ("rms_norm", "gated_gelu", "after_attention", "after_feedforward")),
        ("sampler", "sample"),
    ],
)
def test_a_self_check_passes_the_reference_and_finds_one_wrong_row(adapted_workload, operation, method):
    check = getattr(SelfCheck(adapted_workload), operation)
    check(getattr(Backends(), operation))
    with pytest.raises(Disagreement):
        check(with_a_wrong_row(getattr(Backends(), operation), method))


@pytest.mark.parametrize("ignored", ["temperatures", "top_k", "top_p"])
def test_the_samplers_check_finds_a_setting_that_is_ignored(workload, ignored):
    backend = Backends().sampler
    right = Backends().sampler.sample
    off = {"temperatures": 1, "top_k": 0, "top_p": 1}[ignored]
    backend.sample = lambda *inputs: right(
        *inputs[:3], replace(inputs[3], **{ignored: getattr(inputs[3], ignored) * 0 + off})
    )
    with pytest.raises(Disagreement, match="other tokens"):
        SelfCheck(workload).sampler(backend)


@pytest.mark.parametrize(
    ("ignored", "off"),
    [
        *(("temperatures", 1), ("top_k", 0), ("top_p", 1), ("noise_places", 0), ("mask_indices", -1)),
        *(("count_slots", 0), ("uncounted", 0), ("repetition_penalties", 1)),
        *(("frequency_penalties", 0), ("presence_penalties", 0)),
    ],
)
def test_the_causal_samplers_check_finds_a_setting_that_is_ignored(workload, ignored, off):
    backend = Backends().causal_sampler
    right = Backends().causal_sampler.draw
    SelfCheck(workload).causal_sampler(backend)

    def ignoring(hidden, embedding, softcap, draws, tables):
        return right(hidden, embedding, softcap, replace(draws, **{ignored: getattr(draws, ignored) * 0 + off}), tables)

    backend.draw = ignoring
    with pytest.raises(Disagreement, match="other tokens"):
        SelfCheck(workload).causal_sampler(backend)


def test_sparse_conditioning_is_chosen_only_if_it_is_set(workload, caplog):
    for setting, name in ((False, "triton"), (True, "triton (sparse conditioning)")):
        found = candidates(workload, EngineOptions(sparse_conditioning=setting), H100)
        assert found["sampler"][0].build().name == name
    choose_backends(workload, EngineOptions(sparse_conditioning=True))
    assert "sparse_conditioning has no effect without Triton's kernels" in caplog.text


@pytest.mark.parametrize(
    ("layout", "capability", "kernels", "experts", "linear"),
    [
        ("fp8", 90, "auto", "triton (FP8 tensor cores)", "torch (_scaled_mm on FP8 tensor cores)"),
        ("fp8", 89, "triton", "triton (FP8 tensor cores)", "triton (FP8 tensor cores)"),
        ("fp8", 86, "auto", "triton (FP8 decoded in the kernel)", "triton (FP8 decoded in the kernel)"),
        ("nvfp4", 120, "auto", "triton (NVFP4 unpacked in the kernel)", None),
        ("int4", 89, "auto", "triton (int4 unpacked in the kernel)", "triton (int4 unpacked in the kernel)"),
    ],
)
def test_the_first_choice_for_each_layout(quantized_folders, layout, capability, kernels, experts, linear):
    weights = load(Checkpoint(str(quantized_folders(layout)[0])), EngineOptions()).weights
    workload = replace(workload_of(weights, CANVAS), dtype=torch.bfloat16, embedding=weights.embedding.to("meta"))
    found = candidates(workload, EngineOptions(kernels=kernels, compile=False), TileTable(Target.card(capability, 100)))
    fastest = {name: found[name][0].build().name for name in ("experts", "linear") if found[name]}
    assert fastest.get("experts") == experts
    assert fastest.get("linear") == linear


def test_a_cpu_takes_torch_unless_told_otherwise(workload, monkeypatch):
    for kernels in ("auto", "torch"):
        assert all(
            name.startswith("torch")
            for name in choose_backends(workload, EngineOptions(kernels=kernels)).names.values()
        )
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(StartupError, match="TRITON_INTERPRET=1"):
        choose_backends(workload, EngineOptions(kernels="triton"))


@pytest.fixture
def without_a_compiler(monkeypatch):
    def build(name, *arguments):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(choice, "_build", build)
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def test_auto_falls_back_to_the_next_and_says_why_and_what_it_costs(workload, without_a_compiler, monkeypatch, caplog):
    as_on_a_gpu = candidates(workload, EngineOptions(compile=False), H100)
    monkeypatch.setattr(choice, "candidates", lambda *arguments: as_on_a_gpu)
    assert choose_backends(workload, EngineOptions()).names["experts"] == BatchedExperts.name
    assert (
        "For experts, Triton failed its self-check (RuntimeError: Failed to find C compiler.). "
        "Using torch (batched products), which is slower: a layer takes dozens more launches"
    ) in caplog.text
    assert len(caplog.records) == 5

    right = BatchedExperts.apply
    monkeypatch.setattr(BatchedExperts, "apply", lambda *inputs: 1.1 * right(*inputs))
    assert choose_backends(workload, EngineOptions()).names["experts"] == Backends().experts.name
    assert "(Disagreement: it differs from its reference by 10.0%)" in caplog.text


def test_triton_stops_start_up_instead(workload, without_a_compiler):
    with pytest.raises(StartupError, match=r"self-check for experts \(RuntimeError: Failed to find C compiler"):
        choose_backends(workload, EngineOptions(kernels="triton"))


def test_compiled_references_agree_and_no_request_recompiles(tiny, workload, monkeypatch):
    # Traced as on a GPU, but without generating code, which takes minutes on a CPU.
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend="aot_eager", **options)
    )
    backends = choose_backends(workload, EngineOptions(compile=True))
    assert backends.norms.name == backends.sampler.name == "torch (compiled)"
    warm_up(core_of(tiny, backends), EngineOptions())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_replies(*(run_together(core_of(tiny, each), JOBS) for each in (backends, Backends())))


@pytest.mark.parametrize(
    ("device", "setting", "compiles"), [("cpu", None, False), ("meta", None, True), ("meta", False, False)]
)
def test_unless_it_is_set_compile_is_on_everywhere_but_on_a_cpu(workload, device, setting, compiles):
    elsewhere = replace(workload, embedding=workload.embedding.to(device))
    found = candidates(elsewhere, EngineOptions(kernels="torch", compile=setting), H100)
    assert bool(found["norms"]) == compiles
