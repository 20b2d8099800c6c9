"""Where weights go, in which precision, and how much memory they leave."""

import ctypes
import logging
import sys
from contextlib import suppress

import psutil
import torch

from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from serve_app.model_files.footprint import CUDA_BYTES, GIB, WORKING_BYTES, Room

logger = logging.getLogger(__name__)

_ROW_BYTES = 2**17  # of working memory, for each row of a pass at the published widths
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


def room_on(devices: list[torch.device]) -> Room:
    if devices[0].type == "cpu":
        return Room(psutil.virtual_memory().total)
    torch.cuda.empty_cache()
    free = min(torch.cuda.mem_get_info(device)[0] for device in devices)
    return Room(len(devices) * (free + CUDA_BYTES), len(devices))  # The driver has taken its share already.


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


def activation_dtype(weight_dtype: torch.dtype, device: torch.device, kernels: str = "auto") -> torch.dtype:
    """A CPU without bf16 instructions multiplies float32 several times faster, even counting the conversion."""
    if device.type != "cpu":
        return weight_dtype
    if kernels == "triton":  # Its interpreter cannot multiply bf16.
        return torch.float32
    capabilities: dict = getattr(torch.cpu, "get_capabilities", dict)()  # Older releases lack it.
    native = weight_dtype == torch.bfloat16 and any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))
    return weight_dtype if native else torch.float32


def keep_freed_memory() -> None:
    """glibc hands a step's larger tensors back to the kernel, and faulting them in again is an eighth of a CPU step."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with suppress(AttributeError, OSError):  # another C library
        for option, size in ((mmap_threshold, 32 * 2**20), (trim_threshold, GIB), (top_pad, 64 * 2**20)):
            ctypes.CDLL(None).mallopt(option, size)


def working_bytes(options: EngineOptions, canvas_length: int) -> int:
    """What the KV cache must leave free on a card."""

    def rows(each: EngineOptions) -> int:  # of the largest graph, and of the largest pass without one
        return 3 * each.max_batch_size * canvas_length + each.prefill_chunk

    return WORKING_BYTES + max(rows(options) - rows(EngineOptions()), 0) * _ROW_BYTES


def cache_pages(layout: PageLayout, kv_cache_gb: float | None, reserved_bytes: int) -> int:
    """As many as were asked for, or by default as many as the fullest device can spare."""
    spare = {device: _spare_bytes(device, reserved_bytes) for device in layout.device_bytes}
    most = max(min(spare[device] // size for device, size in layout.device_bytes.items()), 0)
    if kv_cache_gb is None:
        return most // 4 if torch.device("cpu") in spare else most * 19 // 20
    asked = int(kv_cache_gb * GIB / layout.page_bytes)
    if asked > most:
        logger.warning(
            "kv_cache_gb is %g, but only %.1f GiB are free for it.", kv_cache_gb, most * layout.page_bytes / GIB
        )
    return min(asked, most)


def _spare_bytes(device: torch.device, reserved_bytes: int) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    if device.type == "meta":  # A dry run's tensors have no storage.
        return sys.maxsize
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] - reserved_bytes
