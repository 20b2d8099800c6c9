"""Copies between the host and the device that wait for nothing but their own place in the device's queue."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the pass that the device is running."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory()
    return tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class Download:
    """The tensors as they will be once the work queued so far is done. Work that is queued later does not delay it."""

    def __init__(self, tensors: Sequence[Tensor | None], device: torch.device) -> None:
        self._copies = [_start_copy(each) for each in tensors]
        self._done = None
        if device.type == "cuda":
            self._done = torch.cuda.current_stream(device).record_event()

    def wait(self) -> list[np.ndarray]:
        """An absent tensor gives an empty array."""
        if self._done:
            self._done.synchronize()
        return [_as_array(each) for each in self._copies]


def _start_copy(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.to("cpu", non_blocking=True, copy=True)


def _as_array(copy: Tensor | None) -> np.ndarray:
    if copy is None:
        return np.empty((0, 0))
    return copy.numpy()
