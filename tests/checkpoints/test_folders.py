"""What start-up says of a folder before it loads anything."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.quantization import UnsupportedQuantization, expert_format
from serve_app.engine.loading.loader import denoising_config
from serve_app.errors import StartupError
from tests.support import adapters
from tests.support.checkpoints import edit_json
from tests.support.layouts import FP8_CHANNELS, INT4_GROUPS, compressed, save_shards

INDEX = "model.safetensors.index.json"


def refusal(model, **fields):
    with pytest.raises(StartupError) as raised:
        Checkpoint(str(model), **fields).pinned().check()
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def sharded(folder):
    save_shards(load_file(folder / "model.safetensors"), folder)
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "is a 'llama' model"),
        ({"tie_word_embeddings": False}, "untied embeddings"),
        ({"text_config": {}}, "missing or wrong entry"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "is quantised for MLX. Name the checkpoint that it was made"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq quantization. Easel reads bf16, FP8, NVFP4"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "modelopt's W4A8_AWQ"),
        ({"quantization_config": compressed(FP8_CHANNELS | {"strategy": "block"})}, "8-bit float by block"),
        ({"quantization_config": compressed(INT4_GROUPS | {"symmetric": False})}, "asymmetric 4-bit int"),
        ({"quantization_config": compressed(INT4_GROUPS | {"type": "float"})}, "4-bit float by group of 32"),
        ({"quantization_config": compressed(INT4_GROUPS) | {"transform_config": {"R1": {}}}}, "rotated"),
    ],
)
def test_another_architecture_or_format_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert f"has no {name.removeprefix('model')}" in refusal(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "has a model-1.safetensors that is cut off"),
        (lambda path: path.write_bytes(b""), "has a model-1.safetensors that is cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Run git lfs pull"),
        (lambda path: path.unlink(), "has no model-1.safetensors, which its index lists"),
        (lambda path: save_file({"other": torch.ones(1)}, path), "in model-1.safetensors, where its index puts it"),
        (lambda path: save_file({"other": torch.ones(1)}, path, {"format": "mlx"}), "has MLX weights"),
        (lambda path: path.with_name(INDEX).write_text('{"weight_map": []}'), "without a weight_map"),
        (lambda path: path.with_name(INDEX).write_text('{"weight_map": {'), f"{INDEX} is not valid JSON"),
    ],
)
def test_a_damaged_shard_or_index_is_named(sharded, damage, message):
    damage(sharded / "model-1.safetensors")
    assert message in refusal(sharded)


def test_without_an_index_shards_may_not_disagree(sharded):
    expected = Checkpoint(str(sharded)).tensor_files()
    (sharded / INDEX).unlink()
    assert Checkpoint(str(sharded)).tensor_files() == expected
    shutil.copy(sharded / "model-0.safetensors", sharded / "old.safetensors")
    assert "in model-0.safetensors and in old.safetensors. Remove the older file" in refusal(sharded)


def test_an_index_may_be_saved_on_windows_and_yields_to_one_file_as_in_transformers(sharded, tiny_folder):
    text = json.dumps(json.loads((sharded / INDEX).read_text()), indent=1)
    (sharded / INDEX).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert len(set(Checkpoint(str(sharded)).tensor_files().values())) == 2
    shutil.copy(tiny_folder / "model.safetensors", sharded)
    assert set(Checkpoint(str(sharded)).tensor_files().values()) == {sharded / "model.safetensors"}


def test_gguf_is_named_as_a_file_a_folder_or_beside_a_config(folder, tmp_path):
    (folder / "model.safetensors").rename(folder / "Q4_K_M.GGUF")
    assert "is a GGUF file" in refusal(folder / "Q4_K_M.GGUF")
    assert "Its weights are GGUF" in refusal(folder)
    (folder / "config.json").unlink()
    assert "Its weights are GGUF" in refusal(folder)
    assert "is a file. Name the folder" in refusal(folder / "tokenizer.json")


def test_an_adapter_is_not_a_model_and_is_not_passed_over_beside_one(folder, tmp_path):
    adapter = adapters.write(tmp_path / "sql")
    assert "is a LoRA adapter, not a model. Set model to its base" in refusal(adapter)
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    assert "has a LoRA adapter beside its weights" in refusal(folder)
    assert "beside its weights" in refusal(folder, adapters=(Adapter.of("other", str(adapter)),))
    listed = Checkpoint(str(folder), adapters=(Adapter.of("sql", str(folder)),))
    listed.check()
    assert set(listed.tensor_files().values()) == {folder / "model.safetensors"}
    (folder / "model.safetensors").unlink()
    assert "is a LoRA adapter, not a model" in refusal(folder)


def test_a_folder_of_the_hubs_cache_serves_its_main_or_the_revision_named(tiny_folder, tmp_path):
    cache = tmp_path / "models--ann--tiny"
    old = "a" * 40
    new = "b" * 40
    shutil.copytree(tiny_folder, cache / "snapshots" / old)
    assert Checkpoint(str(cache)).pinned().revision == old
    shutil.copytree(tiny_folder, cache / "snapshots" / new)
    assert f"has no revision main. Set revision to one that it holds: {old}, {new}" in refusal(cache)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(new)
    pinned = Checkpoint(str(cache)).pinned()
    (cache / "refs/main").write_text(f"{old}\r\n")
    assert pinned.name == "ann/tiny"
    assert pinned.weights_folder().name == new
    assert Checkpoint(str(cache)).weights_folder().name == old
    assert Checkpoint(str(cache), revision=new).weights_folder().name == new
    assert Adapter.of("a", f"{cache}@{new}").repository.folder.name == new
    assert "is a folder, which has no revisions" in refusal(tiny_folder, revision="main")


def test_a_relative_folder_is_the_same_from_any_other(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    pinned = Checkpoint(folder.name).pinned()
    monkeypatch.chdir(folder)
    assert pinned.weights_folder() == folder


def test_the_token_that_ends_a_tool_call_stops_the_model_even_if_the_checkpoint_has_lost_it(folder, vocabulary):
    whole = Checkpoint(str(folder)).model_info().stop_tokens
    assert vocabulary.spell(list(whole)).count("<|tool_response>") == 1
    edit_json(folder / "generation_config.json", eos_token_id=whole[0])
    assert vocabulary.spell(list(denoising_config(Checkpoint(str(folder))).stop_tokens)) == "<eos><|tool_response>"


def test_a_fine_tunes_folder_may_be_the_config_dir(tiny_folder, tmp_path):
    checkpoint = Checkpoint(str(tiny_folder), str(adapters.write(tmp_path / "sql")))
    assert set(checkpoint.tensor_files().values()) == {tiny_folder / "model.safetensors"}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def presets(**groups):
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def mixed(**algorithms):
    layers = {f"model.decoder.layers.0.{part}": {"quant_algo": each} for part, each in algorithms.items()}
    return modelopt("MIXED_PRECISION", quantized_layers=layers)


@pytest.mark.parametrize(
    ("described", "format"),
    [
        (modelopt("W4A16_NVFP4"), "nvfp4"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "nvfp4"}}, "nvfp4"),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8"),
        (modelopt(None, kv_cache_quant_algo="FP8"), "plain"),
        (mixed(experts="NVFP4", self_attn="FP8"), "nvfp4"),
        (mixed(experts="FP8", self_attn="NVFP4"), "fp8"),
        (mixed(self_attn="FP8"), "plain"),
        ({"quant_method": "modelopt", "config_groups": {"0": {"weights": {"num_bits": 8, "type": "float"}}}}, "fp8"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": None}, "fp8"),
        (presets(FP8_DYNAMIC=["Linear"]), "fp8"),
        (presets(NVFP4A16=["re:.*experts.*"], fp8=["re:.*attn.*"]), "nvfp4"),
        (presets(W4A16=["Linear"], UNQUANTIZED=["lm_head"]), "int4"),
    ],
)
def test_each_exporters_label_is_known_in_the_config_and_beside_it(folder, described, format):
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": described}))
    if "quantization" not in described:
        assert Checkpoint(str(folder)).expert_format() == format
    edit_json(folder / "config.json", quantization_config=described)
    (folder / "hf_quant_config.json").unlink()
    assert Checkpoint(str(folder)).expert_format() == format


@pytest.mark.parametrize(
    ("described", "message"),
    [
        (presets(FP8_BLOCK=["Linear"]), "quantization to FP8_BLOCK"),
        (presets(W4A16_ASYM=["Linear"]), "quantization to W4A16_ASYM"),
        (presets(group_0="Linear"), "of a form that Easel does not know"),
        (mixed(experts="NVFP4", self_attn="FP8_PB_WO"), "modelopt's FP8_PB_WO"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "a scale for each block"),
    ],
)
def test_a_label_for_tensors_that_easel_cannot_read_is_refused_by_name(folder, described, message):
    edit_json(folder / "config.json", quantization_config=described)
    assert message in refusal(folder)


def test_the_presets_mean_what_they_do_in_compressed_tensors():
    schemes = pytest.importorskip("compressed_tensors.quantization.quant_scheme")

    def read(group):
        with suppress(UnsupportedQuantization):
            return expert_format(presets(**group))
        return None

    for name in schemes.PRESET_SCHEMES:
        spelt_out = json.loads(schemes.preset_name_to_scheme(name, ["Linear"]).model_dump_json())
        assert read({name: ["Linear"]}) == read({"group_0": spelt_out}), name


@pytest.mark.parametrize("stack", ["model.decoder.", "model."])
def test_a_fine_tune_of_the_decoder_alone_is_named(folder, stack):
    tensors = load_file(folder / "model.safetensors")
    decoder = {name.replace("model.decoder.", stack): each for name, each in tensors.items() if ".decoder." in name}
    save_file(decoder, folder / "decoder", {"format": "pt"})
    (folder / "decoder").replace(folder / "model.safetensors")
    assert "holds only the decoder, as NeMo exports" in refusal(folder)
