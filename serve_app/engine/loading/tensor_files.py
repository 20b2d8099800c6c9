"""Read tensors from safetensors files, one at a time."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

# An open file is mapped, and counts as resident memory for as long. A layer may lie across two.
_OPEN_FILES = 2


class TensorFiles(Mapping[str, Tensor]):
    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files
        self._open = lru_cache(_OPEN_FILES)(partial(safe_open, framework="pt"))

    def __getitem__(self, name: str) -> Tensor:
        return self._open(self._files[name]).get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
