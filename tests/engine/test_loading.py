import gc
import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate.utils import check_device_map
from safetensors.torch import load_file, save_file
from transformers import DiffusionGemmaConfig

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.footprint import GIB, PUBLISHED
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.loading.assembly import Recipe
from serve_app.engine.loading.loader import denoising_config, empty_model, load, read_weights, shapes_of
from serve_app.engine.loading.placement import device_map, spread
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.options import EngineOptions
from serve_app.engine.scheduling.kv_manager import KVManager
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.errors import StartupError
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.tools.layouts import stored_tensors
from serve_app.tools.shapes import model_without_storage
from tests.support import layouts
from tests.support.checkpoints import edit_json
from tests.support.driving import core_of, logits_of, relative_error

LAYER = "model.decoder.layers.1"
ENCODER_LAYER = "model.encoder.language_model.layers.1"


def weights_of(config):
    model = empty_model(config, torch.bfloat16)
    meta = [torch.device("meta")]
    return read_weights(model, stored_tensors(model, "bf16"), meta, Recipe(torch.bfloat16, torch.bfloat16), {})


def rewrite(folder, changes):
    """A value of None removes its tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: each.clone() for name, each in tensors.items() if each is not None}, folder / "new", {"format": "pt"}
    )
    (folder / "new").replace(folder / "model.safetensors")


def loaded(folder, **options):
    return load(Checkpoint(str(folder)), EngineOptions(**options))


def test_the_published_config_and_tokenizer_load(published_folder):
    checkpoint = Checkpoint(str(published_folder))
    model_info = checkpoint.model_info()
    assert model_info.context_length == 262144
    assert model_info.canvas_length == 256
    assert model_info.max_new_tokens is None
    assert 24e9 < model_info.parameters < 26e9
    assert Vocabulary.of(checkpoint).spell(list(model_info.stop_tokens)) == "<eos><turn|><|tool_response>"
    assert denoising_config(checkpoint) == DenoisingConfig(256, model_info.stop_tokens)
    published, vision = weights_of(DiffusionGemmaConfig.from_dict(checkpoint.config()))
    benchmarked = model_without_storage("full", "bf16")
    assert [each.shape for each in tensors_in(published)] == [each.shape for each in tensors_in(benchmarked.weights)]
    assert shapes_of(vision._tower) == shapes_of(benchmarked.vision._tower)
    assert checkpoint.footprint() == PUBLISHED
    layout = PageLayout.of(published)
    assert list(layout.page_sizes.values()) == [16, 256]
    assert layout.page_bytes == 3200 * 1024


@pytest.mark.parametrize("gib", [0.3, 0.7, 2, 9])
def test_the_context_that_is_foretold_is_one_that_the_cache_holds(gib):
    layout = PageLayout.of(model_without_storage("full", "bf16").weights)
    groups = [CacheGroup(size, shape.window) for shape, size in layout.page_sizes.items()]
    held = KVManager(groups, int(gib * GIB) // layout.page_bytes, 0).capacity(256, 280)
    assert 0 <= min(held, 262_144) - PUBLISHED.cache.tokens_in(int(gib * GIB), 2) < 1000


def test_config_dir_overrides_the_checkpoint_and_may_be_saved_on_windows(tiny_folder, tmp_path):
    changed = json.loads((tiny_folder / "generation_config.json").read_text()) | {"max_new_tokens": 99, "t_max": 2}
    (tmp_path / "generation_config.json").write_bytes(
        json.dumps(changed, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((tiny_folder / name).read_text().encode("utf-8-sig"))
    checkpoint = Checkpoint(str(tiny_folder), str(tmp_path))
    assert checkpoint.model_info().max_new_tokens == 99
    assert load(checkpoint, EngineOptions()).denoising.t_max == 2
    assert Vocabulary.of(checkpoint).encode(["a"])


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{LAYER}.mlp.up_proj.weight", None, r"no tensor .*layers.1.mlp.up_proj"),
        ("model.encoder.embed_vision.embedding_projection.weight", None, "no tensor model.encoder.embed_vision"),
        (f"{LAYER}.mlp.up_proj.weight", torch.ones(25, 32), r"shape \[25, 32\] where config.json gives \[24, 32\]"),
        (f"{LAYER}.experts.down_proj", torch.ones(7, 32, 16), r"experts.down_proj has the shape \[7, 32, 16\]"),
        ("model.decoder.layers.3.layer_scalar", torch.ones(1), "layers.3.layer_scalar that config.json does not"),
        (f"{LAYER}.mlp.up_proj.bias", torch.ones(24), "up_proj.bias that config.json does not describe"),
        (f"{LAYER}.mlp.up_proj.lora_A.weight", torch.ones(2, 32), "part of a LoRA"),
        (f"{ENCODER_LAYER}.mlp.up_proj.weight", torch.ones(24, 32), "not tied: model.encoder.*up_proj.weight differs"),
        (f"{LAYER}.mlp.up_proj.weight", torch.full((24, 32), -torch.inf), "up_proj.weight holds NaN or infinity"),
        (f"{LAYER}.experts.0.down_proj.weight", torch.ones(32, 16), "both .*experts.down_proj and .*experts.0.down"),
        ("lm_head.weight", torch.ones(384, 32), "not tied: lm_head.weight differs"),
    ],
)
def test_a_tensor_that_is_missing_misshapen_unknown_or_untied_is_named(folder, name, tensor, message):
    rewrite(folder, {name: tensor})
    for quantization in (None, "fp8"):
        with pytest.raises(StartupError, match=message) as raised:
            loaded(folder, quantization=quantization)
        assert "\n" not in str(raised.value)


def test_tied_tensors_may_be_stored_twice_or_under_the_encoders_name(tiny, folder):
    stored = load_file(folder / "model.safetensors")
    twice = {"lm_head.weight": stored["model.decoder.embed_tokens.weight"]}
    twice |= {
        f"{ENCODER_LAYER}.mlp.{name}_proj.weight": stored[f"{LAYER}.mlp.{name}_proj.weight"] for name in ("up", "down")
    }
    rewrite(folder, twice | {f"{LAYER}.mlp.down_proj.weight": None})
    assert logits_of(loaded(folder)).equal(logits_of(tiny))


@pytest.mark.parametrize(
    "name", ["model.decoder.layers.2.experts.down_proj", "model.encoder.embed_vision.embedding_projection.weight"]
)
def test_one_nan_is_named_even_where_a_warm_up_would_not_reach_it(folder, name):
    tensor = load_file(folder / "model.safetensors")[name].clone()
    tensor.view(-1)[-1] = torch.nan
    rewrite(folder, {name: tensor})
    with pytest.raises(StartupError, match=f"{name} holds NaN"):
        loaded(folder)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_only_the_shards_and_tensors_that_the_index_lists_count(tiny_folder, folder, quantization):
    tensors = load_file(tiny_folder / "model.safetensors")
    layouts.save_shards(tensors, folder)
    stale = {name: torch.ones_like(each) for name, each in tensors.items()}
    for name in ("a-stale.safetensors", "z-stale.safetensors"):
        save_file(stale, folder / name)
    own = {name: each.clone() for name, each in load_file(folder / "model-1.safetensors").items()}
    save_file(stale | own, folder / "model-1.safetensors")
    assert logits_of(loaded(folder, quantization=quantization)).equal(
        logits_of(loaded(tiny_folder, quantization=quantization))
    )


def test_loading_leaves_nothing_but_the_weights(folder):
    def live_bytes():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        storages = (each.untyped_storage() for each in tensors if each.is_cpu)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    before = live_bytes()
    stored = (folder / "model.safetensors").stat().st_size
    model = loaded(folder)
    assert live_bytes() - before < 1.02 * stored
    assert not [each for each in psutil.Process().memory_maps() if str(folder) in each.path]
    assert model.vision


def test_weights_that_cannot_fit_are_refused_before_they_are_read(folder, monkeypatch):
    fitting = Checkpoint(str(folder)).footprint().weight_bytes("fp8")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=fitting))
    assert loaded(folder, quantization="fp8")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"does not fit: .* Set quantization to fp8"):
        loaded(folder)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_stays_close_with_or_without_native_products(tiny, tiny_folder, monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    narrow = load(Checkpoint(str(tiny_folder)), EngineOptions(dtype="bfloat16"))
    assert narrow.weights.layers[0].moe.down.values.dtype == torch.bfloat16
    assert narrow.weights.dtype == (torch.bfloat16 if native else torch.float32)
    assert core_of(narrow).runner.backends.experts.name == "torch (batched products)"
    assert relative_error(logits_of(narrow)[0], logits_of(tiny)[0]) < 0.15


def test_the_device_map_covers_the_model_and_keeps_tied_layers_together(reference):
    cards = [torch.device("cuda", index) for index in range(4)]
    assert [spread(30, cards).count(card) for card in cards] == [7, 8, 7, 8]
    mapped = device_map(3, cards[:2])
    check_device_map(reference, mapped)
    for stack in ("decoder", "encoder.language_model"):
        assert [mapped[f"model.{stack}.layers.{index}"].index for index in range(3)] == [0, 1, 1]


def test_an_expert_beyond_the_configs_count_is_named(folder):
    rewrite(folder, {f"{LAYER}.experts.down_proj": None, f"{LAYER}.experts.6.down_proj.weight": torch.ones(32, 16)})
    with pytest.raises(StartupError, match=r"experts.6.down_proj.weight that config.json does not describe"):
        loaded(folder)


def test_a_config_may_leave_its_dtype_open_but_not_contradict_itself(folder):
    edit_json(folder / "config.json", dtype="auto")
    assert loaded(folder).weights.embedding.is_floating_point()
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"num_hidden_layers": 5})
    with pytest.raises(StartupError, match=r"config.json that transformers refuses.*num_hidden_layers"):
        loaded(folder)
    edit_json(folder / "config.json", dtype="int8")
    with pytest.raises(StartupError, match="has the dtype int8"):
        loaded(folder)
