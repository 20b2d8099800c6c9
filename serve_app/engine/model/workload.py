"""Describe a model to the kernels, which know no layers, so that they can check and tune themselves on it."""

from functools import partial

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.workload import AttentionWork, RowFormats, Workload, kind_of
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.model.layers import feedforward_formats
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import spans_in_a_pass


def workload_of(weights: Weights, canvas_length: int, max_batch_size: int = 1) -> Workload:
    pages = PageLayout.of(weights)
    layers = weights.layers
    attention = [
        AttentionWork(
            device=device,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            key_dim=shape.key_dim,
            page_size=pages.page_sizes[shape],
            window=shape.window,
            page_stride=pages.device_bytes[device] // weights.dtype.itemsize,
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
        vocabulary_size=weights.vocabulary_size,
        softcap=weights.softcap,
        attention=attention,
        dense=[linear.matrix for linear in linears],
        experts=[(layer.moe.gate_up, layer.moe.down) for layer in layers],
        top_k=layers[0].moe.top_k,
        expert_count=len(layers[0].moe.expert_scales),
        is_one_share=weights.ranks.count > 1,
        lora=list(lora.values()),
        most_spans=spans_in_a_pass(max_batch_size),
        row_formats=partial(_row_formats, weights),
    )


def _row_formats(weights: Weights, backends: Backends) -> RowFormats:
    layers = weights.layers
    first_qkv, *later_qkv = (layer.qkv.input_format(backends) for layer in layers)
    mlps = [weights.conditioning, *(layer.dense for layer in layers)]
    return RowFormats(
        attended={(layer.shape.head_dim, layer.attention_output.input_format(backends)) for layer in layers},
        normed={first_qkv, weights.conditioning.gate_up.input_format(backends)},
        gated={(mlp.down.matrix.shape[1], mlp.down.input_format(backends)) for mlp in mlps},
        after_attention={feedforward_formats(layer, backends) for layer in layers},
        after_feedforward={*later_qkv, "plain"},
    )
