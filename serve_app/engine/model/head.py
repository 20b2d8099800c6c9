"""From hidden states to tokens: a step's sampler output, and the logits of single rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.sampler import accept
from serve_app.engine.model.batch import CanvasBatch, CanvasState
from serve_app.engine.model.weights import Weights
from serve_app.jobs import TokenScore

_TILE_ROWS = 64  # 64 MiB of float32 logits at the published vocabulary


@dataclass(frozen=True)
class SamplerOutput:
    # [4, rows]: the best token, its probability, the entropy, and 1 where the draw was accepted. This is all that the
    # host needs, and one tensor makes one transfer.
    summary: Tensor
    state: CanvasState


def sample(hidden: Tensor, canvases: CanvasBatch, weights: Weights, backends: Backends) -> SamplerOutput:
    sampled, expected = backends.sampler.sample(hidden, weights.embedding, weights.softcap, canvases.sampling)
    best, confidence, drawn, entropy = sampled
    accepted = accept(entropy, canvases.entropy_bounds, canvases.starts, canvases.stops, canvases.max_width)
    state = CanvasState(torch.where(accepted, drawn.int(), -1), expected.mul_(weights.embedding_scale))
    return SamplerOutput(torch.stack([best, confidence, entropy, accepted.float()]), state)


@dataclass(frozen=True)
class Head:
    """For what a decoder needs only now and then, and so outside the step."""

    weights: Weights

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], before any temperature."""
        softcap = self.weights.softcap
        return (hidden @ self.weights.embedding.T).float().div_(softcap).tanh_().mul_(softcap)

    def scores(self, hidden: Tensor, tokens: list[int], top_count: int, listed: Sequence[int] = ()) -> list[TokenScore]:
        """Each row's token, beside its `top_count` likeliest or else the tokens that are `listed`."""
        if not tokens:
            return []
        token_ids = torch.tensor(tokens, dtype=torch.long, device=hidden.device)
        listed_ids = torch.tensor(listed, dtype=torch.long, device=hidden.device)
        tiles = []
        for rows, ids in zip(hidden.split(_TILE_ROWS), token_ids.split(_TILE_ROWS), strict=True):
            logprobs = self.logits(rows).log_softmax(dim=-1)
            own = logprobs.gather(1, ids[:, None])
            others = listed_ids.expand(len(rows), -1) if listed else logprobs.topk(top_count, dim=-1).indices
            ranks = (logprobs > own).sum(dim=-1) + 1
            tiles.append((own[:, 0], ranks, others, logprobs.gather(1, others)))
        # Read only now, since each read waits for whatever step the device is running.
        columns = (torch.cat(parts).tolist() for parts in zip(*tiles, strict=True))
        return [
            TokenScore(logprob, list(zip(others, values, strict=True)), rank)
            for logprob, rank, others, values in zip(*columns, strict=True)
        ]
