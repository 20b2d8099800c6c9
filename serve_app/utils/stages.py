"""Start-up as a row of named stages, so that one that hangs or fails can be named."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from serve_app.errors import StartupError

Result = TypeVar("Result")
_POLL_S = 0.1
_USUAL_ADVICE = "Run `easel doctor`, or raise startup_timeout_s if the machine is only slow"


@dataclass(frozen=True)
class Stage:
    name: str  # such as "loading layer 3"
    advice: str = _USUAL_ADVICE  # if it hangs
    is_timed: bool = True
    started: float = field(default_factory=time.monotonic)


# The callback of whoever watches this thread's start-up. It hears of each stage as it begins.
on_stage: ContextVar[Callable[[Stage], None]] = ContextVar("on_stage", default=lambda stage: None)


def begin_stage(name: str, advice: str = _USUAL_ADVICE, is_timed: bool = True) -> None:
    on_stage.get()(Stage(name, advice, is_timed))


class Watchdog:
    """One thread begins stages, and another waits. A call that is stuck in a driver cannot be interrupted."""

    def __init__(self, limit_s: float) -> None:
        self.stage = Stage("starting")
        self._limit_s = limit_s

    def watch_this_thread(self) -> None:
        on_stage.set(self._note)

    def result_of(self, work: Future[Result]) -> Result:
        while not wait([work], _POLL_S).done:
            stage = self.stage
            if stage.is_timed and time.monotonic() - stage.started > self._limit_s:
                raise StartupError(f"{stage.name} did not end within {self._limit_s:g} s. {stage.advice}")
        return work.result()

    def _note(self, stage: Stage) -> None:
        self.stage = stage


def run_in_stages(work: Callable[[], Result], limit_s: float) -> Result:
    """Runs `work` on a thread of its own, which is left behind if a stage outlasts the limit."""
    watchdog = Watchdog(limit_s)
    outcome = Future[Result]()

    def run() -> None:
        watchdog.watch_this_thread()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return watchdog.result_of(outcome)
