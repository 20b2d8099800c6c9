"""Where weights go, in which precision, and how much memory they leave."""

import ctypes
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil
import torch

from serve_app.checkpoints.footprint import GIB
from serve_app.checkpoints.memory_budget import (
    CACHE_SHARE,
    WORKING_BYTES,
    Holding,
    MemoryBudget,
    context_bytes,
    unified_free_bytes,
)
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError, describe

logger = logging.getLogger(__name__)

_LARGEST_CONTEXT_BYTES = GIB
_HOST_MEMORY_PER_CACHE = 4  # By default a CPU's cache takes a quarter of the memory that is available.
_DECODER_LAYERS = "model.decoder.layers"
_ENCODER_LAYERS = "model.encoder.language_model.layers"
_UNLAYERED = [
    *(f"model.decoder.{name}" for name in ("embed_tokens", "norm", "rotary_emb", "self_conditioning")),
    *(f"model.encoder.language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb")),
    *("model.encoder.vision_tower", "model.encoder.embed_vision", "lm_head"),
]


def devices_for(options: EngineOptions, rank: int = 0) -> list[torch.device]:
    """Of one rank."""
    if options.device == "cpu":
        return [torch.device("cpu")]
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        raise StartupError(f"device: torch cannot use a GPU ({describe(error)}). Run `easel doctor`") from None
    found = torch.cuda.device_count()
    needed = options.gpus_per_replica * options.tensor_parallel_size
    if found < needed:
        raise StartupError(f"device: torch {torch.__version__} sees {found} GPUs, but needs {needed}")
    return [torch.device("cuda", rank + index) for index in range(options.gpus_per_replica)]


def budget_on(devices: list[torch.device], working_bytes: int, ranks: int = 1) -> MemoryBudget:
    """Each rank judges by its own card, as if the others were like it."""
    if devices[0].type == "cpu":
        return MemoryBudget(psutil.virtual_memory().total)
    free = min(map(_free_bytes, devices)) + context_bytes(ranks)  # This process has taken that much already.
    cards = ranks * len(devices)
    return MemoryBudget(cards * free, cards, working_bytes)


def holdings(devices: Iterable[torch.device]) -> dict[str, Holding]:
    """By each card's UUID, once start-up has ended."""
    found = {}
    for card in (device for device in devices if device.type == "cuda"):
        free = _free_bytes(card)
        held = torch.cuda.memory_reserved(card) + _LARGEST_CONTEXT_BYTES
        found[str(torch.cuda.get_device_properties(card).uuid)] = Holding(held + WORKING_BYTES, held + free)
    return found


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
    has_bf16 = any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))
    may_use_them = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can forbid it.
    if weight_dtype == torch.bfloat16 and has_bf16 and may_use_them:
        return torch.bfloat16
    return torch.float32


def keep_freed_memory() -> None:
    """glibc hands a step's larger tensors back to the kernel, and faulting them in again is an eighth of a CPU step."""
    trim_threshold = -1
    top_pad = -2
    mmap_threshold = -3
    with suppress(AttributeError, OSError):  # another C library
        for option, size in ((mmap_threshold, 32 * 2**20), (trim_threshold, GIB), (top_pad, 64 * 2**20)):
            ctypes.CDLL(None).mallopt(option, size)


def cache_pages(layout: PageLayout, kv_cache_gb: float | None, reserved_bytes: int) -> int:
    """As many as were asked for, or by default as many as the fullest device can spare."""
    spare = {device: _spare_bytes(device, reserved_bytes) for device in layout.device_bytes}
    if torch.device("cpu") in spare:
        spare[torch.device("cpu")] //= layout.ranks  # They all draw on the same memory.
    most = max(min(spare[device] // size for device, size in layout.device_bytes.items()), 0)
    if kv_cache_gb is None:
        if torch.device("cpu") in spare:
            return most // _HOST_MEMORY_PER_CACHE
        return int(most * CACHE_SHARE)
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
    return _free_bytes(device) - reserved_bytes


def _free_bytes(card: torch.device) -> int:
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(card)
    if torch.cuda.get_device_properties(card).is_integrated:
        return unified_free_bytes()
    return free
