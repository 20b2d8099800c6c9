"""What the kernels need to know of a card to choose their tiles."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

_LARGE_SHARED_MEMORY_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_USUAL_SHARED_MEMORY_KIB = 99
_FIRST_WITH_FP8 = 89
_FIRST_WITH_FP4 = 100


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use

    @classmethod
    def card(cls, capability: int, multiprocessors: int) -> "Target":
        shared_kib = _LARGE_SHARED_MEMORY_KIB.get(capability, _USUAL_SHARED_MEMORY_KIB)
        return cls(capability, multiprocessors, 1024 * shared_kib)

    @classmethod
    def of(cls, devices: Iterable[torch.device]) -> "Target":
        """What all of the devices can do."""
        properties = [torch.cuda.get_device_properties(device) for device in devices if device.type == "cuda"]
        cards = [cls.card(10 * each.major + each.minor, each.multi_processor_count) for each in properties]
        if not cards:
            return INTERPRETER
        return cls(
            capability=min(card.capability for card in cards),
            multiprocessors=min(card.multiprocessors for card in cards),
            shared_memory=min(card.shared_memory for card in cards),
        )

    @property
    def native_fp8(self) -> bool:
        return self.capability >= _FIRST_WITH_FP8

    @property
    def native_fp4(self) -> bool:
        return self.capability >= _FIRST_WITH_FP4


# Triton's interpreter runs one program at a time, so it is fastest with the largest tiles and no splitting.
INTERPRETER = Target(capability=0, multiprocessors=1, shared_memory=2**30)
