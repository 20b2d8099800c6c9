"""Launch Triton's compiled kernels on a machine that has no C compiler.

Triton compiles kernels with the tools in its own wheel. It needs gcc and Python.h only for a small module that loads
and launches them. This driver makes the same calls through cuda-bindings, which torch depends on. A launch then takes
longer, but a step is a recorded graph, which launches nothing from Python.
"""

import ctypes
from typing import Any

from cuda.bindings import driver as cuda
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver

_WARP = 32
_USUAL_SHARED_BYTES = 48 * 1024  # A kernel must ask for more.
_SCALARS: dict[str, Any] = {
    **dict.fromkeys(("i1", "u1"), ctypes.c_uint8),
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
}
_SCRATCH = ("global_scratch_size", "profile_scratch_size")  # Each is one more pointer, after the kernel's own.
_SPECIAL_LAUNCHES = ("launch_cooperative_grid", "launch_pdl")


class BindingsDriver(CudaDriver):
    def __init__(self) -> None:
        GPUDriver.__init__(self)  # CudaDriver's own would run the compiler.
        self.utils = Loader()
        self.launcher_cls = Launcher


class Loader:
    """The part of Triton's `CudaUtils` that a compiled kernel uses."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        most_shared = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        return {"max_shared_mem": _checked(cuda.cuDeviceGetAttribute(most_shared, device))}

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: int) -> tuple[Any, Any, int, int, int]:
        """The module, the function, its registers, its spilled words, and the most threads that it can have."""
        if not int(_checked(cuda.cuCtxGetCurrent())):  # This thread has not called CUDA yet.
            _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(device))))
        module = _checked(cuda.cuModuleLoadData(cubin))
        function = _checked(cuda.cuModuleGetFunction(module, name.encode()))
        attributes = cuda.CUfunction_attribute
        if shared_bytes > _USUAL_SHARED_BYTES:
            _checked(cuda.cuFuncSetCacheConfig(function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED))
            most_shared = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(function, most_shared, shared_bytes))
        registers = _checked(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_NUM_REGS, function))
        spilled_bytes = _checked(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function))
        threads = _checked(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))
        return module, function, registers, spilled_bytes // 4, threads

    def unload_module(self, module: Any) -> None:
        """Triton keeps its kernels until the process ends, and by then CUDA may have gone."""


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._kinds = list(source.signature.values())
        self._threads = _WARP * metadata.num_warps
        self._shared_bytes = metadata.shared
        unsupported = [name for name in _SCRATCH + _SPECIAL_LAUNCHES if getattr(metadata, name)]
        unsupported += [kind for kind in self._kinds if kind not in ("constexpr", *_SCALARS) and kind[0] != "*"]
        if metadata.num_ctas != 1:
            unsupported.append("clusters")
        if unsupported:
            raise NotImplementedError(f"without a C compiler, a kernel cannot have {unsupported[0]}")

    def __call__(self, x: int, y: int, z: int, stream: int, function: Any, *rest: Any) -> None:
        _packed_metadata, _launch_metadata, _enter_hook, _exit_hook, *arguments = rest
        if not x * y * z:
            return
        given = zip(self._kinds, arguments, strict=True)
        values = [_as_c_value(kind, argument) for kind, argument in given if kind != "constexpr"]
        values += [ctypes.c_void_p() for _ in _SCRATCH]
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = x, y, z, self._threads, 1, 1
        _checked(cuda.cuLaunchKernel(function, *shape, self._shared_bytes, stream, ctypes.addressof(parameters), 0))


def _as_c_value(kind: str, argument: Any) -> Any:
    if kind.startswith("*"):
        return ctypes.c_void_p(argument.data_ptr())
    return _SCALARS[kind](argument)


def _checked(answer: tuple[Any, ...]) -> Any:
    """Every call answers with a status, and then with its result if it has one."""
    status, *results = answer
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA answered {status.name}")
    return results[0] if results else None
