"""Inputs for the experts' products. The widths fit no tile."""

import torch

from serve_app.engine.loading.fusing import quantized_experts

FORMATS = ["plain", "fp8", "nvfp4", "int4"]
ROUTINGS = ["even", "skewed", "all alike", "one row"]


def routed(routing, format, device="cpu", dtype=torch.float32, rows=90, experts=12, hidden=160, inner=96):
    """All but "even" leave some experts empty, and "all alike" gives each of the others several tiles."""
    torch.manual_seed(0)
    rows = 1 if routing == "one row" else rows
    bias = {"skewed": 1, "all alike": 99}.get(routing, 0) * torch.arange(experts)
    scores, topk_ids = (torch.randn(rows, experts) + bias).topk(3)
    matrices = [torch.randn(experts, *shape) / shape[1] ** 0.5 for shape in ((2 * inner, hidden), (hidden, inner))]
    gate_up, down = (
        quantized_experts(matrix.to(device, dtype), None if format == "plain" else format) for matrix in matrices
    )
    topk_weights = (scores - bias[topk_ids]).softmax(-1).to(device)
    return torch.randn(rows, hidden).to(device, dtype), topk_ids.to(device, torch.int32), topk_weights, gate_up, down
