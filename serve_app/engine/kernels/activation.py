"""The gated GELU."""

from torch import Tensor
from torch.nn import functional


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    gate = gate if gate.is_cuda else gate.contiguous()  # A CPU's GELU is three times slower on short strided rows.
    return functional.gelu(gate, approximate="tanh").mul_(up)
