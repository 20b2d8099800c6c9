"""What tuning has found, in a file that the replicas of a node share."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
import triton
from filelock import FileLock

from serve_app.engine.kernels.tiles import TABLE_FILE
from serve_app.engine.kernels.workload import Workload, kind_of
from serve_app.engine.tuning.search import TIME_LIMIT_S
from serve_app.errors import describe

logger = logging.getLogger(__name__)

_DRIVER_VERSION = Path("/sys/module/nvidia/version")

Results = dict[str, str | None]  # for each entry that was tried, the winner, or None if the default stays


class TuningCache:
    def __init__(self, folder: Path, key: str) -> None:
        self._path = folder / f"{key}.json"
        self.lock = FileLock(folder / f"{key}.lock", timeout=2 * TIME_LIMIT_S)

    def read(self, candidates: Mapping[str, list[str]]) -> Results | None:
        """None unless there is a file, and all that it names are candidates."""
        try:
            results = json.loads(self._path.read_bytes())
            if any(label not in [None, *candidates[entry]] for entry, label in results.items()):
                raise ValueError("it names tiles that are not in the table")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, AttributeError) as error:
            logger.warning("Ignoring %s, which cannot be read (%s).", self._path, describe(error))
            return None
        return dict(results) or None  # If nothing could be timed, the next start tries again.

    def write(self, results: Results) -> None:
        """Only while holding the lock. A reader never sees half a file."""
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(results, indent=2) + "\n")
        partial.replace(self._path)


def cache_key(workload: Workload, backend_names: Mapping[str, str]) -> str:
    """It changes with anything that could change a winner. Which of a node's like cards is used does not."""
    device = workload.embedding.device
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    driver = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else None
    matrices = [*workload.dense_kinds, *(matrix for pair in workload.expert_kinds for matrix in pair)]
    shapes = {repr([(dtype, shape) for _, dtype, shape in kind_of(matrix)]) for matrix in matrices}
    shapes |= {repr((each.heads, each.kv_heads, each.head_dim, each.window)) for each in workload.attention}
    tiled = [backend_names[operation] for operation in ("attention", "experts", "linear")]
    described = card, driver, torch.__version__, triton.__version__, workload.dtype, sorted(shapes), tiled
    digest = hashlib.sha256(repr(described).encode())
    for source in [TABLE_FILE, *sorted(TABLE_FILE.parent.glob("triton/*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
