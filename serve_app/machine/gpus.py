"""Ask NVIDIA's driver about itself and the cards that this process may use."""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

import pynvml

from serve_app.checkpoints.memory_budget import unified_free_bytes

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
# Of CUdevice_attribute
_INTEGRATED = 18
_MAJOR = 75
_MINOR = 76
_NAME_BYTES = 256
_UUID_BYTES = 16
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # the newest release that it supports
    version: str | None = None
    error: int = 0  # from `cuInit`


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for sm_90
    empty_bytes: int  # that would be free if no program used it
    free_bytes: int
    uuid: str
    selector: str  # what CUDA_VISIBLE_DEVICES calls it


def find_gpus() -> tuple[Driver | None, tuple[Card, ...]]:
    """CUDA says which cards are visible, and in which order: NVML lists them all, and in another."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")  # A torch without CUDA, which is a fault to report, brings no bindings.
    except OSError:
        return None, ()
    error = cuda.cuInit(0)
    release = _integer(cuda, "cuDriverGetVersion")
    driver = Driver((release // 1000, release % 1000 // 10), _driver_version(), error)
    if error:
        return driver, ()
    count = _integer(cuda, "cuDeviceGetCount")
    return driver, tuple(_card(cuda, index) for index in range(count))


def has_nvidia_hardware() -> bool:
    """With or without a driver."""
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    return None


def _card(cuda: ctypes.CDLL, index: int) -> Card:
    device = _integer(cuda, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(_NAME_BYTES)
    cuda.cuDeviceGetName(name, len(name), device)
    identity = ctypes.create_string_buffer(_UUID_BYTES)
    cuda.cuDeviceGetUuid_v2(identity, device)
    uuid = str(UUID(bytes=identity.raw))
    total = ctypes.c_size_t()
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    major = _integer(cuda, "cuDeviceGetAttribute", _MAJOR, device)
    minor = _integer(cuda, "cuDeviceGetAttribute", _MINOR, device)
    if _integer(cuda, "cuDeviceGetAttribute", _INTEGRATED, device):
        empty_bytes = unified_free_bytes(available=total.value)
        free_bytes = unified_free_bytes()
    else:
        empty_bytes = total.value
        free_bytes = _free_bytes(uuid, total.value)
    selector = str(index)
    if selectors := os.environ.get("CUDA_VISIBLE_DEVICES"):
        selector = selectors.split(",")[index].strip()
    return Card(name.value.decode(), 10 * major + minor, empty_bytes, free_bytes, uuid, selector)


def _free_bytes(uuid: str, total: int) -> int:
    """CUDA could say only from a context, which would take memory from whatever runs on the card."""
    for kind in ("GPU", "MIG"):
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{uuid}")
            return min(pynvml.nvmlDeviceGetMemoryInfo(handle).free, total)
    return total


def _integer(cuda: ctypes.CDLL, function: str, *arguments: int) -> int:
    result = ctypes.c_int()
    getattr(cuda, function)(ctypes.byref(result), *arguments)
    return result.value
