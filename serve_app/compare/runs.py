"""Answer the rows under each variant, with one model in memory at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.api.shared.schema import SEED_LIMIT
from serve_app.compare.outcomes import Outcome
from serve_app.compare.variants import Variant
from serve_app.conversation import JsonObject
from serve_app.errors import StartupError
from serve_app.offline.batch_input import BatchError, Line, read_requests
from serve_app.offline.local_app import LocalApp

OTHER_SEED = "another seed"
_SEED_STRIDE = 1_000_003  # so that no row gets its neighbour's seed

# It is told that a run begins, and gives the function to call after each row.
Progress = Callable[[str], Callable[[], object]]


@dataclass(frozen=True)
class Run:
    variant: Variant
    outcomes: list[Outcome] = field(default_factory=list)  # one for each line
    seconds: float = 0  # without start-up
    under_another_seed: list[Outcome] = field(default_factory=list)  # of the baseline
    failure: str | None = None  # why its model did not start, or stopped


def read_lines(path: Path) -> list[Line]:
    lines = list(read_requests(path))
    if not lines:
        raise BatchError(f"{path} has no requests")
    if all(line.problem for line in lines):
        raise BatchError(f"no line of {path} is a request. In line {lines[0].number}, {lines[0].problem}")
    for line in lines:
        if line.expected is not None and (
            type(line.expected) not in (str, int, float) or not str(line.expected).strip()
        ):
            raise BatchError(f"in line {line.number}, expected must be some text that a right reply contains")
    return lines


def runs_of(variants: Sequence[Variant], lines: list[Line], progress: Progress) -> Iterator[Run]:
    """A later variant that fails costs only its own run. Without the baseline there is nothing to compare."""
    baseline, *others = variants
    yield _run(baseline, lines, progress, tries_another_seed=True)
    for variant in others:
        try:
            yield _run(variant, lines, progress, tries_another_seed=False)
        except StartupError as error:
            yield Run(variant, failure=str(error))


def _run(variant: Variant, lines: list[Line], progress: Progress, tries_another_seed: bool) -> Run:
    # No more at once than a batch holds, or the time to a first block would be mostly the wait for a place.
    with closing(LocalApp(variant.checkpoint, variant.settings, variant.device, batches_in_flight=1)) as app:
        on_answer = progress(variant.name)
        started = time.monotonic()
        outcomes = _answer(app, lines, 0, on_answer)
        seconds = time.monotonic() - started
        again = _answer(app, lines, _SEED_STRIDE, progress(OTHER_SEED)) if tries_another_seed else []
        if app.failure:
            raise StartupError(app.failure)
    return Run(variant, outcomes, seconds, again)


def _answer(app: LocalApp, lines: list[Line], seed_shift: int, on_answer: Callable[[], object]) -> list[Outcome]:
    requests = [(line.url, _seeded(line, seed_shift)) for line in lines if not line.problem]
    answers = iter(app.start(app.answers(requests, on_answer)).result())
    return [Outcome(error=line.problem) if line.problem else Outcome.of(line.body, next(answers)) for line in lines]


def _seeded(line: Line, shift: int) -> JsonObject:
    """Every run gives a row the same seed, so that only the settings differ."""
    seed = line.body.get("seed")
    if seed is None:
        seed = 0 if line.body.get("temperature") == 0 else line.number  # The first is what the server would choose.
    if shift and type(seed) is int and seed < SEED_LIMIT:
        seed = (seed + shift) % SEED_LIMIT
    return line.body | {"seed": seed}
