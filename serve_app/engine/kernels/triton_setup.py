"""What Triton needs before it can compile and launch: a folder to write in, and a launcher."""

import logging
import tempfile
from functools import cache
from pathlib import Path

import triton

from serve_app.errors import describe
from serve_app.machine.software import missing_build_packages

logger = logging.getLogger(__name__)


def prepare_launcher() -> None:
    """Triton's own wherever it can be built. If neither works, each kernel's self-check says so."""
    obstacle = _why_not_tritons()
    if not obstacle:
        return
    try:
        from serve_app.engine.kernels.launcher import BindingsDriver
    except ImportError as error:
        logger.warning("Triton cannot build its launcher (%s), and there is no other (%s).", obstacle, describe(error))
        return
    triton.runtime.driver.set_active(BindingsDriver())
    logger.info("Triton cannot build its launcher (%s), so kernels are launched through cuda-bindings.", obstacle)


def _why_not_tritons() -> str | None:
    if missing := missing_build_packages():
        return f"{' and '.join(missing)} not installed"
    try:
        triton.runtime.driver.active.get_current_target()  # The first use builds it.
    except Exception as error:
        return describe(error)
    return None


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
