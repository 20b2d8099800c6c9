"""The scheduler's decision for one forward pass."""

from dataclasses import dataclass

from serve_app.engine.scheduling.request import Request


@dataclass(frozen=True)
class ScheduledRequest:
    request: Request  # whose page tables cover all that this pass writes
    encode: int  # tokens to add to its cache: a chunk of its prompt, or the block that it has just finished
    predict: bool  # whether it also takes a step
    draft: int = 0  # tokens of its draft that the step checks


@dataclass(frozen=True)
class SchedulerOutput:
    requests: list[ScheduledRequest]
    page_copies: list[tuple[int, int]]  # sources and targets
