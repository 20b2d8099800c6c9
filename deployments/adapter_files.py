"""Keep each loaded adapter's files on the head node, since a trainer soon overwrites the folder that they came from."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import RayError

from deployments import ray_internals
from deployments.logs import cause_in
from deployments.nodes import folder_on_this_node
from serve_app.checkpoints.adapter import CONFIG, WEIGHTS, Adapter
from serve_app.checkpoints.adapter_set import AdapterVersion
from serve_app.checkpoints.repository import Repository
from serve_app.errors import StartupError

Files = dict[str, bytes]
_TIMEOUT_S = 300


def read_files(adapter: Adapter) -> Files:
    config = adapter.repository.find(CONFIG)
    assert config, "the adapter has been checked"
    return {CONFIG: config.read_bytes(), WEIGHTS: adapter.weights_file().read_bytes()}


@contextmanager
def as_adapter(files: Files, version: AdapterVersion) -> Iterator[Adapter]:
    with TemporaryDirectory(prefix="easel-adapter-") as folder:
        _write(files, Path(folder))
        yield Adapter(version.name, Repository(folder, setting=f"adapters: {version.name}", shown_as=version.source))


def publish(board: str, version: AdapterVersion, files: Files, kept: Collection[AdapterVersion]) -> None:
    """It also deletes the files of every version that is not `kept`."""
    _on_the_head(_keep, board, version.digest, files, {each.digest for each in kept})


def fetch(board: str, version: AdapterVersion) -> Files:
    return _on_the_head(_read, board, version.digest)


def _on_the_head(function: Callable[..., Any], *arguments: Any) -> Any:
    task = ray.remote(num_cpus=0, resources=ray_internals.ON_THE_HEAD)(function)
    try:
        return ray.get(task.remote(*arguments), timeout=_TIMEOUT_S)
    except RayError as error:
        raise StartupError(f"the head node's copy of the adapter cannot be used: {cause_in(str(error))}") from None


def _keep(board: str, digest: str, files: Files, kept: Collection[str]) -> None:
    folder = _folder_of(board)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for copy in folder.iterdir():
        if copy.name not in kept:
            shutil.rmtree(copy)
    if not (folder / digest).exists():
        unfinished = folder / "unfinished"
        unfinished.mkdir()
        _write(files, unfinished)
        unfinished.rename(folder / digest)


def _read(board: str, digest: str) -> Files:
    return {name: (_folder_of(board) / digest / name).read_bytes() for name in (CONFIG, WEIGHTS)}


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _folder_of(board: str) -> Path:
    return folder_on_this_node() / f"loaded-{hashlib.sha256(board.encode()).hexdigest()}"
