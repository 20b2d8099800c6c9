"""The implementation in use for each operation."""

from dataclasses import dataclass, field

from serve_app.engine.kernels.attention import Attention
from serve_app.engine.kernels.causal_sampler import CausalSampler
from serve_app.engine.kernels.experts import Experts
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.lora import Lora
from serve_app.engine.kernels.norms import Norms
from serve_app.engine.kernels.sampler import Sampler


@dataclass(frozen=True)
class Backends:
    """The defaults are the references, in plain torch. Every other backend is a subclass of one."""

    attention: Attention = field(default_factory=Attention)
    experts: Experts = field(default_factory=Experts)
    linear: DenseProducts = field(default_factory=DenseProducts)
    lora: Lora = field(default_factory=Lora)
    norms: Norms = field(default_factory=Norms)
    sampler: Sampler = field(default_factory=Sampler)
    causal_sampler: CausalSampler = field(default_factory=CausalSampler)

    @property
    def names(self) -> dict[str, str]:
        return {operation: backend.name for operation, backend in vars(self).items()}

    @property
    def uncapturable(self) -> list[str]:
        """The operations that read from the device as they go, which a CUDA graph cannot do."""
        return [operation for operation, backend in vars(self).items() if not backend.capturable]
