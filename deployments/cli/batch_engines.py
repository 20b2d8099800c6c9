"""The Ray Data side of `easel batch`: one engine for each GPU, and chunks of rows passing through them."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import ray.data

from deployments.logs import FAILURE_MARK
from deployments.model import settle_device
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import JsonObject
from serve_app.errors import StartupError, describe
from serve_app.offline.batch_input import Line
from serve_app.offline.batch_output import answered_row
from serve_app.settings.schema import Settings


def chunks_in_flight(settings: Settings) -> int:
    """For one engine. Its batch stays full even when each chunk is down to its last, slowest row."""
    return settings.max_batch_size + 2


def answer_chunks(
    chunks: Path, count: int, checkpoint: Checkpoint, settings: Settings, engines: int, gpus: int
) -> Iterator[list[JsonObject]]:
    """Only the chunks' numbers enter the dataset, since Ray Data reads as far ahead as its object store allows."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # A first download of the weights can take hours.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    reader = ray.remote(ChunkReader).options(num_cpus=0, label_selector=here).remote(chunks)
    flight = chunks_in_flight(settings)
    pool = ray.data.ActorPoolStrategy(
        size=engines,
        max_tasks_in_flight_per_actor=flight,
        max_concurrent_calls_per_actor=flight,
        enable_true_multi_threading=True,
    )
    arguments = reader, checkpoint, settings, gpus
    results = ray.data.range(count, override_num_blocks=count).map_batches(
        BatchEngine,
        fn_constructor_args=arguments,
        compute=pool,
        batch_size=1,
        num_cpus=0,
        num_gpus=gpus,
    )
    for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
        yield list(map(json.loads, batch["row"]))


class ChunkReader:
    """Runs where the command does, so that no other node needs the input file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, number: int) -> bytes:
        return (self._folder / str(number)).read_bytes()


class BatchEngine:
    def __init__(self, reader: Any, checkpoint: Checkpoint, settings: Settings, gpus: int) -> None:
        # Ray Data restarts an actor without end, so a row that kills its process would load the weights for ever.
        self._has_died = ray.get_runtime_context().was_current_actor_reconstructed
        if self._has_died:
            return
        from serve_app.offline.local_app import LocalApp  # It loads torch, which the command itself does without.

        try:
            self._reader = reader
            self._app = LocalApp(checkpoint, settings, settle_device(checkpoint, settings, gpus))
        except StartupError as error:
            raise StartupError(f"{FAILURE_MARK}{error}") from None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        if self._has_died:
            raise RuntimeError(f"{FAILURE_MARK}an engine's process died, perhaps for lack of memory")
        if self._app.failure:  # The chunks that it was running have gone back, with an error for each unfinished row.
            raise RuntimeError(f"{FAILURE_MARK}{self._app.failure}")
        try:
            return self._answer(batch)
        except Exception as error:  # Ray Data's own advice would be all that the user saw.
            raise RuntimeError(f"{FAILURE_MARK}{describe(error)}") from error

    def _answer(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        chunks = ray.get([self._reader.read.remote(int(number)) for number in batch["id"]])
        lines = [Line(**json.loads(each)) for chunk in chunks for each in chunk.splitlines()]
        answers = self._app.start(self._app.answers([(line.url, line.body) for line in lines])).result()
        rows = (
            answered_row(line, answer.status, answer.request_id, answer.body)
            for line, answer in zip(lines, answers, strict=True)
        )
        return {"row": list(map(json.dumps, rows))}
