"""What a draft costs on this device, and how long a draft is worth that."""

from dataclasses import dataclass

import numpy as np

MAX_DRAFT = 255


@dataclass(frozen=True)
class Costs:
    """In passes of one token. A replica measures them as it starts; the defaults are estimates for an H100."""

    rows: tuple[int, ...] = (1, 16, MAX_DRAFT + 1)
    causal_passes: tuple[float, ...] = (1, 1.5, 3)  # of that many rows
    canvas_step: float = 2.5

    def of_checking(self, drafted: int | np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(drafted + 1, self.rows, self.causal_passes))

    def best_length(self, available: int, acceptance: float) -> tuple[int, float]:
        """If each token is kept with that probability: the length that writes fastest, and its speed-up."""
        lengths = np.arange(min(available, MAX_DRAFT) + 1)
        speedups = np.cumsum(acceptance**lengths) / self.of_checking(lengths)
        return int(speedups.argmax()), float(speedups.max())
