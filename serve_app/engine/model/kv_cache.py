"""The memory behind the pages. The scheduler decides who owns each page, and this file only lays them out.

A page holds some consecutive tokens of one request, for all the sliding layers or for all the full ones. The two kinds
of page are the same size in bytes and differ in tokens, so any free page can become either and nobody has to guess
how to divide the memory between them.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from serve_app.engine.kernels.attention import LayerCache
from serve_app.engine.model.weights import AttentionShape, Weights

_SMALLEST_PAGE = 16  # tokens, in the kind of layer that needs the most memory for each


@dataclass(frozen=True)
class PageLayout:
    page_sizes: dict[AttentionShape, int]  # in tokens
    device_bytes: dict[torch.device, int]  # of one page, on each device that has layers
    ranks: int = 1  # Each has a part of every page, of this size.

    @classmethod
    def of(cls, weights: Weights) -> "PageLayout":
        token_bytes: dict[AttentionShape, Counter[torch.device]] = {shape: Counter() for shape in weights.rotaries}
        for layer in weights.layers:
            token_bytes[layer.shape][layer.device] += _token_elements(layer.shape) * weights.dtype.itemsize
        page_bytes = _SMALLEST_PAGE * max(by_device.total() for by_device in token_bytes.values())
        sizes = {shape: page_bytes // by_device.total() for shape, by_device in token_bytes.items()}
        device_bytes = {}
        for device in dict.fromkeys(layer.device for layer in weights.layers):
            device_bytes[device] = max(size * token_bytes[shape][device] for shape, size in sizes.items())
        return cls(sizes, device_bytes, weights.ranks.count)

    @property
    def page_bytes(self) -> int:
        return self.ranks * sum(self.device_bytes.values())


class KVCache:
    def __init__(self, weights: Weights, layout: PageLayout, pages: int) -> None:
        self.layout = layout
        self.pages = pages
        self.memory = {
            device: torch.empty(pages, size // weights.dtype.itemsize, dtype=weights.dtype, device=device)
            for device, size in layout.device_bytes.items()
        }
        self.layers: list[LayerCache] = []
        taken: Counter[tuple[AttentionShape, torch.device]] = Counter()
        for layer in weights.layers:
            shape = layer.shape
            page_size = layout.page_sizes[layer.shape]
            start = taken[shape, layer.device]
            length = page_size * _token_elements(shape)
            taken[shape, layer.device] += length
            part = self.memory[layer.device][:, start : start + length]
            self.layers.append(LayerCache.within(part.unflatten(1, (page_size, shape.kv_heads, -1)), shape.key_dim))

    def copy_pages(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            for memory in self.memory.values():
                memory[target] = memory[source]


def _token_elements(shape: AttentionShape) -> int:
    return shape.kv_heads * (shape.key_dim + shape.head_dim)
