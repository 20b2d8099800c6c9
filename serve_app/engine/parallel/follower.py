"""The process of a rank other than 0. It holds its share of the weights and the cache, and obeys the leader."""

import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.memory_budget import Holding
from serve_app.engine.graphs import Recorder, cuda_graph_recorder
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.loader import load
from serve_app.engine.loading.placement import holdings, keep_freed_memory
from serve_app.engine.model import vocabulary
from serve_app.engine.model.kv_cache import KVCache, PageLayout
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.collectives import Collectives
from serve_app.engine.parallel.messages import HEARTBEAT_S, Answer, Failure, Heartbeat, Order
from serve_app.engine.runner import ModelRunner
from serve_app.engine.startup import spare_pages
from serve_app.engine.tuning.start import tuned_backends
from serve_app.errors import StartupError, describe


class Follower:
    """Each method is an order. They are in the order in which they first come."""

    def __init__(self, ranks: Collectives) -> None:
        self.recorder: Callable[[], Recorder] = cuda_graph_recorder
        self._ranks = ranks

    def greet(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def join(self, folder: Path, options: EngineOptions) -> None:
        self._ranks.join(folder, options)

    def call(self, work: Callable[..., Any], *arguments: Any) -> None:
        """For a check of the collectives themselves."""
        work(self._ranks, *arguments)

    def load(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        model = load(checkpoint, options, self._ranks)
        self._options = options
        self._weights = model.weights
        self._canvas_length = model.denoising.canvas_length
        if self._weights.device.type == "cpu":
            keep_freed_memory()

    def take_kernels(self, leaders_table: TileTable, leaders_names: dict[str, str]) -> None:
        """It checks the leader's choices on its own card, and makes none itself."""
        workload = workload_of(self._weights, self._canvas_length, self._options.max_batch_size)
        target = Target.of(workload.devices)
        if target.capability != leaders_table.target.capability:
            kinds = f"sm_{target.capability}, and rank 0's is sm_{leaders_table.target.capability}"
            raise StartupError(f"its card is {kinds}. Name cards of one kind in CUDA_VISIBLE_DEVICES")
        table = TileTable(target, leaders_table.tuned)
        self._backends, _ = tuned_backends(workload, replace(self._options, tune=False), table)
        for operation, name in self._backends.names.items():
            if name != leaders_names[operation]:
                theirs = leaders_names[operation]
                raise StartupError(f"it would use {name} for {operation}, and rank 0 {theirs}. Run `easel doctor`")

    def spare_pages(self) -> int:
        return spare_pages(PageLayout.of(self._weights), self._options)

    def allocate(self, pages: int) -> None:
        cache = KVCache(self._weights, PageLayout.of(self._weights), pages)
        self._runner = ModelRunner(self._weights, None, self._backends, cache, self._canvas_length, self._options)

    def record_graphs(self) -> None:
        self._runner.graphs = self._runner.unchecked_graphs(self.recorder())

    def run(self, *described: Any) -> None:
        self._runner.follow(*described)

    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in tensors_in(self._weights))

    def holdings(self) -> dict[str, Holding]:
        return holdings(self._runner.cache.memory)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        self._runner.cache.copy_pages(copies)

    def logits(self, rows: int) -> None:
        embedding = self._weights.embedding
        hidden = self._ranks.broadcast(embedding.new_empty(rows, embedding.shape[1]))
        vocabulary.whole_products(hidden, self._weights)

    def install_adapter(self, place: int, key: str, updates: list[LowRank]) -> None:
        self._weights.adapters.install(place, key, updates)


@torch.inference_mode()
def obey(follower: Follower, connection: Connection) -> NoReturn:
    last_heartbeat = 0.0
    while True:
        if connection.poll(HEARTBEAT_S):
            order: Order = pickle.loads(connection.recv_bytes())
            value = getattr(follower, order.method)(*order.arguments)
            if order.wants_answer:
                connection.send(Answer(value))
        if time.monotonic() - last_heartbeat >= HEARTBEAT_S:
            connection.send(Heartbeat())
            last_heartbeat = time.monotonic()


def _leave_with_the_leader(folder: str) -> None:
    """Its input closes however the leader ends. The main thread may be stuck in a collective, so this one exits."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(rank: str, count: str, descriptor: str, folder: str) -> None:
    leaving = threading.Thread(target=_leave_with_the_leader, args=(folder,), daemon=True)
    leaving.start()
    connection = Connection(int(descriptor))
    try:
        obey(Follower(Collectives(int(rank), int(count))), connection)
    except (EOFError, ConnectionError):
        pass
    except StartupError as error:
        connection.send(Failure(type(error).__name__, str(error)))
    except Exception as error:
        traceback.print_exc()
        with suppress(ConnectionError):
            connection.send(Failure(type(error).__name__, describe(error)))
    leaving.join()  # If it left now, its neighbours' errors could reach the leader before its own.


if __name__ == "__main__":
    main(*sys.argv[1:])
