"""What a draft costs on this device, and how long a draft is worth that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_DRAFT = 255
_LENGTHS = np.arange(MAX_DRAFT + 1)


@dataclass(frozen=True)
class Costs:
    """In passes of one token. A replica measures them as it starts; the defaults are estimates for an H100."""

    rows: tuple[int, ...] = (1, 16, MAX_DRAFT + 1)
    causal_passes: tuple[float, ...] = (1, 1.5, 3)  # of that many rows
    canvas_step: float = 2.5

    def of_checking(self, drafted: int) -> float:
        return float(self._by_length[drafted])

    def best_length(self, available: int, acceptance: float) -> tuple[int, float]:
        """If each token is kept with that probability: the length that writes fastest, and its speed-up."""
        costs = self._by_length[: available + 1]
        speedups = (acceptance ** _LENGTHS[: len(costs)]).cumsum() / costs
        length = int(speedups.argmax())
        return length, float(speedups[length])

    @cached_property
    def _by_length(self) -> np.ndarray:
        return np.interp(_LENGTHS + 1, self.rows, self.causal_passes)
