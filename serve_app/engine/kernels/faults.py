"""After a fault in a kernel every CUDA call of the process fails, so nothing can fall back. Start-up must stop."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from serve_app.errors import StartupError, describe

_WITHOUT_KERNELS = "Set kernels to torch to serve without Easel's kernels, and report what `easel doctor --json` prints"
_waits_for_each_launch = ContextVar("waits_for_each_launch", default=False)


class KernelFault(StartupError):
    pass


@contextmanager
def naming_faults() -> Iterator[None]:
    """A fault is reported by whichever call comes later, so to name its kernel each launch has to be waited for."""
    token = _waits_for_each_launch.set(True)
    try:
        yield
    finally:
        _waits_for_each_launch.reset(token)


def after_launch(kernel: str, device: torch.device) -> None:
    if not _waits_for_each_launch.get():
        return
    if fault := _fault_on(device):
        raise KernelFault(f"{kernel} faulted on the GPU ({fault}). {_WITHOUT_KERNELS}")


def stop_after_a_fault(
    error: Exception, devices: Iterable[torch.device], culprit: str, advice: str = _WITHOUT_KERNELS
) -> None:
    """Returns only if the devices still work after `error`."""
    if isinstance(error, KernelFault):
        raise error
    for device in devices:
        if fault := _fault_on(device):
            raise KernelFault(f"{culprit} faulted on the GPU ({fault}). {advice}") from None


def _fault_on(device: torch.device) -> str | None:
    try:
        wait_for(device)
    except RuntimeError as error:
        return describe(error)
    return None


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
