"""Time a few passes at start-up, so that drafts are chosen by what they cost on this device."""

import random
import time
from collections.abc import Callable

import numpy as np

from serve_app.engine.core import Core
from serve_app.engine.decoding.costs import MAX_DRAFT, Costs
from serve_app.engine.decoding.decoder import Progress
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.model.step import CanvasInput, PendingOutput, StepInput, StepOutput, TokenInput
from serve_app.engine.sequence import Sequence
from serve_app.jobs import Block, Job, SamplingParams

_REPEATS = 4
_FEW_ROWS = 16
_ROWS_AT_ONE_COST = 32  # A pass that is not timed is taken to cost one of a few rows for each this many.
_PATIENCE_S = 0.5  # After a slower pass, nothing is repeated and larger passes are worked out from smaller ones.


def measure_costs(core: Core) -> Costs:
    width = core.model.denoising.canvas_length
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:  # Unlike tokens reach unlike experts, as real ones do.
        return rng.choices(range(core.model.weights.vocabulary_size), k=count)

    def checking(rows: int) -> float:
        return _least_time(core, lambda: TokenInput(tokens(rows - 1), np.zeros(rows), SamplingParams()))

    two = checking(2)
    few = checking(_FEW_ROWS)
    if few > _PATIENCE_S or core.capacity() <= MAX_DRAFT + 2:
        small_pass = max(few, two)
        many = small_pass * max((MAX_DRAFT + 1) / _ROWS_AT_ONE_COST, 1)
        canvas = small_pass * max(2 * width / _ROWS_AT_ONE_COST, 1)
    else:
        many = checking(MAX_DRAFT + 1)
        canvas = _least_time(
            core, lambda: CanvasInput(np.array(tokens(width)), np.zeros(width), None, 1, 0, SamplingParams())
        )
    one = _time_of_a_plain_token(core) if core.runner.is_asynchronous else checking(1)
    passes = np.maximum.accumulate([one, two, few, many]) / one
    return Costs((1, 2, _FEW_ROWS, MAX_DRAFT + 1), tuple(passes.tolist()), max(canvas / one, 1))


def _time_of_a_plain_token(core: Core) -> float:
    """Such passes overlap, while one that checks a draft waits for the host."""
    job = Job([0], _REPEATS + 2, SamplingParams(seed=0, decoding="causal", draft_sources=(), ignore_eos=True))
    core.add(core.prepare(job, lambda update: None))
    ends = [time.perf_counter()]
    while core.busy:
        core.step()
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends)))


def _least_time(core: Core, make_input: Callable[[], StepInput]) -> float:
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _PATIENCE_S:
        core.add(Sequence(Job([0], 1), _OnePass(make_input()), lambda update: None))
        started = time.perf_counter()
        while core.busy:
            core.step()
        times.append(time.perf_counter() - started)
    return min(times)


class _OnePass:
    def __init__(self, next_input: StepInput) -> None:
        self.next_input = next_input

    def tokens_from(self, start: int) -> list[int]:
        return []

    def start(self) -> Progress:
        return Progress()

    def follow(self, policy: WidthByLoad) -> bool:
        return False

    def look_ahead(self, pending: PendingOutput) -> None:
        return None

    def update(self, output: StepOutput) -> Progress:
        return Progress(block=Block([], 1, converged=True, finish="length"))
