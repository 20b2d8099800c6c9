"""Quantised checkpoints against their decoded twins, and quantising while loading."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.codecs import CODECS, quantize_nvfp4
from serve_app.engine.kernels.matrix import FP8
from serve_app.engine.loading.loader import load, load_reference
from serve_app.engine.loading.source import WeightSource
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import describe_engine
from serve_app.errors import StartupError
from serve_app.gemma.prompt.images import decode
from serve_app.tools.logits import our_logits, reference_logits
from tests.support import layouts
from tests.support.checkpoints import CANVAS, edit_json
from tests.support.driving import core_of, logits_of, prompt_of, relative_error
from tests.support.images import encoded, noise

# The experts' format, attention's and the dense MLP's
FORMATS = {
    "fp8": ("fp8", "fp8", "fp8"),
    "nvfp4": ("nvfp4", "plain", "plain"),
    "nvfp4-compressed": ("nvfp4", "plain", "plain"),
    "int4": ("int4", "int4", "plain"),
}


def loaded(folder, **options):
    return load(Checkpoint(str(folder)), EngineOptions(**options))


def formats_of(model):
    (found,) = {
        (layer.moe.gate_up.format, layer.qkv.matrix.format, layer.dense.down.matrix.format)
        for layer in model.weights.layers
    }
    return found


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def read(tensors, *shape):
    named = {f"w.{name}": tensor for name, tensor in tensors.items()}
    return WeightSource(named, {}, torch.float32, torch.device("cpu")).matrix("w", shape)


@pytest.mark.parametrize("layout", FORMATS)
def test_each_layout_stays_packed_and_gives_its_twins_log_probabilities(quantized_folders, layout):
    folder, twin = quantized_folders(layout)
    model = loaded(folder)
    prompt = prompt_of(30)
    canvas = prompt_of(CANVAS, 1)
    assert formats_of(model) == FORMATS[layout]
    weights_per_byte = 1 if layout == "fp8" else 2
    assert model.weights.layers[0].moe.down.values.nbytes == 6 * 64 * 32 // weights_per_byte
    assert describe_engine(core_of(model))["weights"]["experts"] == FORMATS[layout][0]
    expected = reference_logits(load_reference(Checkpoint(str(twin)), EngineOptions()), prompt, canvas)
    for backends in (Backends(), None):
        found = our_logits(core_of(model, backends), prompt, canvas)
        torch.testing.assert_close(found.log_softmax(-1), expected.log_softmax(-1), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "formats"),
    [("nvfp4", ("nvfp4", "fp8", "fp8")), ("int4", ("int4", "int4", "fp8")), ("fp8", FORMATS["fp8"])],
)
def test_dense_quantization_goes_beside_any_experts_and_widens_nothing(quantized_folders, layout, formats):
    folder = quantized_folders(layout)[0]
    model = loaded(folder, dense_quantization="fp8")
    assert formats_of(model) == formats
    assert model.weights.layers[0].moe.router.matrix.format == model.weights.conditioning.down.matrix.format == "plain"
    error = relative_error(logits_of(model), logits_of(loaded(folder)))
    if layout == "fp8":
        assert error == 0
    else:
        assert 0.005 < error < 0.5  # Random weights magnify it.


def test_dense_quantization_leaves_plain_experts_alone(tiny_folder):
    assert formats_of(loaded(tiny_folder, dense_quantization="fp8")) == ("plain", "fp8", "fp8")


def test_nvfp4_is_unpacked_as_compressed_tensors_unpacks_it():
    package = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    tensors, _ = layouts.encode("nvfp4-compressed", 24, 64)
    values = package.unpack_fp4_from_uint8(tensors["weight_packed"], 24, 64, torch.float32)
    scales = tensors["weight_scale"].float().repeat_interleave(16, 1) / tensors["weight_global_scale"]
    torch.testing.assert_close(read(tensors, 24, 64).decoded(torch.float32), values * scales)


@pytest.mark.parametrize("group", [16, 32, 128])
def test_int4_is_unpacked_as_compressed_tensors_packs_it(group):
    package = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    values = torch.randint(-8, 8, (24, 256), dtype=torch.int8)
    scales = torch.rand(24, 256 // group).half()
    matrix = read({"weight_packed": package.pack_to_int32(values, 4), "weight_scale": scales}, 24, 256)
    assert matrix.decoded(torch.float32).equal(values * scales.float().repeat_interleave(group, 1))


def test_the_tensors_decide_a_matrixs_format_and_not_the_config(quantized_folders, tmp_path):
    original, twin = quantized_folders("int4")
    folder = shutil.copytree(original, tmp_path / "mixed")
    kept = "model.decoder.layers.1.self_attn.k_proj"
    tensors = {name: tensor for name, tensor in tensors_of(folder).items() if not name.startswith(kept)}
    layouts.save_shards(tensors | {f"{kept}.weight": tensors_of(twin)[f"{kept}.weight"]}, folder)
    model = loaded(folder)
    assert [layer.qkv.matrix.format for layer in model.weights.layers] == ["int4", "plain", "int4"]
    torch.testing.assert_close(logits_of(model), logits_of(loaded(twin)), atol=2e-3, rtol=0)


def test_modelopts_own_file_is_enough_to_tell_the_size(quantized_folders, tmp_path):
    folder = shutil.copytree(quantized_folders("nvfp4")[0], tmp_path / "copy")
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert Checkpoint(str(folder)).footprint().expert_format == formats_of(loaded(folder))[0] == "nvfp4"


def test_an_int4_checkpoint_in_float16_is_computed_in_bfloat16(quantized_folders, tmp_path):
    folder = shutil.copytree(quantized_folders("int4")[0], tmp_path / "copy")
    halves = {name: each.half() if each.is_floating_point() else each for name, each in tensors_of(folder).items()}
    layouts.save_shards(halves, folder)
    edit_json(folder / "config.json", dtype="float16")
    assert loaded(folder).weights.layers[0].dense.down.matrix.values.dtype == torch.bfloat16
    assert loaded(folder, dtype="float16").weights.layers[0].dense.down.matrix.values.dtype == torch.float16


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"weight_zero_point": torch.zeros(8, 2, dtype=torch.int32)}, "asymmetric or reordered int4"),
        ({"weight_g_idx": torch.zeros(64, dtype=torch.int32)}, "asymmetric or reordered int4"),
        ({"weight_scale": torch.ones(64, 3)}, r"q_proj.weight_scale has the shape \[64, 3\]"),
        ({"weight_packed": torch.ones(64, 8)}, "is torch.float32 where its format has torch.int32"),
    ],
)
def test_an_int4_that_would_be_misread_is_refused(quantized_folders, tmp_path, added, message):
    folder = shutil.copytree(quantized_folders("int4")[0], tmp_path / "copy")
    added = {f"model.decoder.layers.0.self_attn.q_proj.{name}": tensor for name, tensor in added.items()}
    layouts.save_shards(tensors_of(folder) | added, folder)
    with pytest.raises(StartupError, match=message):
        loaded(folder)


def test_codes_without_their_scales_are_not_read_as_numbers():
    with pytest.raises(StartupError, match="has no scales"):
        read({"weight": torch.ones(4, 16).to(FP8)}, 4, 16)


@pytest.mark.parametrize(("bits", "is_nan"), [(0x7E, False), (0xFE, False), (0x7F, True), (0xFF, True)])
def test_a_nan_in_fp8_is_found(bits, is_nan):
    tensors = {"weight": torch.tensor([[1, bits]], dtype=torch.uint8).view(FP8), "weight_scale": torch.ones(())}
    with pytest.raises(StartupError, match="NaN") if is_nan else nullcontext():
        assert read(tensors, 1, 2).format == "fp8"


@pytest.mark.parametrize(("quantization", "least", "most"), [("fp8", 0.005, 0.15), ("nvfp4", 0.05, 0.4)])
def test_the_setting_quantises_the_experts_and_nothing_else(tiny, tiny_folder, quantization, least, most):
    quantized = loaded(tiny_folder, quantization=quantization)
    assert formats_of(quantized) == (quantization, "plain", "plain")
    assert quantized.weights.embedding.equal(tiny.weights.embedding)
    torch.testing.assert_close(logits_of(quantized), logits_of(quantized, Backends()), atol=1e-3, rtol=1e-3)
    assert least < relative_error(logits_of(quantized)[0], logits_of(tiny)[0]) < most
    image = decode(encoded(noise(1)), {"max_soft_tokens": 70})
    torch.testing.assert_close(quantized.vision.embed(image), tiny.vision.embed(image))


@pytest.mark.parametrize(
    ("layout", "quantization", "expected"),
    [("fp8", "nvfp4", ("nvfp4", "fp8", "fp8")), ("int4", "nvfp4", FORMATS["int4"]), ("nvfp4", "fp8", FORMATS["nvfp4"])],
)
def test_the_setting_only_ever_narrows(quantized_folders, layout, quantization, expected):
    assert formats_of(loaded(quantized_folders(layout)[0], quantization=quantization)) == expected


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.026), ("nvfp4", 0.095), ("int4", 0.097)])
@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
def test_the_error_of_rounding_normal_weights_at_any_size(format, error, size):
    values = size * torch.randn(3, 64, 512, generator=torch.Generator().manual_seed(0))
    values[0, 0] = 0
    if format == "int4" and size < 1:
        values /= size  # Its scales are float16.
    decoded = CODECS[format].quantize(values).decoded(torch.float32)
    assert relative_error(decoded, values) == pytest.approx(error, rel=0.05)
    assert not decoded[0, 0].any()


def test_nvfp4_takes_the_nearest_code():
    values = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    matrix = quantize_nvfp4(values)
    every_code = (replace(matrix, values=torch.full_like(matrix.values, 0x11 * code)) for code in range(16))
    nearest = torch.stack([(each.decoded(torch.float32) - values).abs() for each in every_code]).amin(0)
    torch.testing.assert_close((matrix.decoded(torch.float32) - values).abs(), nearest)


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("stack", ["model.decoder", "model.encoder.language_model"])
def test_unquantised_copies_beside_the_quantised_matrices_are_left_unread(quantized_folders, tmp_path, layout, stack):
    original, twin = quantized_folders(layout)
    stored = tensors_of(original)
    copies = {
        name.replace("model.decoder", stack): torch.ones_like(each, dtype=torch.bfloat16)
        for name, each in tensors_of(twin).items()
        if ".experts." in name or name.replace(".weight", ".weight_scale") in stored.keys() - {name}
    }
    folder = shutil.copytree(original, tmp_path / "both")
    layouts.save_shards(copies | stored, folder)
    assert logits_of(loaded(folder)).equal(logits_of(loaded(original)))


@pytest.mark.parametrize(
    ("layout", "label"),
    [
        ("fp8", {"quant_method": "fp8"}),
        ("fp8", {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("nvfp4", {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}),
        ("int4", {"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}),
    ],
)
def test_another_label_for_the_same_tensors_gives_the_same_model(quantized_folders, tmp_path, layout, label):
    original, _ = quantized_folders(layout)
    folder = shutil.copytree(original, tmp_path / "relabelled")
    edit_json(folder / "config.json", quantization_config=label)
    assert logits_of(loaded(folder)).equal(logits_of(loaded(original)))
