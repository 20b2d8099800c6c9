"""The logits of two steps on one canvas, from transformers and from our network. The second step is conditioned."""

from typing import Any

import torch
from torch import Tensor

from serve_app.blocks import Sampling
from serve_app.engine.backends import Backends
from serve_app.engine.model.kv_cache import CacheLayout, KVCache
from serve_app.engine.model.network import CanvasSpan, EncodedSpan

_TEMPERATURE = 0.8


@torch.inference_mode()
def reference_logits(model: Any, prompt: list[int], canvas: list[int]) -> Tensor:
    """[2, canvas, vocabulary]"""
    inputs = {"input_ids": [prompt], "decoder_input_ids": [canvas]}
    tensors = {name: torch.tensor(tokens, device=model.device) for name, tokens in inputs.items()}
    first = model(**tensors).logits
    second = model(**tensors, self_conditioning_logits=(first / _TEMPERATURE).to(model.dtype)).logits
    return torch.cat([first, second])


@torch.inference_mode()
def our_logits(backends: Backends, prompt: list[int], canvas: list[int], chunk: int = 2048) -> Tensor:
    """[2, canvas, vocabulary]"""
    network, head = backends.network, backends.head
    cache = KVCache(network.weights, CacheLayout(network.weights, len(canvas)), len(prompt))
    for start in range(0, len(prompt), chunk):
        network.forward([EncodedSpan(cache, start, torch.tensor(prompt[start : start + chunk]))])
    logits, conditioning = [], None
    for _ in range(2):
        (hidden,) = network.forward([CanvasSpan(cache, len(prompt), torch.tensor(canvas), conditioning)])
        conditioning = head.read(hidden, _TEMPERATURE, torch.zeros(len(canvas)), Sampling()).conditioning
        logits.append(head.logits(hidden))
    return torch.stack(logits)
