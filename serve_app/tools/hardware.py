"""What this machine can do at best, and how much of its memory some work takes."""

import ctypes
import gc
import os
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import psutil
import torch

from serve_app.engine.model.weights import Weights, tensors_in

_SQUARE_SIDES = {"cuda": 8192, "cpu": 1536}  # of a product that is large enough to show the full rate
_TIMINGS = 8
_WATCH_INTERVAL_S = 0.005


@dataclass(frozen=True)
class HardwareLimits:
    bytes_per_second: float
    flops: float


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_processor_name()}, {torch.get_num_threads()} of {os.cpu_count()} threads"


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                _, _, name = line.partition(":")
                return name.strip()
    return platform.processor()


def measure_limits(device: torch.device, dtype: torch.dtype) -> HardwareLimits:
    buffer = torch.ones(2**28, device=device)  # 1 GiB, well beyond any cache
    side = _SQUARE_SIDES[device.type]
    square = torch.randn(side, side, device=device, dtype=dtype)
    read_s = _fastest(buffer.sum)
    product_s = _fastest(lambda: (square @ square)[0, 0])
    return HardwareLimits(bytes_per_second=buffer.nbytes / read_s, flops=2 * side**3 / product_s)


def floor_ms(
    weights: Weights, limits: HardwareLimits, batch: int, width: int, context: int, experts_reached: float
) -> float:
    """The longer of reading the weights and the cache once, and of doing the arithmetic at the measured rate."""
    size = 2.0 * weights.embedding.nbytes  # for the head, and for the expected embedding
    products = 2 * weights.embedding.numel()
    for layer in weights.layers:
        shape = layer.shape
        experts = [layer.moe.gate_up[0], layer.moe.down[0]]
        keys = min(context, shape.window or context) + width
        size += sum(each.nbytes for each in tensors_in(layer.linears))
        size += experts_reached * sum(each.nbytes for each in tensors_in(experts))
        size += batch * keys * shape.kv_heads * (shape.key_dim + shape.head_dim) * weights.dtype.itemsize
        products += sum(prod(linear.matrix.shape) for linear in layer.linears)
        products += layer.moe.top_k * sum(prod(each.shape) for each in experts)
        products += 2 * shape.heads * shape.head_dim * keys
    reading_s = size / limits.bytes_per_second
    arithmetic_s = 2 * batch * width * products / limits.flops
    return 1000 * max(reading_s, arithmetic_s)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def peak_extra_bytes(work: Callable[[], object], device: torch.device) -> int:
    """How far memory rose during `work`: torch's own count on a GPU, and the resident size on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with suppress(AttributeError):  # Freed memory that glibc has kept would hide the rise.
        ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    done = threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(_WATCH_INTERVAL_S):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def _fastest(compute: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        compute().item()
        times.append(time.perf_counter() - started)
    return min(times)
