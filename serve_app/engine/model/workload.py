"""Describe a model to the kernels, which know no layers, so that they can check themselves on it."""

from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.self_check import Workload
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.model.weights import Weights


def workload_of(weights: Weights, canvas_length: int) -> Workload:
    page_sizes, layers = PageLayout.of(weights).page_sizes, weights.layers
    attention = dict.fromkeys((layer.device, layer.shape) for layer in layers)
    linears = [weights.conditioning.gate_up, weights.conditioning.down]
    linears += [linear for layer in layers for linear in layer.linears]
    dense = {_kind(linear.matrix): linear.matrix for linear in linears}
    experts = {(_kind(each.moe.gate_up), _kind(each.moe.down)): (each.moe.gate_up, each.moe.down) for each in layers}
    lora = {_kind(linear.matrix): linear.lora for linear in linears if linear.lora}
    return Workload(
        dtype=weights.dtype,
        canvas_length=canvas_length,
        embedding=weights.embedding,
        softcap=weights.softcap,
        attention=[(device, each.heads, each.kv_heads, each.head_dim, page_sizes[each]) for device, each in attention],
        dense=list(dense.values()),
        experts=list(experts.values()),
        top_k=layers[0].moe.top_k,
        lora=list(lora.values()),
    )


def _kind(matrix: Matrix) -> tuple[object, ...]:
    return tuple((each.device, each.dtype, each.shape) for each in matrix.tensors)
