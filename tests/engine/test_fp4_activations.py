"""The setting `fp4_activations`, which a CPU follows with the reference."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.loading.loader import load
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from tests.support.driving import core_of, job_of, run_alone
from tests.support.layouts import save_shards

FP4 = EngineOptions(fp4_activations=True)
EXPERT = "model.decoder.layers.1.experts.4"


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(
    ("layout", "name", "power"), [("nvfp4", "input_scale", 1), ("nvfp4-compressed", "input_global_scale", -1)]
)
def test_each_expert_gets_its_stored_scales_and_they_change_the_reply(quantized_folders, layout, name, power):
    folder, _ = quantized_folders(layout)
    stored = tensors_in(folder)
    gate, up, down = (stored[f"{EXPERT}.{part}_proj.{name}"].item() ** power for part in ("gate", "up", "down"))
    model = load(Checkpoint(str(folder)), FP4)
    moe = model.weights.layers[1].moe
    assert moe.gate_up.input_scales[4].item() == pytest.approx(max(gate, up))
    assert moe.down.input_scales[4].item() == pytest.approx(down)
    job = job_of(20, 8, steps=1, top_logprobs=0)
    rounded = run_alone(core_of(model, fp4_activations=True), job)
    usual = run_alone(core_of(load(Checkpoint(str(folder)), EngineOptions())), job)
    assert rounded.logprobs != pytest.approx(usual.logprobs, abs=0.01)


def test_a_checkpoint_that_is_not_in_nvfp4_is_refused(tiny_folder):
    with pytest.raises(StartupError, match=r"calibrated input scales.*is not one"):
        load(Checkpoint(str(tiny_folder)), EngineOptions(fp4_activations=True, quantization="nvfp4"))


@pytest.mark.parametrize(("scale", "words"), [(None, "4.up_proj has none"), (0.0, "is not a positive number")])
def test_a_scale_that_is_missing_or_zero_is_named(quantized_folders, tmp_path, scale, words):
    folder = shutil.copytree(quantized_folders("nvfp4")[0], tmp_path / "copy")
    stored = tensors_in(folder)
    del stored[f"{EXPERT}.up_proj.input_scale"]
    if scale is not None:
        stored[f"{EXPERT}.up_proj.input_scale"] = torch.tensor(scale)
    save_shards(stored, folder)
    with pytest.raises(StartupError, match=words):
        load(Checkpoint(str(folder)), FP4)
    assert load(Checkpoint(str(folder)), EngineOptions()).weights.layers[1].moe.down.input_scales is None
