"""Small checkpoints of the real architecture. Nothing here needs Ray or pydantic."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.gemma import blank

CANVAS = 8
WINDOW = 12
PUBLISHED = Path(__file__).parents[3] / "shared" / "checkpoint"
TINY = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "max_position_embeddings": 4096,
}


def random_model(canvas=CANVAS, **changes):
    """Every weight and scalar is random, so that none can be skipped or swapped unnoticed."""
    torch.manual_seed(0)
    model = DiffusionGemmaForBlockDiffusion._from_config(blank.model_config(canvas, **TINY | changes)).eval()
    model.generation_config = blank.generation_config()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5 * (2 if "embed_tokens" in name or "lm_head" in name else 1))
            else:
                tensor.uniform_(0.6, 1.4).mul_(0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1)
    return model


def save(model, folder):
    model.save_pretrained(folder)
    blank.save_tokenizer(folder, size=model.config.text_config.vocab_size)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_soft_tokens": 70}}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def unpack_published(folder):
    if not PUBLISHED.is_dir():
        pytest.skip("the published configs and tokenizer are not at hand")
    for path in PUBLISHED.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "tokenizer.json").write_bytes(gzip.decompress((PUBLISHED / "tokenizer.json.gz").read_bytes()))
    return folder
