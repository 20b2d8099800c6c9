"""Check the Triton kernel with no GPU: python -m tests.support.triton_checks interpret|build"""

import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from serve_app.engine.kernels import experts, experts_triton
from serve_app.engine.model.weights import Experts
from serve_app.engine.self_check import relative_error
from tests.support.routing import ROUTINGS, routed


def as_on_a_gpu(rows, topk_ids, topk_weights, held):
    return (
        rows,
        topk_ids,
        topk_weights,
        Experts(*(replace(each, values=each.values.contiguous()) for each in vars(held).values())),
    )


def interpret():
    for routing in ROUTINGS:
        for quantized, native, tolerance in ((False, False, 1e-5), (True, False, 1e-5), (True, True, 0.08)):
            inputs = as_on_a_gpu(*routed(routing, quantized))
            error = relative_error(experts_triton.TritonExperts(native)(*inputs), experts.one_by_one(*inputs))
            assert error < tolerance, (routing, quantized, native, error)


def build():
    """Machine code for an A100, an L40S and an H100, from the arguments of real launches at the published widths."""
    kernel, launches = experts_triton.grouped_product, []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *arguments, **constants: launches.append((arguments, constants))

    experts_triton.grouped_product = Recorder()
    pointers = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.uint8: "*u8"}
    for capability, quantized, native in (
        (80, False, False),
        (80, True, False),
        (89, True, True),
        (90, False, False),
        (90, True, True),
    ):
        launches.clear()
        experts_triton.TritonExperts(native)(
            *routed("even", quantized, dtype=torch.bfloat16, experts=3, hidden=2816, inner=704)
        )
        for arguments, constants in launches:
            given = dict(zip(kernel.arg_names, arguments, strict=False))
            constants |= {name: None for name, value in given.items() if value is None}
            signature = {
                name: "constexpr" if name in constants else pointers.get(given[name].dtype, "*fp8e4nv")
                for name in kernel.arg_names
            }
            aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(signature) if name not in constants}
            source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
            built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            assert "mma" in built.asm["ptx"], "it does not use the tensor cores"
            assert built.metadata.shared <= 99 * 1024, "it needs more shared memory than an L40S has"


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
