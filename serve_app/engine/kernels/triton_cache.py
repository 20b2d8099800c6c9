"""Where Triton keeps the kernels that it compiles."""

import logging
import tempfile
from functools import cache
from pathlib import Path

import triton

from serve_app.errors import describe

logger = logging.getLogger(__name__)


def prepare_triton_cache() -> Path:
    """Returns the folder that is configured. If that is read-only, Triton gets another: it compiles only into files."""
    folder = Path(triton.knobs.cache.dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = "Triton's cache is not writable (%s), so every start compiles anew. Set TRITON_CACHE_DIR."
        logger.warning(message, describe(error))
        triton.knobs.cache.dir = _folder_until_exit().name
    return folder


@cache
def _folder_until_exit() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="easel-triton-")
