"""From hidden states to tokens: a step's sampler output, and the logits of single rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.cooling import cool
from serve_app.engine.kernels.sampler import SamplingMetadata, accept
from serve_app.engine.model import vocabulary
from serve_app.engine.model.batch import CanvasBatch, CanvasState
from serve_app.engine.model.weights import Weights
from serve_app.jobs import TokenScore

_TILE_ROWS = 64  # 64 MiB of float32 logits at the published vocabulary
_BEST_AND_DRAWN = slice(0, None, 2)  # lines of a sampler's summary


@dataclass(frozen=True)
class SamplerOutput:
    # [4, rows]: the best token, its probability, the entropy, and 1 where the draw was accepted. This is all that the
    # host needs, and one tensor makes one transfer.
    summary: Tensor
    state: CanvasState


def sample(hidden: Tensor, canvases: CanvasBatch, weights: Weights, backends: Backends) -> SamplerOutput:
    sampling, cooling = _scheduled(hidden, canvases, weights, backends)
    sampled, expected = vocabulary.sample(hidden, sampling, weights, backends.sampler)
    _, confidence, _, entropy = sampled
    # A frozen position is certain of the token that it has kept. So it is accepted again, and uses none of the bound.
    kept = canvases.state.kept_tokens
    is_frozen = kept >= canvases.frozen_from
    best, drawn = torch.where(is_frozen, kept, sampled[_BEST_AND_DRAWN])
    entropy.masked_fill_(is_frozen, 0)
    accepted = accept(entropy, canvases.entropy_bounds, canvases.starts, canvases.stops, canvases.max_width)
    state = CanvasState(torch.where(accepted, drawn.int(), -1), expected.mul_(weights.embedding_scale), cooling)
    return SamplerOutput(torch.stack([best, confidence, entropy, accepted.float()]), state)


def _scheduled(
    hidden: Tensor, canvases: CanvasBatch, weights: Weights, backends: Backends
) -> tuple[SamplingMetadata, Tensor | None]:
    """With the temperatures of the canvases that follow their entropy, and what those hand to their next step."""
    sampling = canvases.sampling
    state = canvases.state
    if state.cooling is None:
        return sampling, None
    entropy = vocabulary.raw_entropy(hidden, sampling, weights, backends.sampler)
    cooling = cool(entropy, state.kept_tokens >= 0, state.cooling, canvases.starts, canvases.stops, canvases.max_width)
    temperatures = torch.where(canvases.follows_entropy > 0, cooling[:, 1], sampling.scheduled_temperatures)
    return replace(sampling, scheduled_temperatures=weights.ranks.broadcast(temperatures)), cooling


@dataclass(frozen=True)
class Head:
    """For what a decoder needs only now and then, and so outside the step."""

    weights: Weights

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], before any temperature."""
        softcap = self.weights.softcap
        ranks = self.weights.ranks
        with ranks.ordering("logits", len(hidden)):
            products = vocabulary.whole_products(ranks.broadcast(hidden), self.weights)
        return products.float().div_(softcap).tanh_().mul_(softcap)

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
