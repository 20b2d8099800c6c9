"""`easel batch`: answer a file of requests, on this machine or on the running cluster."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import ray
from filelock import FileLock, Timeout
from ray.exceptions import RayError
from tqdm import tqdm

from deployments import ray_internals
from deployments.cli.batch_engines import answer_chunks, chunks_in_flight
from deployments.cli.connection import connect
from deployments.logs import cause_in
from deployments.model_selection import choose, gpus_for_replica
from deployments.model_version import weights_digest
from deployments.rollout import replicas_that_fit
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import JsonObject
from serve_app.offline.batch_digests import ModelDigests
from serve_app.offline.batch_input import BatchError, CustomId, Line, read_requests
from serve_app.offline.batch_output import append_rows, drop_answers, keep_finished, refused_row
from serve_app.settings.configuration import named_checkpoint
from serve_app.settings.schema import ANSWERS, Settings

# A chunk costs Ray some milliseconds, and is written only when all its rows are done.
_LARGEST_CHUNK = 32
_ROUNDS_OF_CHUNKS = 4  # at the least, so that every engine gets its part of a small file
# A CPU's cache takes memory as it fills. Left alone, each engine's finished rows would grow to a quarter of the host's.
_CPU_PREFIX_CACHE_GB = 0.5


@dataclass
class Summary:
    kept: int = 0  # from an earlier run
    outdated: int = 0  # rows of an earlier run that answered another request, or came from another model
    succeeded: int = 0
    failed: int = 0
    tokens: int = 0
    seconds: float = 0
    first_error: str = ""

    @property
    def has_only_failures(self) -> bool:
        return bool(self.failed) and not (self.succeeded or self.kept)

    def __str__(self) -> str:
        counts = f"{self.succeeded:,} succeeded, {self.failed:,} failed and {self.kept:,} were done before."
        lines = [f"{counts} {self.tokens:,} tokens were written in {self.seconds:,.1f} s, start-up included."]
        if self.outdated:
            lines.append(
                f"{self.outdated:,} earlier answers were replaced, since the request or the model had changed."
            )
        if self.first_error:
            lines.append(f"The first failure: {self.first_error}")
        return "\n".join(lines)


@dataclass
class _Work:
    """The custom_ids, by what is to be done with them."""

    pending: set[CustomId] = field(default_factory=set)
    outdated: set[CustomId] = field(default_factory=set)  # pending too, and with an answer in the file
    kept: set[CustomId] = field(default_factory=set)
    refused: list[Line] = field(default_factory=list)


def run_batch(source: Path, target: Path, settings: Settings) -> Summary:
    started = time.monotonic()
    summary = Summary()
    if source.exists() and not source.is_file():  # A pipe would be empty the second time.
        raise BatchError(f"{source} is not a plain file. Save the requests in one")
    total = sum(1 for _ in read_requests(source))
    if target.exists() and (target.samefile(source) or not target.is_file()):
        raise BatchError(f"{target} is the input, or is not a plain file. Name another for the results")
    checkpoint = named_checkpoint(settings, settings.model or "")  # before Ray starts, so that a mistake costs no wait
    digests = model_digests(checkpoint, settings)
    try:
        with ExitStack() as stack:
            stack.enter_context(FileLock(_scratch_for(target).with_suffix(".lock"), timeout=0))
            work = _prepare(source, target, digests, summary)
            if work.pending:
                lines = (
                    replace(line, digest=digests.of_line(line))
                    for line in read_requests(source)
                    if not line.problem and line.custom_id in work.pending
                )
                done = total - len(work.pending)
                with tqdm(total=total, initial=done, unit="row", mininterval=1, smoothing=0) as bar:
                    for rows in _answers(lines, len(work.pending), settings, _scratch_for(target), stack):
                        drop_answers(target, work.outdated)  # Only now, so that a run that cannot start loses none.
                        work.outdated.clear()
                        _write(rows, target, summary)
                        bar.update(len(rows))
    except Timeout:
        raise BatchError(f"another run is writing {target}") from None
    except OSError as error:
        raise BatchError(f"{error.filename or target} cannot be written: {error.strerror}") from None
    except RayError as error:
        raise BatchError(f"{cause_in(str(error)).rstrip('.')}. The finished rows are kept") from None
    summary.seconds = time.monotonic() - started
    return summary


def model_digests(checkpoint: Checkpoint, settings: Settings) -> ModelDigests:
    """From nothing that differs between machines or releases."""
    configs = [checkpoint.config(), checkpoint.json("generation_config.json", required=False)]
    if image_settings := checkpoint.image_settings():
        configs.append(image_settings)
    chosen = settings.model_dump(mode="json", include=Settings.names_with(ANSWERS), exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([*configs, chosen, weights_digest(checkpoint)], sort_keys=True).encode())
    digest.update(checkpoint.file("tokenizer.json").read_bytes())
    return ModelDigests(digest.hexdigest(), {each.name: each.digest() for each in checkpoint.adapters})


def _scratch_for(target: Path) -> Path:
    """The same for each run that writes `target`, so that one clears up after another that was killed."""
    name = hashlib.sha256(bytes(target.resolve())).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"easel-batch-{name}")


def _prepare(source: Path, target: Path, digests: ModelDigests, summary: Summary) -> _Work:
    """Does all that needs no model. A line that has gone bad loses its earlier answer."""
    finished = keep_finished(target)
    work = _sorted_out(read_requests(source), finished, digests)
    summary.kept = len(work.kept)
    summary.outdated = len(work.outdated)
    answered_before = {line.custom_id for line in work.refused if line.custom_id in finished}
    drop_answers(target, answered_before - work.kept - work.pending)
    _write(list(map(refused_row, work.refused)), target, summary)
    return work


def _sorted_out(lines: Iterable[Line], finished: Mapping[CustomId, str | None], digests: ModelDigests) -> _Work:
    work = _Work()
    for line in lines:
        if line.problem:
            work.refused.append(line)
        elif line.custom_id not in finished:
            work.pending.add(line.custom_id)
        elif finished[line.custom_id] in (None, digests.of_line(line)):
            work.kept.add(line.custom_id)
        else:
            work.pending.add(line.custom_id)
            work.outdated.add(line.custom_id)
    return work


def _answers(
    lines: Iterator[Line], count: int, settings: Settings, folder: Path, stack: ExitStack
) -> Iterator[list[JsonObject]]:
    stack.callback(ray.shutdown)
    connect("easel batch")
    choice = choose(settings, may_grow=False)
    checkpoint = choice.checkpoint
    settings = choice.settings
    engines, gpus = _engines(settings, checkpoint)
    wanted_chunks = _ROUNDS_OF_CHUNKS * engines * chunks_in_flight(settings)
    size = min(max(count // wanted_chunks, 1), _LARGEST_CHUNK)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    stack.callback(shutil.rmtree, folder)
    chunks = 0
    while chunk := list(islice(lines, size)):
        text = "\n".join(json.dumps(vars(line)) for line in chunk)
        (folder / str(chunks)).write_text(text, "ascii")
        chunks += 1
    settings = engine_settings(settings, engines, gpus)
    return answer_chunks(folder, chunks, checkpoint, settings, min(engines, chunks), gpus)


def engine_settings(settings: Settings, engines: int, gpus: int) -> Settings:
    if not gpus and settings.kv_cache_gb is None and settings.prefix_cache_gb is None:
        settings = settings.model_copy(update={"prefix_cache_gb": _CPU_PREFIX_CACHE_GB})
    return settings.model_copy(update={"max_replicas": engines, "api_keys": []})


def _engines(settings: Settings, checkpoint: Checkpoint) -> tuple[int, int]:
    """How many, and the GPUs of each."""
    gpus = gpus_for_replica(settings, checkpoint, ray.cluster_resources().get("GPU", 0))
    if not gpus:
        return settings.max_replicas or 1, 0
    room = replicas_that_fit(ray_internals.free_gpus_by_node(), gpus)
    if not room:
        raise BatchError(f"an engine needs {gpus} free GPUs on one node, and none has them. Or pass --device cpu")
    return min(room, settings.max_replicas or room), gpus


def _write(rows: list[JsonObject], target: Path, summary: Summary) -> None:
    append_rows(target, rows)
    for row in rows:
        if row["error"]:
            summary.failed += 1
            summary.first_error = summary.first_error or row["error"]["message"]
        else:
            usage = row["response"]["body"]["usage"]
            summary.succeeded += 1
            summary.tokens += usage.get("completion_tokens", usage.get("output_tokens"))
