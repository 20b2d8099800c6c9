"""Compare a fast path with its plain twin, on random activations and the loaded weights."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels import attention, experts, sampler
from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.model import layers
from serve_app.engine.model.stack import ExpertProduct, ForwardBatch, Stack
from serve_app.engine.model.weights import Weights

_FP8_TOLERANCE = 0.1  # Rounding the inputs to e4m3 twice moves the result by about 5%.


class Disagreement(Exception):
    pass


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20)).item()


class SelfCheck:
    """Each check raises if the two differ by more than rounding."""

    def __init__(self, weights: Weights, rows: int) -> None:
        self._weights, self._rows = weights, rows
        self._tolerance = 1e-3 if weights.dtype == torch.float32 else 3e-2
        self._layers = list({(layer.shape, layer.device): layer for layer in weights.layers}.values())
        self._generator = torch.Generator().manual_seed(0)

    def check_attention(self, attend: Callable[..., None]) -> None:
        for layer in self._layers:
            shape, rows = layer.shape, range(5, 5 + self._rows)
            metadata = AttentionMetadata.of(rows, shape.window, [], layer.device)
            queries = self._noise(len(rows), shape.heads, shape.head_dim).to(layer.device) * shape.head_dim**-0.5
            keys, values = self._noise(2, shape.kv_heads, metadata.last[-1] + 1, shape.head_dim).to(layer.device)
            for seen in (metadata, None):
                found, expected = torch.empty_like(queries), torch.empty_like(queries)
                attend(queries, keys, values, seen, found)
                attention.attend_reference(queries, keys, values, seen, expected)
                self._compare([found], [expected])

    def check_experts(self, product: ExpertProduct, tolerance: float | None = None) -> None:
        for layer, count in zip(self._layers * 2, [self._rows, 3, 2 * self._rows, 1], strict=False):
            attended = self._noise(count, layer.attention_output.shape[1]).to(layer.device)
            _, *routed = layers.route(self._hidden(count).to(layer.device), attended, layer)
            inputs = (routed[0], routed[1], routed[2], layer.experts)
            self._compare([product(*inputs)], [experts.one_by_one(*inputs)], tolerance)

    def check_fp8_experts(self, product: ExpertProduct) -> None:
        self.check_experts(product, _FP8_TOLERANCE)

    def check_weigh(self, weigh: Callable[..., tuple[Tensor, ...]]) -> None:
        weights = self._weights
        products = self._hidden(min(self._rows, 64)) @ weights.embedding.T
        temperature = torch.full((), 0.6, device=weights.device)
        found, expected = (each(products.clone(), weights.softcap, temperature) for each in (weigh, sampler.weigh))
        self._compare(found[:3], expected[:3])
        self._compare([expected[0].gather(1, found[3][:, None])], [torch.ones_like(found[3][:, None])])  # ties aside

    def check_layers(self, stack: Stack) -> None:
        rows = self._packed(self._rows)
        for layer in self._layers:
            projected = (rows.hidden, rows.rotations[layer.shape], layer)
            self._compare(stack.project(*projected), layers.project(*projected))
            attended = self._noise(self._rows, layer.attention_output.shape[1])
            found, expected = (route(rows.hidden, attended, layer) for route in (stack.route, layers.route))
            # Rounding may swap two experts that score alike, so their shares are compared and not their names.
            self._compare([*found[:2], found[3].sum(dim=1)], [*expected[:2], expected[3].sum(dim=1)])
            combined = (rows.hidden, self._hidden(self._rows), rows.on_canvas, layer)
            self._compare([stack.combine(*combined)], [layers.combine(*combined)])

    def check_stack(self, stack: Callable[..., Tensor], twin: Stack) -> None:
        def mix(index: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
            out.copy_(queries + keys[:, :1] + values[:, -1:])

        # At a bucket's own size the same kernels run, so rounding cannot grow from layer to layer.
        for count in (self._rows, 2 * self._rows):
            rows = self._packed(count)
            self._compare([stack(rows, mix)], [twin(rows, mix)])

    def _packed(self, count: int) -> ForwardBatch:
        weights = self._weights
        positions = torch.arange(count, device=weights.device)
        rotations = {shape: layers.rotation(positions, each, weights.dtype) for shape, each in weights.rotaries.items()}
        return ForwardBatch(self._hidden(count), positions[:, None] % 2 == 0, rotations)

    def _hidden(self, count: int) -> Tensor:
        return self._noise(count, self._weights.embedding.shape[1])

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._weights.device, self._weights.dtype)

    def _compare(self, found: Iterable[Any], expected: Iterable[Any], tolerance: float | None = None) -> None:
        for pair in zip(found, expected, strict=True):
            error = relative_error(*pair)
            if not error <= (tolerance or self._tolerance):  # NaN fails too
                raise Disagreement(f"it differs from the plain path by {error:.1%}")
