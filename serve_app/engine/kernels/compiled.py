"""References under torch.compile, for the setting `compile`. They stand in where Triton's kernels are not in use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.sampler import Sampler, weigh


class CompiledNorms(Norms):
    name = "torch (compiled)"

    def __init__(self) -> None:
        self.after_attention = _compiled(Norms().after_attention, (0, 1))  # type: ignore[method-assign]
        self.after_feedforward = _compiled(Norms().after_feedforward, (0, 1, 2, 5))  # type: ignore[method-assign]


class CompiledSampler(Sampler):
    name = "torch (compiled)"

    def __init__(self) -> None:
        self._compiled = _compiled(weigh, (0, 2))

    def _weigh(self, products: Tensor, softcap: float, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self._compiled(products, softcap, temperatures)


def _compiled(function: Callable[..., Any], row_arguments: tuple[int, ...]) -> Callable[..., Any]:
    """Compiled once for any number of rows, so that no request waits for the compiler."""
    fast = torch.compile(function, dynamic=False, fullgraph=True)

    def call(*arguments: Any, **formats: Any) -> Any:  # A reference gives plain rows, whatever is asked for.
        if len(arguments[0]) == 1:  # torch would compile a single row as a case of its own.
            return function(*arguments)
        for index in row_arguments:
            torch._dynamo.maybe_mark_dynamic(arguments[index], 0)
        return fast(*arguments)

    return call
