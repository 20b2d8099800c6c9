"""Read what a compiled kernel does: ptxas's report, and the loops that multiply, in Triton's IR and in the PTX."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

from triton.backends.nvidia.compiler import get_ptxas

_PRODUCT = re.compile(r"\b(tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma) ")
_TENSOR_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async)\S*\.m(\d+)n(\d+)k(\d+)")
_BLACKWELL_INSTRUCTION = re.compile(r"tcgen05\.mma\S*kind::f16 .*, (%r\d+), %p\d+;")
_WARPS_IN_AN_INSTRUCTION = {"mma.sync": 1, "wgmma.mma_async": 4}


@dataclass(frozen=True)
class Loop:
    """An innermost loop with a matrix product, in TTGIR."""

    text: str

    @property
    def copies_in_flight(self):
        """How many groups of copies it leaves on their way while it waits for the ones that it needs."""
        return min(map(int, re.findall(r"ttg\.async_wait .*num = (\d+)", self.text)), default=0)

    @property
    def waits_for_a_tile(self):
        """Whether it loads a matrix straight into registers, which stalls it for the memory's whole latency."""
        return bool(re.search(r"tt\.load .*tensor<\d+x\d\d+x!tt\.ptr", self.text))

    @property
    def loads_ahead(self):
        return self.copies_in_flight > 0 and not self.waits_for_a_tile


class MachineCode:
    def __init__(self, kernel):
        self.kernel = kernel
        self.ptx = kernel.asm["ptx"]

    @cached_property
    def report(self):
        """Triton drops ptxas's output, so this assembles the PTX again."""
        target = re.search(r"\.target (\w+)", self.ptx)[1]
        ptxas = get_ptxas(self.kernel.metadata.target.arch).path
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / "kernel.ptx"
            source.write_text(self.ptx)
            command = [ptxas, "-v", *_tritons_ptxas_options(), f"--gpu-name={target}", source, "-o", f"{source}.o"]
            return subprocess.run(command, check=True, capture_output=True, text=True).stderr

    @property
    def spilled_bytes(self):
        return int(re.search(r"(\d+) bytes spill stores", self.report)[1])

    @property
    def serialises_wgmma(self):
        return "serialized" in self.report

    @property
    def loops(self):
        lines = self.kernel.asm["ttgir"].splitlines()
        bodies = [_block_at(lines, index) for index, line in enumerate(lines) if "scf.for " in line]
        return [Loop(body) for body in bodies if _PRODUCT.search(body) and "scf.for " not in body]

    @property
    def multiply_adds(self):
        """That a program's warps do if each innermost loop runs once. A peeled first round does not count."""
        warps = self.kernel.metadata.num_warps
        in_loops = _innermost_loops(self.ptx)
        total = 0
        for name, *shape in _TENSOR_INSTRUCTION.findall(in_loops):
            total += prod(map(int, shape)) * warps // _WARPS_IN_AN_INSTRUCTION[name]
        for descriptor in _BLACKWELL_INSTRUCTION.findall(in_loops):  # One thread issues it for the whole program.
            bits = int(re.search(rf"mov\.b32\s+{descriptor}, (\d+);", self.ptx)[1])
            rows = (bits >> 24 & 31) * 16
            columns = (bits >> 17 & 63) * 8
            total += rows * columns * 16
        return total


def _innermost_loops(ptx):
    """LLVM opens each basic block with a comment that names its loop."""
    blocks = re.split(r"^(?=\$L__BB|// %bb)", ptx, flags=re.MULTILINE)
    headers = [block for block in blocks if "This Inner Loop Header" in block]
    names = [re.match(r"\$L__(\w+)", header)[1] for header in headers]
    return "".join(headers + [block for block in blocks if any(f"Header={name} " in block for name in names)])


def _block_at(lines, start):
    indent = len(lines[start]) - len(lines[start].lstrip())
    end = next(index for index in range(start + 1, len(lines)) if lines[index].startswith(" " * indent + "}"))
    return "\n".join(lines[start + 1 : end])


def _tritons_ptxas_options():
    from triton.backends.nvidia import compiler

    return re.findall(r"--regAllocOptLevel=\d", Path(compiler.__file__).read_text())[:1]
