"""Describe a model to the kernels, which know no layers, so that they can check and tune themselves on it."""

from serve_app.engine.kernels.workload import AttentionWork, Workload, kind_of
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.model.weights import Weights


def workload_of(weights: Weights, canvas_length: int) -> Workload:
    page_sizes, layers = PageLayout.of(weights).page_sizes, weights.layers
    attention = [
        AttentionWork(
            device, shape.heads, shape.kv_heads, shape.head_dim, shape.key_dim, page_sizes[shape], shape.window
        )
        for device, shape in dict.fromkeys((layer.device, layer.shape) for layer in layers)
    ]
    linears = [weights.conditioning.gate_up, weights.conditioning.down]
    linears += [linear for layer in layers for linear in layer.linears]
    lora = {kind_of(linear.matrix): linear.lora for linear in linears if linear.lora}
    return Workload(
        dtype=weights.dtype,
        canvas_length=canvas_length,
        embedding=weights.embedding,
        softcap=weights.softcap,
        attention=attention,
        dense=[linear.matrix for linear in linears],
        experts=[(layer.moe.gate_up, layer.moe.down) for layer in layers],
        top_k=layers[0].moe.top_k,
        lora=list(lora.values()),
    )
