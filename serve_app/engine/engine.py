"""Run the core on a thread of its own, so that the event loop is always free."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import torch

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.footprint import GIB
from serve_app.checkpoints.memory_budget import Holding
from serve_app.engine.branches import split
from serve_app.engine.calibration import measure_costs
from serve_app.engine.core import Core
from serve_app.engine.loading.adapters import AdapterWeights
from serve_app.engine.loading.loader import load
from serve_app.engine.loading.placement import holdings
from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.leader import Leader
from serve_app.engine.ranks import Ranks
from serve_app.engine.sequence import Deliver, Sequence
from serve_app.engine.startup import build_core, describe_engine, warm_up
from serve_app.engine.switches import SWITCHES
from serve_app.errors import ReplicaClosed, ReplicaLost, RequestError, StartupError, describe
from serve_app.jobs import Accepted, Block, Job, Load, Update
from serve_app.utils.mailbox import Mailbox
from serve_app.utils.stages import Watchdog, begin_stage

logger = logging.getLogger(__name__)

# Every message through a Ray handle costs CPU time on both sides. Causal tokens that come sooner wait for each other.
STREAM_INTERVAL_S = 0.02
_CLOSE_TIMEOUT_S = 10
_POLL_S = 0.1
T = TypeVar("T")


class Engine:
    def __init__(
        self,
        build: Callable[[], Core],
        stall_timeout_s: float,
        observe: Callable[[Load], None] = lambda load: None,
        startup_timeout_s: float = EngineOptions.startup_timeout_s,
        ranks: Ranks | None = None,
    ) -> None:
        """Returns once the core is built. That happens on the engine's thread, where compiled code will run."""
        self.stopped: str | None = None  # why
        self._stall_timeout_s = stall_timeout_s
        self._observe = observe
        self._ranks = ranks or Ranks()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._listeners: set[Deliver] = set()
        self._step_started: float | None = None
        SWITCHES.hold(self)
        built: Future[Core] = Future()
        watchdog = Watchdog(startup_timeout_s)
        self._thread = threading.Thread(target=self._run, args=(build, built, watchdog), name="engine", daemon=True)
        self._thread.start()
        try:
            self.core = watchdog.result_of(built)
            self.description = describe_engine(self.core)
        except BaseException:
            self._stop("The engine did not start.")  # Its thread then ends, if a stage that hung ever does.
            SWITCHES.release(self)
            raise
        self._ranks.watch(stall_timeout_s, self._stop)

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, options: EngineOptions, stall_timeout_s: float, observe: Callable[[Load], None]
    ) -> "Engine":
        ranks = Leader(options) if options.tensor_parallel_size > 1 else Ranks()

        def build() -> Core:
            ranks.connect()
            logger.info("Loading the weights of %s.", checkpoint.name)
            model = load(checkpoint, options, ranks)
            logger.info("Checking the kernels and warming up.")
            core = build_core(model, options)
            warm_up(core, options)
            begin_stage("timing the first passes")
            core.costs = measure_costs(core)
            return core

        engine = cls(build, stall_timeout_s, observe, options.startup_timeout_s, ranks)
        backends = "; ".join(f"{name}: {backend}" for name, backend in engine.description["backends"].items())
        cache = (
            f"{engine.core.load.budget_bytes / GIB:.1f} GiB, for requests of up to {engine.core.capacity():,} tokens"
        )
        logger.info("The engine is ready on %s. Its KV cache has %s. Backends: %s.", options.device, cache, backends)
        return engine

    def holdings(self) -> dict[str, Holding]:
        found = holdings(self.core.runner.cache.memory)
        for followers in self._ranks.ask("holdings"):
            found |= followers
        return found

    def prepare_grammars_and_images(self) -> None:
        """The rest of a server's warm-up. It takes seconds, and needs packages that the tools do without."""
        model = self.core.model
        try:
            self.core.decoders.grammars()
            if model.vision:
                model.vision.prepare()
        except Exception as error:
            raise StartupError(f"the warm-up of grammars and images failed: {describe(error)}") from error

    async def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        """Closing the generator frees the job's place before the next step."""
        mailbox = Mailbox()
        loop = asyncio.get_running_loop()

        def deliver(update: Update | RequestError) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(mailbox.put, update)

        sequences = await asyncio.to_thread(lambda: [self.core.prepare(*each) for each in split(job, deliver)])
        self._listeners.add(deliver)
        self._commands.put(partial(_each, self.core.add, sequences))
        try:
            if self.stopped:
                raise ReplicaClosed(self.stopped)
            update: Update = Accepted()
            yield update
            while not (isinstance(update, Block) and update.finish):
                if isinstance(update, Block) and update.causal:
                    await asyncio.sleep(STREAM_INTERVAL_S)
                update = await mailbox.get()
                yield update
        finally:
            self._listeners.discard(deliver)
            self._commands.put(partial(_each, self.core.remove, sequences))

    def has_adapter(self, key: str) -> bool:
        return key in self.core.model.weights.adapters.keys

    def load_adapter(self, key: str, adapter: Adapter, spared: Collection[str]) -> str | None:
        """Blocks until jobs can use it, and returns any warning. It may take the place of any that is not `spared`."""
        slots = self.core.model.weights.adapters
        weights = AdapterWeights.for_slots(adapter, slots)
        install = partial(self.core.install_adapter, key, weights.updates_for(slots), spared)
        while not self._between_steps(install):
            time.sleep(_POLL_S)
        return weights.warning

    def check_health(self) -> None:
        started = self._step_started
        if started is not None and time.monotonic() - started > self._stall_timeout_s:
            self._stop(f"The engine has been stuck in one step for over {self._stall_timeout_s:g} s.")
        if self.stopped:
            raise ReplicaLost(self.stopped)

    def close(self) -> None:
        self._stop("The engine was shut down.")
        self._thread.join(timeout=_CLOSE_TIMEOUT_S)
        self.core.close()
        self._ranks.wait_until_closed()
        SWITCHES.release(self)

    def _between_steps(self, work: Callable[[], T]) -> T:
        done: Future[T] = Future()
        self._commands.put(lambda: done.set_result(work()))
        while not wait([done], _POLL_S).done:
            if self.stopped:
                raise ReplicaLost(self.stopped)
        return done.result()

    def _stop(self, reason: str) -> None:
        """Jobs are told at once, so that they can go on elsewhere without waiting for this replica to be replaced."""
        self.stopped = self.stopped or reason
        self._commands.put(lambda: None)
        for deliver in list(self._listeners):
            deliver(ReplicaLost(reason))
        self._ranks.close()

    def _run(self, build: Callable[[], Core], built: Future[Core], watchdog: Watchdog) -> None:
        watchdog.watch_this_thread()
        try:
            core = build()
        except torch.AcceleratorError as error:
            cause = f"the GPU failed during {watchdog.stage.name} ({describe(error)}). Run `easel doctor`"
            built.set_exception(StartupError(cause))
            return
        except BaseException as error:
            built.set_exception(error)
            return
        self._observe(replace(core.load, batch_size=0))
        built.set_result(core)
        try:
            while not self.stopped:
                self._turn(core)
        except BaseException:
            names = " ".join(f"id={request.id}" for request in core.scheduler.running)
            logger.exception("The engine's thread has died. It was running: %s", names)
            self._stop("The engine has stopped after an error.")

    def _turn(self, core: Core) -> None:
        if core.busy and self._commands.empty():
            started = self._step_started = time.monotonic()
            core.step()
            self._step_started = None
            self._observe(replace(core.load, step_seconds=time.monotonic() - started))
        else:
            command = self._commands.get()
            command()
            if not core.busy:
                self._observe(replace(core.load, batch_size=0))


def _each(command: Callable[[Sequence], None], sequences: list[Sequence]) -> None:
    for sequence in sequences:
        command(sequence)
