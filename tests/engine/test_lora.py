"""Adapters against peft over transformers, in float32."""

import itertools
import shutil
from dataclasses import replace

import pytest
import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.lora import Lora
from serve_app.engine.loading.loader import load_reference
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError, Unavailable
from serve_app.tools.logits import reference_logits
from tests.support import adapters, layouts
from tests.support.adapters import NEMO, TRL, factors, load_with
from tests.support.checkpoints import CANVAS
from tests.support.driving import (
    Run,
    assert_same_replies,
    core_of,
    finish,
    job_of,
    logits_of,
    prompt_of,
    run_alone,
    run_together,
)

BOTH = r".*(decoder|language_model)\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"
Q_PROJ = "base_model.model.model.decoder.layers.0.self_attn.q_proj"


def trained(base, folder, train=lambda name, weight: None, **config):
    """Saves an adapter with peft, and returns peft's own logits."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "target_modules": BOTH, "init_lora_weights": False} | config)
    model = peft.get_peft_model(load_reference(Checkpoint(str(base)), EngineOptions()), config).eval()
    for name, weight in model.named_parameters():
        train(name, weight.data)
    model.save_pretrained(folder)
    return reference_logits(model, prompt_of(30), prompt_of(CANVAS, 1))


@pytest.fixture(scope="module")
def adapted(tiny_folder, tmp_path_factory):
    """Three adapters of unlike rank, one of which touches a single matrix."""
    root = tmp_path_factory.mktemp("adapters")
    single = {name: each for name, each in factors(rank=9, seed=2).items() if name.startswith(Q_PROJ)}
    made = {"trl": factors(), "nemo": factors(NEMO, rank=3, seed=1), "single": single}
    folders = {name: adapters.write(root / name, tensors) for name, tensors in made.items()}
    return load_with(tiny_folder, **folders), folders


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {"up_proj": 9, r"layers\.1\.self_attn\.q_proj": 5}},
        {"target_modules": r".*decoder\.layers\.\d+\.self_attn\.[qv]_proj"},
        {"target_modules": r".*language_model\.layers\.0\.mlp\.\w+_proj"},
        {"target_modules": r".*(layers\.\d+\.router\.proj|self_conditioning\.\w+_proj)"},
    ],
    ids=["both modes", "rslora", "patterns", "decoder only", "encoder only", "router and conditioning"],
)
def test_logits_agree_with_peft_and_the_base_is_untouched(tiny, tiny_folder, tmp_path, config):
    expected = trained(tiny_folder, tmp_path, **config)
    base = logits_of(tiny)
    assert not torch.allclose(expected, base, atol=0.02)
    model = load_with(tiny_folder, tuned=tmp_path)
    torch.testing.assert_close(logits_of(model, adapter="tuned"), expected, atol=1e-3, rtol=1e-3)
    assert logits_of(model).equal(base)


def on_text(name, weight):
    if "lora_" in name and "vision" not in name:
        weight += torch.randn_like(weight) / 10


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "init_lora_weights": True},
        *({"init_lora_weights": each} for each in ("mica", "nora")),
    ],
    ids=["all-linear", "mica", "nora"],
)
def test_other_published_recipes_agree_with_peft(tiny, tiny_folder, tmp_path, config):
    expected = trained(tiny_folder, tmp_path, on_text, **config)
    assert not torch.allclose(expected, logits_of(tiny), atol=0.02)
    torch.testing.assert_close(
        logits_of(load_with(tiny_folder, a=tmp_path), adapter="a"), expected, atol=1e-3, rtol=1e-3
    )


def test_all_linear_is_still_refused_once_the_vision_tower_has_learnt(tiny_folder, tmp_path):
    trained(tiny_folder, tmp_path, target_modules="all-linear")
    with pytest.raises(StartupError, match="trains the vision tower"):
        load_with(tiny_folder, a=tmp_path)


def zero_in(part):
    return {name: each * (part not in name or "lora_A" in name) for name, each in factors().items()}


@pytest.mark.parametrize(
    ("tensors", "warning"),
    [
        (factors, None),
        (lambda: factors(NEMO), None),
        (lambda: factors(TRL[1:]), "only the decoder, so causal decoding"),
        (lambda: zero_in("encoder"), "only the decoder, so causal decoding"),
        (lambda: factors(TRL[:1]), "only the encoder, so diffusion"),
        (lambda: zero_in("layers"), "changes nothing"),
    ],
)
def test_start_up_says_when_an_adapter_leaves_a_decoding_untouched(tiny_folder, tmp_path, caplog, tensors, warning):
    load_with(tiny_folder, sql=adapters.write(tmp_path, tensors()))
    warnings = [message for message in caplog.messages if message.startswith("The adapter sql ")]
    assert [warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("layout", ["fp8", "nvfp4", "int4"])
def test_over_a_quantised_base(quantized_folders, tmp_path, layout):
    folder, twin = quantized_folders(layout)
    expected = trained(twin, tmp_path)
    torch.testing.assert_close(logits_of(load_with(folder, a=tmp_path), adapter="a"), expected, atol=2e-3, rtol=1e-3)


def test_nemos_one_set_serves_both_modes(tiny_folder, tmp_path):
    shared = factors(NEMO)
    apart = {
        name.replace("model.layers", f"{stack}.layers"): each.clone() for name, each in shared.items() for stack in TRL
    }
    model = load_with(tiny_folder, a=adapters.write(tmp_path / "a", shared), b=adapters.write(tmp_path / "b", apart))
    torch.testing.assert_close(logits_of(model, adapter="a"), logits_of(model, adapter="b"), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits_of(model, adapter="a"), logits_of(model), atol=0.1)


def test_each_request_of_a_mixed_batch_gets_what_its_adapter_gives_alone(tiny, tiny_folder, adapted):
    model, folders = adapted
    jobs = [job_of(21, top_logprobs=0, adapter=name) for name in (None, *folders)]
    core = core_of(model)
    alone = [tiny, *(load_with(tiny_folder, **{name: each}) for name, each in folders.items())]
    runs = [Run(core, job) for job in jobs]
    core.step()
    assert core.load.batch_size == len(jobs)
    finish(core)
    assert_same_replies(runs, [run_alone(core_of(each), job) for each, job in zip(alone, jobs, strict=True)])
    assert all(one.logprobs != other.logprobs for one, other in itertools.combinations(runs, 2))


def test_adapters_never_share_a_cached_prefix(adapted):
    core = core_of(adapted[0])
    job = job_of(30, top_logprobs=0, branch_points=(21,))
    jobs = [replace(job, adapter=name) for name in (None, "trl", "nemo")]
    first, again = ([run_alone(core, each) for each in jobs] for _ in range(2))
    assert [run.cached for run in first + again] == [0, 0, 0, 21, 21, 21]
    assert_same_replies(again, first)
    assert [run.cached for run in run_together(core_of(adapted[0]), jobs)] == [0, 0, 0]


def test_a_preempted_request_keeps_its_adapter(adapted):
    jobs = [job_of(30, 150, seed, steps=2, adapter=name) for seed, name in enumerate(["trl", None, "nemo"])]
    assert_same_replies(run_together(core_of(adapted[0], pages=15), jobs), run_together(core_of(adapted[0]), jobs))


def test_a_replica_does_not_answer_for_an_adapter_that_it_lacks(tiny, adapted):
    for model in (tiny, adapted[0]):
        error = run_alone(core_of(model), job_of(5, adapter="other")).error
        assert isinstance(error, Unavailable)
        assert "no adapter 'other'" in error.message


def test_without_adapters_no_low_rank_product_runs(tiny, monkeypatch):
    monkeypatch.setattr(Lora, "add", None)
    assert run_alone(core_of(tiny, Backends()), job_of(5)).error is None


@pytest.mark.parametrize(
    ("config", "added", "message"),
    [
        ({"use_dora": True}, {}, "uses DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "uses modules_to_save"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "trains the experts"),
        ({"peft_type": "IA3"}, {}, "IA3 and not LoRA"),
        ({"bias": "all"}, {}, "trained biases"),
        ({"init_lora_weights": "pissa"}, {}, "pissa, which changes the base weights"),
        ({"lora_alpha": torch.nan}, {}, "needs a number as lora_alpha"),
        ({"lora_alpha": None}, {}, "needs a number as lora_alpha"),
        ({"base_model_name_or_path": "google/gemma-4-26B-A4B-it"}, {}, "another base, google/gemma-4-26B-A4B-it"),
        ({"base_model_name_or_path": "/data/models/gemma-4-26B-A4B-it"}, {}, "another base"),
        ({}, {"base_model.model.model.decoder.layers.0.experts.lora_A.weight": 1}, "trains the experts"),
        ({}, {"base_model.model.model.encoder.vision_tower.x.lora_A.weight": 1}, "trains the vision tower"),
        ({}, {f"{Q_PROJ}.lora_magnitude_vector": 1}, "as DoRA does"),
        ({}, {"base_model.model.model.language_model.layers.0.mlp.up_proj.lora_A.weight": 1}, "another base"),
        ({}, {f"{Q_PROJ}.lora_B.weight": None}, "only one of lora_A and lora_B"),
        ({}, {f"{Q_PROJ}.lora_B.weight": 1}, r"another base: its factors for layers.0.self_attn.q_proj are \[4, 32\]"),
        ({}, {f"{Q_PROJ}.lora_A.weight": torch.nan}, "has NaN"),
        ({}, {f"{Q_PROJ.replace('.0.', '.7.')}.lora_{each}.weight": 1 for each in "AB"}, "this model has no layers.7"),
        ({}, {f"{Q_PROJ.replace('.decoder', '')}.lora_{each}.weight": 1 for each in "AB"}, "updates a matrix twice"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(tiny_folder, tmp_path, config, added, message):
    tensors = factors() | {name: value and torch.full((4, 32), float(value)) for name, value in added.items()}
    adapters.write(tmp_path, {name: each for name, each in tensors.items() if each is not None}, **config)
    with pytest.raises(StartupError, match=f"^adapters: sql: .*{message}"):
        load_with(tiny_folder, sql=tmp_path)


@pytest.mark.parametrize("base", ["unsloth/diffusiongemma-26B-A4B-it", "/scratch/base", "models/dg", "ann/copy", None])
def test_the_base_may_have_had_another_name_and_the_config_may_be_saved_on_windows(folder, tmp_path, base):
    config = adapters.write(tmp_path / "a", base_model_name_or_path=base) / "adapter_config.json"
    config.write_bytes(f"{config.read_text()}\r\n".encode("utf-8-sig"))
    assert load_with(folder, a=config.parent).weights.adapters.keys == ["a"]


def test_an_adapter_for_other_widths_or_with_a_missing_file_is_refused(tiny_folder, tmp_path):
    wide = adapters.write(tmp_path / "wide", factors(**layouts.WIDTHS))
    with pytest.raises(StartupError, match="was trained on another base"):
        load_with(tiny_folder, a=wide)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        partial = shutil.copytree(wide, tmp_path / name, ignore=shutil.ignore_patterns(name))
        with pytest.raises(StartupError, match=f"has no {name}"):
            load_with(tiny_folder, a=partial)
