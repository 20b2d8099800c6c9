"""Run the stack at a few fixed sizes, so that it can be compiled and recorded ahead of time.

Attention depends on each request's length, so it stays outside: a recording runs from one attention to the next.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.model.stack import Attend, ForwardBatch, Stack

Piece = Callable[[], None]
Recorder = Callable[[Piece], Piece]


def cuda_graph_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()  # Pieces leave their results in shared buffers, so they can share scratch.
    stream = torch.cuda.Stream()

    def record(piece: Piece) -> Piece:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            piece()  # Compiling and tuning must be over before recording starts.
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            piece()
        return graph.replay

    return record


def bucket_sizes(canvas_length: int, most_rows: int) -> list[int]:
    """A small one for single tokens, then whole canvases, at most half as many again from one to the next."""
    sizes = [canvas_length * count for count in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)]
    return sorted({8, *sizes[: bisect_left(sizes, most_rows) + 1]})


class BucketedStack:
    def __init__(self, stack: Stack, sizes: list[int], record: Recorder, oversize: Stack) -> None:
        self._stack, self._sizes, self._oversize = stack, sizes, oversize
        weights = stack.weights

        def buffer(*shape: int) -> Tensor:
            return torch.zeros(sizes[-1], *shape, dtype=weights.dtype, device=weights.device)

        rotations = {shape: buffer(2, shape.head_dim) for shape in weights.rotaries}
        self._rows = ForwardBatch(buffer(weights.embedding.shape[1]), buffer(1).bool(), rotations)
        # queries, keys, values and the attended
        self._heads = {
            shape: [buffer(n, shape.head_dim) for n in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)]
            for shape in weights.rotaries
        }
        boundaries = range(len(weights.layers) + 1)
        self._pieces = {
            size: [record(partial(self._advance, index, size)) for index in boundaries] for size in reversed(sizes)
        }

    def __call__(self, rows: ForwardBatch, attend: Attend) -> Tensor:
        count = len(rows.hidden)
        if count > self._sizes[-1]:
            return self._oversize(rows, attend)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._rows.hidden[:count] = rows.hidden
        self._rows.hidden[count:size] = 0  # Rows do not mix, so padding only costs time.
        self._rows.on_canvas[:count] = rows.on_canvas
        for shape, rotation in rows.rotations.items():
            self._rows.rotations[shape][:count] = rotation
        heads = {shape: [each[:count] for each in buffers] for shape, buffers in self._heads.items()}
        for index, layer in enumerate(self._stack.weights.layers):
            self._pieces[size][index]()
            attend(index, *heads[layer.shape])
        self._pieces[size][-1]()
        return self._rows.hidden[:count]

    def _advance(self, index: int, size: int) -> None:
        """Finish the layer before `index`, and project for the layer at it."""
        layers, hidden = self._stack.weights.layers, self._rows.hidden[:size]
        if index > 0:
            attended = self._heads[layers[index - 1].shape][-1][:size]
            hidden.copy_(self._stack.finish(hidden, attended, self._rows.on_canvas[:size], layers[index - 1]))
        if index < len(layers):
            shape = layers[index].shape
            projected = self._stack.project(hidden, self._rows.rotations[shape][:size], layers[index])
            for buffer, heads in zip(self._heads[shape], projected, strict=False):
                buffer[:size] = heads
