"""Choose the fastest backends that work on this machine. Each must first agree with its plain twin."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.graphs import BucketedStack, Recorder, bucket_sizes, cuda_graph_recorder
from serve_app.engine.kernels import attention, experts, fp8, sampler
from serve_app.engine.model import layers
from serve_app.engine.model.head import Head
from serve_app.engine.model.network import Network
from serve_app.engine.model.stack import ExpertProduct, Stack
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import EngineOptions
from serve_app.engine.self_check import SelfCheck

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backends:
    network: Network
    head: Head
    names: list[str]  # of the accelerated backends in use


def reference_backends(weights: Weights) -> Backends:
    return Backends(Network(weights, Stack(weights)), Head(weights), [])


@torch.inference_mode()
def choose_backends(weights: Weights, canvas_length: int, options: EngineOptions) -> Backends:
    self_check, chosen = SelfCheck(weights, canvas_length), _Choices()
    if options.compile is None:
        options = replace(options, compile=weights.device.type == "cuda")
    # cuDNN's attention plans anew for each length of keys, and here nearly every call has another.
    torch.backends.cuda.enable_cudnn_sdp(False)
    attend = chosen.attempt("fused attention", lambda: attention.attend, self_check.check_attention)
    network = Network(
        weights, _stack(weights, canvas_length, options, self_check, chosen), attend or attention.attend_reference
    )
    weigh = options.compile and chosen.attempt(
        "compiled sampler", lambda: _compiled(sampler.weigh), self_check.check_weigh
    )
    return Backends(network, Head(weights, weigh or sampler.weigh), chosen.names)


class _Choices:
    def __init__(self) -> None:
        self.names: list[str] = []

    def attempt(self, name: str, build: Callable[[], Any], check: Callable[[Any], None]) -> Any:
        """What `build` makes, or None if it cannot be built or fails its check."""
        try:
            candidate = build()
            check(candidate)
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")
            logger.warning("Running without %s, more slowly: %s: %s", name, type(error).__name__, cause)
            return None
        self.names.append(name)
        return candidate


def _stack(
    weights: Weights, canvas_length: int, options: EngineOptions, self_check: SelfCheck, chosen: _Choices
) -> Stack | BucketedStack:
    product = _expert_product(weights, self_check, chosen)
    eager = Stack(weights, product or experts.one_by_one)
    if any(layer.device != weights.device for layer in weights.layers):
        return eager
    compiled = options.compile and chosen.attempt(
        "compiled layers", lambda: _compiled_stack(eager), self_check.check_layers
    )
    best = compiled or eager
    sizes = bucket_sizes(canvas_length, options.prefill_chunk + options.max_batch_size * canvas_length)

    def bucketed(record: Recorder) -> BucketedStack:
        return BucketedStack(best, sizes, record, oversize=eager)

    # The plain experts wait for the host, which a graph cannot do.
    if weights.device.type == "cuda" and product and options.cuda_graphs:
        check = partial(self_check.check_stack, twin=best)
        if graphs := chosen.attempt("CUDA graphs", lambda: bucketed(cuda_graph_recorder()), check):
            return graphs
    return bucketed(lambda piece: piece) if compiled else eager


def _expert_product(weights: Weights, self_check: SelfCheck, chosen: _Choices) -> ExpertProduct | None:
    if weights.device.type == "cpu":
        return chosen.attempt("grouped experts", lambda: experts.in_groups, self_check.check_experts)
    quantized = weights.layers[0].experts.down.scales is not None
    native = None
    if quantized and all(fp8.has_native_products(layer.device) for layer in weights.layers):
        native = chosen.attempt("native FP8 experts", lambda: _triton_experts(True), self_check.check_fp8_experts)
    return native or chosen.attempt("Triton experts", lambda: _triton_experts(False), self_check.check_experts)


def _triton_experts(native_fp8: bool) -> ExpertProduct:
    from serve_app.engine.kernels.experts_triton import TritonExperts  # CPU builds of torch come without Triton.

    return TritonExperts(native_fp8)


def _compiled_stack(stack: Stack) -> Stack:
    parts = {part.__name__: _compiled(part) for part in (layers.project, layers.route, layers.combine)}
    return replace(stack, **parts)  # type: ignore[arg-type]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled once for any number of rows, so that no request ever waits for the compiler."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def call(*arguments: Any) -> Any:
        if len(arguments[0]) == 1:  # torch compiles a single row as a case of its own.
            return function(*arguments)
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.dim():
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call
