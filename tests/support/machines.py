"""Machines as `inspect_machine` describes them, and a checkpoint of the published size on a stand-in hub."""

import json
import shutil
from dataclasses import replace

from serve_app.machine.gpus import Card, Driver
from serve_app.machine.inspection import Machine
from serve_app.machine.software import Software
from serve_app.tools.shapes import config_of
from tests.support.checkpoints import edit_json
from tests.support.nvidia import MIB

SOFTWARE = Software("2.14.1+cu130", (13, 0), has_triton=True, has_cuda_bindings=True, missing_packages=())
DRIVER = Driver((13, 0), "580.95.05")


def machine(*gpus, software=(), **changes):
    cards = tuple(
        Card(gpu.name, gpu.capability, gpu.cuda_mib * MIB, (gpu.cuda_mib - gpu.used_mib) * MIB, f"uuid-{at}", str(at))
        for at, gpu in enumerate(gpus)
    )
    usual = Machine(DRIVER if gpus else None, cards, replace(SOFTWARE, **dict(software)), 2**37, bool(gpus))
    return replace(usual, **changes)


def write_published(folder, tiny_folder):
    """The published config and index. Its one shard is a few bytes, which nothing should fetch."""
    config_of("full").save_pretrained(folder)
    edit_json(folder / "config.json", dtype="bfloat16")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(tiny_folder / name, folder)
    names = ("model.decoder.layers.0.layer_scalar", "model.encoder.language_model.layers.0.layer_scalar")
    index = {"weight_map": dict.fromkeys(names, "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model-1.safetensors").write_bytes(b"weights")
    return folder
