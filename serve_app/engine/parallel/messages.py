"""What the leader and a follower say to each other, over a socket pair that nobody else has."""

from dataclasses import dataclass
from typing import Any

HEARTBEAT_S = 0.25


@dataclass(frozen=True)
class Order:
    method: str  # of `Follower`
    arguments: tuple[Any, ...] = ()
    wants_answer: bool = False


@dataclass(frozen=True)
class Heartbeat:
    """It comes from the thread that carries out the orders, so it stops when that one hangs."""


@dataclass(frozen=True)
class Answer:
    value: Any


@dataclass(frozen=True)
class Failure:
    """A follower's last message."""

    kind: str  # of the exception, which a client may be told
    cause: str  # for the operator
