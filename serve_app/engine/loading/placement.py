"""Where weights go, in which precision, and how much memory they leave."""

import ctypes
from contextlib import suppress

import psutil
import torch

from serve_app.engine.model.weights import Weights
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError

GIB = 2**30
_STEP_HEADROOM = 2 * GIB  # a step's working memory, and the vision tower's
_DECODER_LAYERS, _ENCODER_LAYERS = "model.decoder.layers", "model.encoder.language_model.layers"
_UNLAYERED = [
    *(f"model.decoder.{name}" for name in ("embed_tokens", "norm", "rotary_emb", "self_conditioning")),
    *(f"model.encoder.language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb")),
    *("model.encoder.vision_tower", "model.encoder.embed_vision", "lm_head"),
]


def devices_for(options: EngineOptions) -> list[torch.device]:
    if options.device == "cpu":
        return [torch.device("cpu")]
    found = torch.cuda.device_count()
    if found < options.gpus_per_replica:
        raise StartupError(f"device: torch {torch.__version__} sees {found} GPUs, but needs {options.gpus_per_replica}")
    return [torch.device("cuda", index) for index in range(options.gpus_per_replica)]


def spread(layer_count: int, devices: list[torch.device]) -> list[torch.device]:
    """Each layer's device. The first also holds the embedding and the vision tower, so it takes no remainder."""
    return [devices[((index + 1) * len(devices) - 1) // layer_count] for index in range(layer_count)]


def device_map(layer_count: int, devices: list[torch.device]) -> dict[str, torch.device]:
    """For accelerate. Encoder and decoder layers are tied, so each pair must share a device."""
    if len(devices) == 1:
        return {"": devices[0]}
    layers = enumerate(spread(layer_count, devices))
    placed = {f"{stack}.{index}": device for index, device in layers for stack in (_DECODER_LAYERS, _ENCODER_LAYERS)}
    return dict.fromkeys(_UNLAYERED, devices[0]) | placed


def activation_dtype(weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without bf16 instructions multiplies float32 several times faster, even counting the conversion."""
    if device.type == "cuda":
        return weight_dtype
    capabilities: dict = getattr(torch.cpu, "get_capabilities", dict)()  # Older releases lack it.
    native = weight_dtype == torch.bfloat16 and any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))
    return weight_dtype if native else torch.float32


def keep_freed_memory() -> None:
    """glibc hands a step's larger tensors back to the kernel, and faulting them in again is an eighth of a CPU step."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with suppress(AttributeError, OSError):  # another C library
        for option, size in ((mmap_threshold, 32 * 2**20), (trim_threshold, GIB), (top_pad, 64 * 2**20)):
            ctypes.CDLL(None).mallopt(option, size)


def cache_budget(weights: Weights) -> int:
    """Bytes for keys and values, such that the fullest device holds its layers' share of them."""
    if weights.device.type == "cpu":
        return psutil.virtual_memory().available // 4
    torch.cuda.empty_cache()
    budgets = []
    for shape in weights.rotaries:
        homes = [layer.device for layer in weights.layers if layer.shape == shape]
        for device in set(homes):
            free = torch.cuda.mem_get_info(device)[0] - _STEP_HEADROOM
            budgets.append(0.9 * free * len(homes) / homes.count(device))  # A tenth goes to fragmentation.
    return max(int(min(budgets)), 0)
