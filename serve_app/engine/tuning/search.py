"""Race each entry's candidates against its default, for as long as there is time."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from serve_app.engine.kernels.faults import stop_after_a_fault
from serve_app.engine.kernels.tiles import Entry, TileTable
from serve_app.engine.kernels.workload import Workload
from serve_app.engine.tuning.timing import Timer
from serve_app.engine.tuning.trials import Trial
from serve_app.errors import describe

logger = logging.getLogger(__name__)

TIME_LIMIT_S = 60
_LEAST_GAIN = 0.03  # Less may be noise.
_ROUNDS = 5


class Untimed(Exception):
    """Not even the default could be timed, so nothing was learnt."""


class Search:
    def __init__(
        self, table: TileTable, workload: Workload, timer: Timer, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._table = table
        self._workload = workload
        self._timer = timer
        self._clock = clock
        self._started = self._longest_attempt = 0.0

    def start(self) -> None:
        self._started = self._clock()

    @property
    def has_time(self) -> bool:
        """For one more candidate and a self-check, if neither is slower than the slowest attempt so far."""
        return self._clock() - self._started + 2 * self._longest_attempt < TIME_LIMIT_S

    def winner(self, trial: Trial) -> str | None:
        """The fastest candidate that beats the default and passes the self-check. The table is left as it was."""
        ratios = self._race(trial)
        for label in sorted(ratios, key=ratios.__getitem__):
            if ratios[label] > 1 - _LEAST_GAIN:
                break
            with self._attempt(trial.entry, label):
                trial.check()
                return label
            if not self.has_time:
                break
        return None

    def _race(self, trial: Trial) -> dict[str, float]:
        """Each candidate's time over the default's. They take turns, since a card's clock drifts as it warms up."""
        ratios: dict[str, float] = {}
        with self._attempt(trial.entry, None):
            work = trial.prepare()
            default = self._timer(work)
            default()
        candidates = self._table.candidates(trial.entry, self._workload.dtype)
        if not trial.is_torchs:  # The first is the default itself.
            candidates = candidates[1:]
        for label in candidates:
            if not self.has_time:
                break
            with self._attempt(trial.entry, label):
                measure = self._timer(work)
                ratios[label] = statistics.median(measure() / default() for _ in range(_ROUNDS))
        return ratios

    @contextmanager
    def _attempt(self, entry: Entry, label: str | None) -> Iterator[None]:
        """With these tiles in the table. A failure only rules them out, unless it has broken CUDA."""
        started = self._clock()
        if label:
            self._table.tuned[entry] = label
        try:
            yield
        except Exception as error:
            culprit = f"{entry} with the tiles {label or 'that are its default'}"
            stop_after_a_fault(error, self._workload.devices, culprit, "Start again: tuning will not be repeated")
            if label is None:
                raise Untimed(describe(error)) from None
            logger.info("Tuning leaves out %s for %s (%s).", label, entry, describe(error))
        finally:
            self._table.tuned.pop(entry, None)
            self._longest_attempt = max(self._longest_attempt, self._clock() - started)
