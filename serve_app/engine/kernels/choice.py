"""Choose each operation's backend: the fastest that this machine can run, and that passes its self-check."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.compiled import CompiledNorms, CompiledSampler
from serve_app.engine.kernels.experts import GroupedMmExperts
from serve_app.engine.kernels.experts_cpu import BatchedExperts
from serve_app.engine.kernels.sampler_cpu import TiledSampler
from serve_app.engine.kernels.self_check import SelfCheck, Workload
from serve_app.engine.kernels.target import Target
from serve_app.errors import StartupError, describe

logger = logging.getLogger(__name__)

_NO_GRAPHS = "and steps cannot be recorded as CUDA graphs"


@dataclass(frozen=True)
class Candidate:
    label: str
    build: Callable[[], Any]
    loss: str  # what it costs to do without
    is_triton: bool = False
    check_options: dict[str, bool] = field(default_factory=dict)


@torch.inference_mode()
def choose_backends(workload: Workload, kernels: str = "auto", compile: bool | None = None) -> Backends:
    on_cpu = workload.embedding.device.type == "cpu"
    if kernels == "triton" and on_cpu and os.environ.get("TRITON_INTERPRET", "0").lower() in ("", "0", "false", "off"):
        raise StartupError("kernels: triton needs a GPU. On a CPU, TRITON_INTERPRET=1 runs it slowly, for testing")
    # cuDNN's attention plans anew for each length of keys, and here nearly every call has another.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if kernels == "auto" and on_cpu:
        kernels = "torch"
    check, references = SelfCheck(workload), Backends()
    chosen = {
        operation: _first_that_works(
            operation, each, getattr(check, operation), getattr(references, operation), kernels
        )
        for operation, each in candidates(workload, Target.of(workload.devices), kernels, compile).items()
    }
    return Backends(**chosen)


def candidates(workload: Workload, target: Target, kernels: str, compile: bool | None) -> dict[str, list[Candidate]]:
    """For each operation, fastest first. The reference comes after all of them."""
    triton = _triton_candidates(workload, target)
    if kernels == "triton":
        return {operation: [each for each in found if each.is_triton][:1] for operation, found in triton.items()}
    plain = _torch_candidates(workload, compile)
    return {operation: (triton[operation] if kernels == "auto" else []) + plain[operation] for operation in plain}


def _triton_candidates(workload: Workload, target: Target) -> dict[str, list[Candidate]]:
    def ours(name: str, loss: str, *arguments: Any, native: bool = False) -> Candidate:
        label = "Triton's FP8 products" if native else "Triton"
        return Candidate(
            label, partial(_build, name, *arguments), loss, True, {"rounds_to_fp8": True} if native else {}
        )

    fp8_experts = any(down.quantized for _, down in workload.experts)
    fp8_dense = any(matrix.quantized for matrix in workload.dense)
    half_speed = "the products run on 16-bit tensor cores, at half the rate"
    experts = [
        ours(
            "experts_triton.TritonExperts",
            f"a layer takes dozens more launches, {_NO_GRAPHS}",
            target,
            fp8_experts,
            False,
        )
    ]
    linear = [
        ours("linear_triton.TritonProducts", "the weights are widened in memory for every product", target, False)
    ]
    if target.native_fp8 and fp8_experts:
        experts.insert(0, ours("experts_triton.TritonExperts", half_speed, target, True, True, native=True))
    if target.native_fp8:
        linear.insert(0, ours("linear_triton.TritonProducts", half_speed, target, True, native=True))
    if target.native_fp8 and workload.dtype == torch.bfloat16:
        scaled_mm = partial(_build, "linear_triton.ScaledMmProducts")
        linear.insert(
            0,
            Candidate(
                "torch's _scaled_mm", scaled_mm, "the tiles are not tuned for this card", False, {"rounds_to_fp8": True}
            ),
        )
    return {
        "attention": [
            ours(
                "attention_triton.TritonAttention",
                f"each request is attended to apart, over a copy of its cache, {_NO_GRAPHS}",
                target,
            )
        ],
        "experts": experts,
        "linear": linear if fp8_dense else [],
        "norms": [ours("norms_triton.TritonNorms", "each norm takes several launches")],
        "sampler": [ours("sampler_triton.TritonSampler", f"the logits are read about ten times, {_NO_GRAPHS}")],
    }


def _torch_candidates(workload: Workload, compile: bool | None) -> dict[str, list[Candidate]]:
    on_cpu = workload.embedding.device.type == "cpu"
    # Each card would be a case of its own, and torch compiles only so many.
    compile = (not on_cpu if compile is None else compile) and len(workload.devices) == 1
    grouped = BatchedExperts if on_cpu else GroupedMmExperts
    can_tile = on_cpu and TiledSampler.suits(workload.embedding)
    tiled = (
        [Candidate("tiling by vocabulary", TiledSampler, "the head takes about half as long again")] if can_tile else []
    )
    unfused = "each operation is a pass of its own over memory"
    return {
        "attention": [],
        "experts": [Candidate("torch's grouped products", grouped, "the experts take several times as long")],
        "linear": [],
        "norms": [Candidate("torch.compile", CompiledNorms, unfused)] if compile else [],
        "sampler": [Candidate("torch.compile", CompiledSampler, unfused)] if compile else tiled,
    }


def _build(name: str, *arguments: Any) -> Any:
    """Imported only now, since torch's builds for a CPU come without Triton."""
    module, _, backend = name.partition(".")
    return getattr(import_module(f"{__package__}.{module}"), backend)(*arguments)


def _first_that_works(
    operation: str, options: list[Candidate], check: Callable[..., None], reference: Any, kernels: str
) -> Any:
    chosen, failures = reference, []
    for candidate in options:
        try:
            backend = candidate.build()
            check(backend, **candidate.check_options)
        except Exception as error:
            failures.append((candidate, describe(error)))
        else:
            chosen = backend
            break
    for candidate, cause in failures:
        if kernels == "triton":
            raise StartupError(f"kernels: triton failed its self-check for {operation} ({cause}). Try kernels: auto")
        message = "For %s, %s failed its self-check (%s). Using %s, which is slower: %s."
        logger.warning(message, operation, candidate.label, cause, chosen.name, candidate.loss)
    return chosen
