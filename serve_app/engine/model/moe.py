"""A layer's mixture of experts."""

from dataclasses import dataclass

from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import Rows
from serve_app.engine.model.linear import Linear


@dataclass(frozen=True)
class Moe:
    router: Linear
    expert_scales: Tensor  # [experts]
    top_k: int
    gate_up: Matrix  # [experts, 2 * inner, hidden]
    down: Matrix  # [experts, hidden, inner]
    first_expert: int | None = None  # of this rank's, if the ranks share the experts out

    def __call__(
        self, router_input: Rows, expert_input: Rows, positions: Tensor, slots: Tensor | None, backends: Backends
    ) -> Tensor:
        """[rows, parts, hidden]. The parts are summed by the kernel that reads them next."""
        scores = self.router(router_input, slots, backends)
        topk_ids, topk_weights = backends.experts.route(scores, self.expert_scales, self.top_k, positions)
        if self.first_expert is None:
            return backends.experts.apply(expert_input, topk_ids, topk_weights, self.gate_up, self.down)
        own_ids = topk_ids - self.first_expert
        return backends.experts.apply_share(expert_input, own_ids, topk_weights, self.gate_up, self.down)
