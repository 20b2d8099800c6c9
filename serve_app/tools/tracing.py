"""Watch the engine run on tensors without storage, and note what a GPU would have been asked to do."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from serve_app.engine.graphs import PassOutput, Step
from serve_app.engine.model.transfer import Download
from serve_app.tools.allocator import CachingAllocator, SegmentBlock, rounded

aten = torch.ops.aten
_ALIGNMENT = 16  # Triton compiles a kernel apart for pointers that are multiples of this.
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


@dataclass(frozen=True)
class TritonLaunch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


@dataclass
class Trace:
    ops: list[str] = field(default_factory=list)  # all that Python dispatched: views and the host's own ops too
    torch_launches: list[str] = field(default_factory=list)
    triton_launches: list[TritonLaunch] = field(default_factory=list)
    collectives: list[tuple[str, int]] = field(default_factory=list)  # each one's kind, and the bytes that a rank gives
    host_syncs: int = 0
    graph_replays: int = 0
    replayed_launches: int = 0

    @property
    def launches(self) -> int:
        return len(self.torch_launches) + len(self.triton_launches) + len(self.collectives)


def _for_the_compiler(argument: Any) -> Any:
    """The compiler needs only a tensor's type and alignment. To keep the tensor itself would keep its memory."""
    if not isinstance(argument, Tensor):
        return argument
    return _pointer(argument.dtype, argument.storage_offset() % _ALIGNMENT)


def _waits_for_device(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Unless told otherwise, torch waits for a copy between the host and the device."""
    if kwargs.get("non_blocking") or (op is aten.copy_.default and args[2:] == (True,)):
        return False
    return op is aten._local_scalar_dense.default or any(each.is_cpu and each.dim() for each in tensors)


@cache
def _pointer(dtype: torch.dtype, offset: int) -> Tensor:
    with _disable_current_modes():
        return torch.empty(offset + 1, dtype=dtype, device="meta")[offset:]


class Ledger:
    """The bytes that tensors on the device hold."""

    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self.allocator = CachingAllocator()
        self._blocks: dict[int, SegmentBlock] = {}

    def note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._blocks:
            size = rounded(storage.nbytes())
            self._blocks[id(storage)] = self.allocator.allocate(size)
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, id(storage), size)

    def _free(self, storage: int, size: int) -> None:
        self.allocator.free(self._blocks.pop(storage))
        self.live -= size


class Tracer(TorchDispatchMode):
    """The meta device stands for the GPU. Whatever the host reads from it is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.graphs: list[Trace] = []
        self.memory = Ledger()
        self.graph_pool_bytes = 0  # The graphs share the working memory of the largest, and keep it for good.
        self._trace = Trace()

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        from triton.runtime.jit import KernelInterface

        def launcher(kernel: Any, grid: tuple[int, ...]) -> Any:
            return lambda *arguments, **constants: self._note_triton(
                TritonLaunch(kernel, grid, tuple(map(_for_the_compiler, arguments)), constants)
            )

        wait = Download.wait

        def counted_wait(download: Download) -> Any:
            self._trace.host_syncs += 1
            return wait(download)

        launching = patch.object(KernelInterface, "__getitem__", launcher)
        with self._own_trace() as trace, launching, patch.object(Download, "wait", counted_wait), self:
            yield trace

    def record(self, step: Step) -> Step:
        """Takes the place of recording a CUDA graph: a replay is one op, and launches all that the recording did."""
        self.memory.peak = self.memory.live
        with self._own_trace() as graph:
            output = step()
        self.graph_pool_bytes = max(self.graph_pool_bytes, self.memory.peak - self.memory.live)
        if graph.host_syncs:
            raise RuntimeError("a step that waits for the device cannot be recorded")
        self.graphs.append(graph)

        def replay() -> PassOutput:
            self._trace.ops.append("replay")
            self._trace.graph_replays += 1
            self._trace.replayed_launches += graph.launches
            self._trace.torch_launches += graph.torch_launches
            self._trace.triton_launches += graph.triton_launches
            self._trace.collectives += graph.collectives
            return output

        return replay

    def note_collective(self, kind: str, tensor: Tensor) -> None:
        self._trace.collectives.append((kind, tensor.nbytes))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # In inference mode an op such as `linear` arrives whole, and it is its parts that are launched.
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        self._trace.ops.append(str(op))
        result = self._read_by_host(op, args, kwargs)
        if result is None:
            result = op(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        self._note_allocations(tree_leaves(result), tree_leaves((args, kwargs)))
        on_device = any(each.is_meta and each.numel() for each in tensors)
        if on_device and not op.is_view and op.overloadpacket not in _ALLOCATIONS:
            self._trace.torch_launches.append(str(op))
            if _waits_for_device(op, args, kwargs, tensors):
                self._trace.host_syncs += 1
        return result

    def _read_by_host(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return None

    def _note_allocations(self, results: list[Any], operands: list[Any]) -> None:
        given = {id(each.untyped_storage()) for each in operands if isinstance(each, Tensor)}
        for each in results:
            if isinstance(each, Tensor) and each.is_meta and id(each.untyped_storage()) not in given:
                self.memory.note(each)

    def _note_triton(self, launch: TritonLaunch) -> None:
        self._trace.ops.append(launch.kernel.__name__)
        self._trace.triton_launches.append(launch)

    @contextmanager
    def _own_trace(self) -> Iterator[Trace]:
        outer = self._trace
        self._trace = Trace()
        try:
            yield self._trace
        finally:
            self._trace = outer
