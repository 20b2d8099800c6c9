"""What is installed, read without importing it."""

import os
import runpy
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from serve_app.utils.versions import versions_of


@dataclass(frozen=True)
class Software:
    torch: str
    torch_cuda: tuple[int, ...] | None  # the release that it was built for
    has_triton: bool
    has_cuda_bindings: bool
    missing_packages: tuple[str, ...]  # Debian's, of those that Triton builds its launcher with


def find_software() -> Software:
    spec = find_spec("torch")
    assert spec and spec.origin
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    torch_cuda = None
    if build["cuda"]:
        torch_cuda = tuple(int(part) for part in build["cuda"].split("."))
    return Software(
        torch=build["__version__"],
        torch_cuda=torch_cuda,
        has_triton=find_spec("triton") is not None,
        has_cuda_bindings=versions_of(["cuda-bindings"])["cuda-bindings"] is not None,
        missing_packages=missing_build_packages(),
    )


def missing_build_packages() -> tuple[str, ...]:
    """It looks where Triton does."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append("gcc")
    if not header.exists():
        missing.append(f"python3.{sys.version_info.minor}-dev")
    return tuple(missing)
