"""LoRA folders for the tiny checkpoints, as the two published recipes name their tensors."""

import json
import re

import torch
from safetensors.torch import save_file

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.loading.loader import empty_model, load, shapes_of
from serve_app.engine.options import EngineOptions
from serve_app.gemma import blank
from tests.support.checkpoints import CANVAS, TINY

TRL = ("model.encoder.language_model", "model.decoder")
NEMO = ("model",)


def factors(stacks=TRL, rank=4, seed=0, config=None, **widths):
    config = config or blank.model_config(CANVAS, **TINY | widths)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes_of(empty_model(config, torch.float32)).items():
        if match := re.fullmatch(r"model\.decoder\.(layers\.\d+\.(?:self_attn|mlp)\.\w+_proj)\.weight", name):
            for stack in stacks:
                a, b = (torch.randn(size, generator=generator) for size in ((rank, shape[1]), (shape[0], rank)))
                stem = f"base_model.model.{stack}.{match[1]}"
                tensors |= {f"{stem}.lora_A.weight": a / shape[1] ** 0.5, f"{stem}.lora_B.weight": b / 10}
    return tensors


def write(folder, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    save_file(factors() if tensors is None else tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config))
    return folder


def checkpoint_with(folder, **adapters):
    return Checkpoint(str(folder), adapters=tuple(Adapter.of(name, str(each)) for name, each in adapters.items()))


def load_with(folder, options=None, **adapters):
    checkpoint = checkpoint_with(folder, **adapters)
    checkpoint.check()
    return load(checkpoint, options or EngineOptions())
