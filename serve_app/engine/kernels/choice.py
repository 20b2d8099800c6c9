"""Choose each operation's backend: the fastest that this machine can run, and that passes its self-check."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.compiled import CompiledNorms, CompiledSampler
from serve_app.engine.kernels.cpu.experts import BatchedExperts
from serve_app.engine.kernels.cpu.products import SlicedProducts
from serve_app.engine.kernels.cpu.sampler import TiledSampler
from serve_app.engine.kernels.experts import GroupedMmExperts
from serve_app.engine.kernels.faults import naming_faults, stop_after_a_fault
from serve_app.engine.kernels.fp4 import Fp4Experts
from serve_app.engine.kernels.self_check import SelfCheck
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.kernels.workload import Workload
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError, describe
from serve_app.utils.stages import begin_stage

logger = logging.getLogger(__name__)

_NO_GRAPHS = "and steps cannot be recorded as CUDA graphs"
# The products come first, since they decide in which formats the others write their rows.
_ORDER = ("experts", "linear", "attention", "lora", "norms", "sampler", "causal_sampler")
_ADA = 89


@dataclass(frozen=True)
class Candidate:
    label: str
    build: Callable[[], Any]
    loss: str  # what it costs to do without
    is_triton: bool = False
    check_options: dict[str, bool] = field(default_factory=dict)


@torch.inference_mode()
def choose_backends(workload: Workload, options: EngineOptions, table: TileTable | None = None) -> Backends:
    """The backends go on reading `table`, so tuning can change it afterwards."""
    kernels = options.kernels
    table = table or TileTable(Target.of(workload.devices))
    on_cpu = workload.embedding.device.type == "cpu"
    if kernels == "triton" and on_cpu and os.environ.get("TRITON_INTERPRET", "0").lower() in ("", "0", "false", "off"):
        raise StartupError("kernels: triton needs a GPU. On a CPU, TRITON_INTERPRET=1 runs it slowly, for testing")
    # cuDNN's attention plans anew for each length of keys, and here nearly every call has another.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if kernels == "auto" and on_cpu:
        kernels = "torch"
    found = candidates(workload, replace(options, kernels=kernels), table)
    backends = Backends()
    for operation in _ORDER:
        begin_stage(f"the self-check of {operation}")
        check = getattr(SelfCheck(workload).beside(backends), operation)
        chosen = _first_that_works(operation, found[operation], check, workload.devices, kernels)
        backends = replace(backends, **{operation: chosen})
    if options.sparse_conditioning and kernels == "torch":
        logger.warning("sparse_conditioning has no effect without Triton's kernels, so the conditioning is exact.")
    return backends


def candidates(workload: Workload, options: EngineOptions, table: TileTable) -> dict[str, list[Candidate]]:
    """For each operation, fastest first. The reference comes after all of them."""
    kernels = options.kernels
    triton = _triton_candidates(workload, table, options)
    if kernels == "triton":
        return {operation: _first_of_tritons(found) for operation, found in triton.items()}
    plain = _torch_candidates(workload, options)
    if kernels == "auto":
        return {operation: triton[operation] + plain[operation] for operation in _ORDER}
    return plain


def _first_of_tritons(found: list[Candidate]) -> list[Candidate]:
    return [each for each in found if each.is_triton][:1]


def _no_candidates() -> dict[str, list[Candidate]]:
    return {operation: [] for operation in _ORDER}


def _triton_candidates(workload: Workload, table: TileTable, options: EngineOptions) -> dict[str, list[Candidate]]:
    target = table.target

    def ours(name: str, loss: str, *arguments: Any, label: str = "Triton", **check_options: bool) -> Candidate:
        return Candidate(label, partial(_build, name, *arguments), loss, True, check_options)

    def products(name: str, loss: str, formats: set[str]) -> list[Candidate]:
        decoding = ours(name, loss, target, formats, False, table)
        if not (target.native_fp8 and "fp8" in formats):
            return [decoding]
        half_speed = "the products run on 16-bit tensor cores, at half the rate"
        native = ours(name, half_speed, target, formats, True, table, label="Triton's FP8 products")
        return [native, decoding]

    found = _no_candidates()
    loss = f"each request is attended to apart, over a copy of its cache, {_NO_GRAPHS}"
    found["attention"].append(ours("attention.TritonAttention", loss, target, table))

    if options.fp4_activations and target.native_fp4:
        loss = "the weights are unpacked for 16-bit tensor cores, and the inputs keep their precision"
        found["experts"].append(ours("experts.TritonFp4Experts", loss, target, table, label="Triton's FP4 products"))
    expert_formats = {matrix.format for pair in workload.experts for matrix in pair}
    loss = f"a layer takes dozens more launches, {_NO_GRAPHS}"
    found["experts"] += products("experts.TritonExperts", loss, expert_formats)

    dense_formats = {matrix.format for matrix in workload.dense} - {"plain"}
    if _has_scaled_mm(target) and dense_formats == {"fp8"} and workload.dtype == torch.bfloat16:
        scaled_mm = partial(_build, "linear.ScaledMmProducts", target, dense_formats, table)
        found["linear"].append(Candidate("torch's _scaled_mm", scaled_mm, "the tiles are not tuned for this card"))
    if dense_formats:
        loss = "the weights are widened in memory for every product"
        found["linear"] += products("linear.TritonProducts", loss, dense_formats)

    if workload.lora:
        found["lora"].append(ours("lora.TritonLora", "every row is multiplied by every adapter"))
    found["norms"].append(ours("norms.TritonNorms", "each norm takes several launches"))

    if options.sparse_conditioning:
        loss = "the conditioning is exact, and reads the whole embedding"
        label = "Triton's sparse conditioning"
        found["sampler"].append(ours("sampler.SparseTritonSampler", loss, label=label, is_sparse=True))
    found["sampler"].append(ours("sampler.TritonSampler", f"the logits are read about ten times, {_NO_GRAPHS}"))

    loss = f"a draw takes dozens of launches, {_NO_GRAPHS}"
    found["causal_sampler"].append(ours("causal_sampler.TritonCausalSampler", loss))
    return found


def _has_scaled_mm(target: Target) -> bool:
    """Before torch 2.12 its product for sm_89 ignores the current stream, and can hang a graph's recording."""
    return target.native_fp8 and (target.capability != _ADA or torch.__version__ >= "2.12")


def _torch_candidates(workload: Workload, options: EngineOptions) -> dict[str, list[Candidate]]:
    on_cpu = workload.embedding.device.type == "cpu"
    compile = not on_cpu if options.compile is None else options.compile
    found = _no_candidates()
    if options.fp4_activations:
        found["experts"].append(Candidate("rounding to FP4", Fp4Experts, "the inputs keep their precision"))
    grouped = BatchedExperts if on_cpu else GroupedMmExperts
    found["experts"].append(Candidate("torch's grouped products", grouped, "the experts take several times as long"))
    if on_cpu and any(matrix.values.dtype != workload.dtype for matrix in workload.dense):
        found["linear"].append(Candidate("widening in slices", SlicedProducts, "each matrix is widened whole"))
    # Each card would be a case of its own, and torch compiles only so many.
    if compile and len(workload.devices) == 1:
        loss = "each operation is a pass of its own over memory"
        found["norms"].append(Candidate("torch.compile", CompiledNorms, loss))
        found["sampler"].append(Candidate("torch.compile", CompiledSampler, loss))
    elif on_cpu and not workload.is_one_share and TiledSampler.suits(workload.embedding):
        loss = "the head takes about half as long again"
        found["sampler"].append(Candidate("tiling by vocabulary", TiledSampler, loss))
    return found


def _build(name: str, *arguments: Any) -> Any:
    """Imported only now, since torch's builds for a CPU come without Triton."""
    module, _, backend = name.partition(".")
    return getattr(import_module(f"{__package__}.triton.{module}"), backend)(*arguments)


def _first_that_works(
    operation: str, options: list[Candidate], check: Callable[..., None], devices: list[torch.device], kernels: str
) -> Any:
    chosen = getattr(Backends(), operation)
    failures = []
    for candidate in options:
        try:
            backend = candidate.build()
            with naming_faults():
                check(backend, **candidate.check_options)
        except Exception as error:
            stop_after_a_fault(error, devices, f"{candidate.label} for {operation}")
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
