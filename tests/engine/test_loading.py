import json
import re
import shutil
from contextlib import nullcontext

import pytest
import torch
from accelerate import init_empty_weights
from accelerate.utils import check_device_map
from safetensors.torch import load_file, save_file
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from serve_app.checkpoint import Checkpoint
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.matrix import FP8, quantize_fp8
from serve_app.engine.loading.assembly import assemble
from serve_app.engine.loading.loader import denoising_config, load
from serve_app.engine.loading.placement import device_map, spread
from serve_app.engine.loading.source import Source
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from serve_app.gemma.images import decode
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.tools.logits import our_logits
from serve_app.tools.shapes import config_of
from tests.support.checkpoints import CANVAS, edit_json
from tests.support.driving import core_of, prompt_of
from tests.support.images import encoded, noise

FP8_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def logits_of(model, fast=True):
    return our_logits(core_of(model, None if fast else Backends()), prompt_of(30), prompt_of(CANVAS, 1))


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


def compressed(weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def empty_weights(config):
    with init_empty_weights(include_buffers=False):
        model = DiffusionGemmaForBlockDiffusion._from_config(config, dtype=torch.bfloat16)
    meta = torch.device("meta")
    return assemble(model, Source(model.state_dict(), torch.bfloat16, torch.bfloat16, meta), [meta])


def test_the_published_config_and_tokenizer_load(published_folder):
    checkpoint = Checkpoint(str(published_folder))
    facts = checkpoint.facts()
    assert (facts.context_length, facts.canvas_length, facts.max_new_tokens) == (262144, 256, None)
    assert 24e9 < facts.parameters < 26e9
    assert Vocabulary.of(checkpoint).spell(list(facts.stop_tokens)) == "<eos><turn|><|tool_response>"
    assert denoising_config(checkpoint) == DenoisingConfig(256, facts.stop_tokens)
    published, benchmarked = map(
        empty_weights, (DiffusionGemmaConfig.from_dict(checkpoint.config()), config_of("full"))
    )
    assert [each.shape for each in tensors_in(published)] == [each.shape for each in tensors_in(benchmarked)]
    layout = PageLayout.of(published)
    assert (list(layout.page_sizes.values()), layout.page_bytes) == ([16, 160], 3200 * 1024)


def test_config_dir_overrides_the_checkpoint_and_may_be_saved_on_windows(tiny_folder, tmp_path):
    changed = json.loads((tiny_folder / "generation_config.json").read_text()) | {"max_new_tokens": 99, "t_max": 2}
    (tmp_path / "generation_config.json").write_bytes(
        json.dumps(changed, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((tiny_folder / name).read_text().encode("utf-8-sig"))
    checkpoint = Checkpoint(str(tiny_folder), str(tmp_path))
    assert (checkpoint.facts().max_new_tokens, load(checkpoint, EngineOptions()).denoising.t_max) == (99, 2)
    assert Vocabulary.of(checkpoint).encode(["a"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "is a 'llama' model"),
        ({"tie_word_embeddings": False}, "untied embeddings"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq quantization"),
        ({"quantization_config": compressed(FP8_CHANNELS | {"num_bits": 4})}, "4-bit float"),
        ({"text_config": {}}, "missing or wrong entry"),
    ],
)
def test_another_architecture_or_format_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        Checkpoint(str(folder)).check()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(StartupError, match=name.removeprefix("model")):
        Checkpoint(str(folder)).check()


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_missing_tensor_is_not_filled_with_noise(folder, quantization):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.decoder.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match=r"no tensor .*layers.1.mlp.up_proj"):
        load(Checkpoint(str(folder)), EngineOptions(quantization=quantization))


@pytest.mark.parametrize(
    "name", ["model.decoder.layers.2.experts.down_proj", "model.encoder.embed_vision.embedding_projection.weight"]
)
def test_one_nan_is_named_even_where_a_warm_up_would_not_reach_it(folder, name):
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = tensors[name].clone()
    tensors[name].view(-1)[-1] = torch.nan
    save_file(tensors, folder / "broken.safetensors", {"format": "pt"})
    (folder / "broken.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} holds NaN"):
        load(Checkpoint(str(folder)), EngineOptions())


@pytest.mark.parametrize(("bits", "is_nan"), [(0x7E, False), (0xFE, False), (0x7F, True), (0xFF, True)])
def test_so_is_a_nan_in_fp8(bits, is_nan):
    tensors = {"w.weight": torch.tensor([[1, bits]], dtype=torch.uint8).view(FP8), "w.weight_scale": torch.ones(())}
    with pytest.raises(StartupError, match="NaN") if is_nan else nullcontext():
        assert Source(tensors, torch.float32, torch.float32, torch.device("cpu")).matrix("w").quantized


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_stays_close_with_or_without_native_products(tiny, tiny_folder, monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native}, raising=False)
    narrow = load(Checkpoint(str(tiny_folder)), EngineOptions(dtype="bfloat16"))
    assert narrow.weights.layers[0].moe.down.values.dtype == torch.bfloat16
    assert narrow.weights.dtype == (torch.bfloat16 if native else torch.float32)
    assert core_of(narrow).runner.backends.experts.name == "torch (batched products)"
    assert relative_error(logits_of(narrow)[0], logits_of(tiny)[0]) < 0.15


def test_fp8_quantises_the_experts_while_loading(tiny, tiny_folder):
    quantized = load(Checkpoint(str(tiny_folder)), EngineOptions(quantization="fp8"))
    assert all(layer.moe.gate_up.values.dtype == FP8 for layer in quantized.weights.layers)
    torch.testing.assert_close(logits_of(quantized), logits_of(quantized, fast=False), atol=1e-3, rtol=1e-3)
    assert 0 < relative_error(logits_of(quantized)[0], logits_of(tiny)[0]) < 0.15
    image = decode(encoded(noise(1)), {"max_soft_tokens": 70})
    torch.testing.assert_close(quantized.vision.embed(image), tiny.vision.embed(image))


def test_the_compressed_tensors_layout_equals_its_dequantised_weights(folder, tmp_path):
    stored, plain = {}, load_file(folder / "model.safetensors")

    def compress(name, matrix):
        values, scales = vars(quantize_fp8(matrix)).values()
        stored[name], stored[f"{name}_scale"] = values, scales.bfloat16()
        matrix.copy_(values.float() * scales.bfloat16())

    for name, tensor in plain.items():
        if ".experts." in name:
            prefix, _, kind = name.rpartition(".")
            for expert, matrices in enumerate(tensor):
                parts = (
                    {"down": matrices}
                    if kind == "down_proj"
                    else dict(zip(("gate", "up"), matrices.chunk(2), strict=True))
                )
                for part, matrix in parts.items():
                    compress(f"{prefix}.{expert}.{part}_proj.weight", matrix)
        elif re.search(r"decoder.layers.*(self_attn|mlp)\.\w+_proj", name):
            compress(name, tensor)
        else:
            stored[name] = tensor
    twin = shutil.copytree(folder, tmp_path / "twin")
    save_file(plain, twin / "plain.safetensors", {"format": "pt"})
    (twin / "plain.safetensors").replace(twin / "model.safetensors")
    save_file(stored, folder / "stored.safetensors")
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", quantization_config=compressed(FP8_CHANNELS))

    found, expected = (load(Checkpoint(str(each)), EngineOptions()) for each in (folder, twin))
    layer = found.weights.layers[0]
    assert {each.values.dtype for each in (layer.moe.down, layer.qkv.matrix, layer.dense.gate_up.matrix)} == {FP8}
    torch.testing.assert_close(logits_of(found), logits_of(expected), atol=1e-3, rtol=1e-3)


def test_the_device_map_covers_the_model_and_keeps_tied_layers_together(reference):
    cards = [torch.device("cuda", index) for index in range(4)]
    assert [spread(30, cards).count(card) for card in cards] == [7, 8, 7, 8]
    mapped = device_map(3, cards[:2])
    check_device_map(reference, mapped)
    for stack in ("decoder", "encoder.language_model"):
        assert [mapped[f"model.{stack}.layers.{index}"].index for index in range(3)] == [0, 1, 1]
