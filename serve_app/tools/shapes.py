"""Random weights in the published model's layout: at full size, or with every width divided by eight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.gemma import blank

CANVAS = 256
PUBLISHED_VOCABULARY = 262_144
SHAPES = {"eighth": 8, "full": 1}  # what the widths are divided by
_WIDTHS = {"hidden_size": 2816, "intermediate_size": 2112, "moe_intermediate_size": 704}
_HEAD_WIDTHS = {"head_dim": 256, "global_head_dim": 512}
_LAYOUT = {
    "num_hidden_layers": 30,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "num_experts": 128,
    "top_k_experts": 8,
    "max_position_embeddings": 262_144,
}


def config_of(shape: str, **changes: Any) -> Any:
    widths = _WIDTHS | _HEAD_WIDTHS | {"vocab_size": PUBLISHED_VOCABULARY}
    return blank.model_config(
        CANVAS, **_LAYOUT | {name: width // SHAPES[shape] for name, width in widths.items()} | changes
    )


def random_model(shape: str, device: str, dtype: torch.dtype, **changes: Any) -> Any:
    """It never converges and never stops, so a request costs exactly the steps that it asks for."""
    torch.manual_seed(0)
    with init_empty_weights(include_buffers=False):  # transformers would hold the layers twice before tying them.
        model = DiffusionGemmaForBlockDiffusion._from_config(config_of(shape, **changes), dtype=dtype)
    made: dict[str, Tensor] = {}
    for name, empty in model.named_parameters(remove_duplicate=False):
        twin = name.replace("encoder.language_model", "decoder").replace("lm_head", "model.decoder.embed_tokens")
        if twin not in made:
            values = torch.ones(empty.shape, dtype=dtype, device=device)
            made[twin] = torch.nn.Parameter(values.normal_(std=0.02) if empty.dim() > 1 else values)
        made[name] = made[twin]
    model.load_state_dict(made, strict=False, assign=True)
    model.to(device)
    model.generation_config = blank.generation_config()
    model.eval().requires_grad_(False)
    model.model.decoder.embed_tokens.weight[: len(blank.SPECIAL_TOKENS)] = 0
    return model


@contextmanager
def routing(kind: str, routers: Sequence[Tensor]) -> Iterator[None]:
    """Skewed routing sends most rows to a quarter of the experts, as a canvas that is mostly padding may."""
    factor = {"even": 1, "skewed": 8}[kind]  # A power of two, so that undoing it is exact.
    for router in routers:
        router[: len(router) // 4] *= factor
    try:
        yield
    finally:
        for router in routers:
            router[: len(router) // 4] /= factor
