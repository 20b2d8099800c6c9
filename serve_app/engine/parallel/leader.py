"""Rank 0's hold on the other ranks: it starts them, gives them orders, and ends them all if any one fails.

Ranks that have fallen out of step cannot be brought back into it. So a failure in the middle of an order is the
replica's, and its replies go on elsewhere.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.collectives import Collectives
from serve_app.engine.parallel.messages import HEARTBEAT_S, Answer, Failure, Order
from serve_app.errors import ReplicaLost, StartupError, describe
from serve_app.utils.stages import begin_stage

logger = logging.getLogger(__name__)

_CAUSE_WAIT_S = 0.5  # A follower's failure breaks the leader's collective, sometimes before its cause has arrived.
_SHORTEST_SILENCE_S = 4 * HEARTBEAT_S  # that counts as a hang, however low the limit is
_EXIT_WAIT_S = 5  # A process that is stuck in a driver may never end.


@dataclass
class _Process:
    rank: int
    process: subprocess.Popen[bytes]
    connection: Connection
    answers: SimpleQueue[Answer | None] = field(default_factory=SimpleQueue)  # None once it has been ended
    heard_at: float = field(default_factory=time.monotonic)

    @classmethod
    def start(cls, rank: int, count: int, folder: str) -> "_Process":
        ours, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.follower", str(rank), str(count), str(descriptor), folder],
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # so that it runs this very code
                start_new_session=True,  # Ctrl-C is the leader's to act on.
            )
        return cls(rank, process, ours)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=_EXIT_WAIT_S)
        self.answers.put(None)


class Leader(Collectives):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(0, options.tensor_parallel_size)
        self._options = options
        self._folder = tempfile.TemporaryDirectory(prefix="easel-ranks-", ignore_cleanup_errors=True)
        self._followers = [_Process.start(rank, self.count, self._folder.name) for rank in range(1, self.count)]
        self._threads_before = torch.get_num_threads()
        self._one_order = threading.Lock()
        self._ending = threading.RLock()
        self._has_ended = threading.Event()
        self._error: Callable[[], Exception] = lambda: ReplicaLost("The engine was shut down.")
        self._timeout_s: float | None = None
        self._on_failure: Callable[[str], None] | None = None
        self._listener = threading.Thread(target=self._listen, name="ranks", daemon=True)
        self._listener.start()

    @property
    def process_ids(self) -> list[int]:
        return [follower.process.pid for follower in self._followers]

    def connect(self) -> None:
        begin_stage("starting the other ranks")
        if self._options.device == "cpu":  # With as many threads they all round alike, and so choose the same experts.
            torch.set_num_threads(max(self._threads_before // self.count, 1))
        self.ask("greet", torch.get_num_threads())
        begin_stage("connecting the ranks", advice="Try NCCL_P2P_DISABLE=1, and run `easel doctor`")
        folder = Path(self._folder.name)
        with self.ordering("join", folder, self._options):
            self.join(folder, self._options)

    def watch(self, timeout_s: float, on_failure: Callable[[str], None]) -> None:
        with self._ending:
            for follower in self._followers:
                follower.heard_at = time.monotonic()
            self._timeout_s = timeout_s
            self._on_failure = on_failure
            if self._has_ended.is_set():
                on_failure(str(self._error()))

    @contextmanager
    def ordering(self, method: str, *arguments: Any) -> Iterator[None]:
        with self._in_step(Order(method, arguments)):
            yield

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        with self._in_step(Order(method, arguments, wants_answer=True)):
            answers = [follower.answers.get() for follower in self._followers]
        if None in answers:
            raise self._error()
        return [answer.value for answer in answers if answer]

    def close(self) -> None:
        with self._ending:
            if self._has_ended.is_set():
                return
            self._has_ended.set()
            self._on_failure = None  # It holds the engine, and so the graphs that NCCL waits for.
            for follower in self._followers:
                follower.process.kill()
            for follower in self._followers:
                follower.reap()
            torch.set_num_threads(self._threads_before)

    def wait_until_closed(self) -> None:
        self._listener.join(_EXIT_WAIT_S)

    @contextmanager
    def _in_step(self, order: Order) -> Iterator[None]:
        message = pickle.dumps(order)
        with self._one_order:
            if self._has_ended.is_set():
                raise self._error()
            try:
                for follower in self._followers:
                    follower.connection.send_bytes(message)
                yield
            except Exception as error:
                is_own = not self._has_ended.wait(_CAUSE_WAIT_S)
                self._fail(0, f"failed with {type(error).__name__}", describe(error))
                if is_own and self._timeout_s is None:
                    raise  # Start-up knows what to say of its own errors.
                raise self._error() from error

    def _fail(self, rank: int, what: str, cause: str | None = None) -> None:
        """Only the first failure counts, since it causes the others."""
        with self._ending:
            if self._has_ended.is_set():
                return
            if self._on_failure is None:
                self._error = lambda: StartupError(
                    f"rank {rank} of {self.count} could not start: {cause or f'it {what}'}"
                )
            else:
                reason = f"Rank {rank} of {self.count} {what}."
                logger.error("%s %s", reason, cause or "")
                self._error = lambda: ReplicaLost(reason)
                self._on_failure(reason)
            self.close()

    def _listen(self) -> None:
        while not self._has_ended.is_set():
            ready = wait([follower.connection for follower in self._followers], HEARTBEAT_S)
            for follower in self._followers:
                if follower.connection in ready:
                    self._hear(follower)
                elif self._timeout_s and time.monotonic() - follower.heard_at > max(
                    self._timeout_s - HEARTBEAT_S, _SHORTEST_SILENCE_S
                ):
                    self._fail(follower.rank, f"has not answered within {self._timeout_s:g} s")
        self.leave()  # Here, since it can hang.
        self._folder.cleanup()

    def _hear(self, follower: _Process) -> None:
        try:
            message = follower.connection.recv()
        except (EOFError, OSError):
            self._fail(follower.rank, "has died")
            return
        follower.heard_at = time.monotonic()
        if isinstance(message, Answer):
            follower.answers.put(message)
        elif isinstance(message, Failure):
            self._fail(follower.rank, f"failed with {message.kind}", message.cause)
