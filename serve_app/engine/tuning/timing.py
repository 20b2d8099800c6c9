"""Time some work on the device, without the time that Python takes to launch it."""

import time
from collections.abc import Callable
from functools import partial

import torch

from serve_app.engine.graphs import record_graph

Work = Callable[[], object]
Measure = Callable[[], float]  # It does the work once more, and returns the seconds that it took.
Timer = Callable[[Work], Measure]


def timer_for(device: torch.device, capturable: bool = True) -> Timer:
    if device.type == "cuda" and capturable:
        return partial(_in_a_graph, stream=torch.cuda.Stream(device))
    return partial(_by_the_clock, device=device)


def _by_the_clock(work: Work, device: torch.device) -> Measure:
    def measure() -> float:
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter() - started

    return measure


def _in_a_graph(work: Work, stream: torch.cuda.Stream) -> Measure:
    replay = record_graph(work, stream)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)

    def measure() -> float:
        replay()  # The card is busy with this one while the next is launched.
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return measure
