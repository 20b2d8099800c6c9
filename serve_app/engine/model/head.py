"""From hidden states to all that a step needs of the vocabulary, one tile of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.blocks import Sampling, Score
from serve_app.engine.kernels import sampler
from serve_app.engine.model.weights import Weights

# On a GPU every tile reads the whole embedding again, so a tile is a whole canvas.
_TILE_ROWS = {"cpu": 64, "cuda": 256}


@dataclass(frozen=True)
class SamplerOutput:
    # [4, rows]: the best token, its probability, the drawn token and the entropy. One tensor makes one transfer.
    summary: Tensor
    conditioning: Tensor  # [rows, hidden]: the expected embedding, which is all that the next step needs


@dataclass(frozen=True)
class Head:
    weights: Weights
    weigh: Callable[[Tensor, float, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]] = sampler.weigh

    def read(self, hidden: Tensor, temperature: float, uniforms: Tensor, sampling: Sampling) -> SamplerOutput:
        scheduled = torch.full((), temperature, device=hidden.device)
        uniforms = uniforms.to(hidden.device, non_blocking=True)
        tiles = zip(self._tiles(hidden), self._tiles(uniforms), strict=True)
        summaries, conditioning = zip(*(self._read_tile(*tile, scheduled, sampling) for tile in tiles), strict=True)
        return SamplerOutput(torch.cat(summaries, dim=1), torch.cat(conditioning))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], before any temperature."""
        softcap = self.weights.softcap
        return (hidden @ self.weights.embedding.T).float().div_(softcap).tanh_().mul_(softcap)

    def scores(self, hidden: Tensor, tokens: list[int], top_count: int) -> list[Score]:
        scores = []
        for rows, ids in zip(self._tiles(hidden), self._tiles(torch.tensor(tokens, dtype=torch.long)), strict=True):
            logprobs = self.logits(rows).log_softmax(dim=-1)
            own = logprobs.gather(1, ids[:, None].to(rows.device))[:, 0]
            values, indices = logprobs.topk(top_count, dim=-1)
            for logprob, top_ids, top_values in zip(own.tolist(), indices.tolist(), values.tolist(), strict=True):
                scores.append(Score(logprob, list(zip(top_ids, top_values, strict=True))))
        return scores

    def _read_tile(self, rows: Tensor, uniforms: Tensor, temperature: Tensor, sampling: Sampling) -> tuple[Tensor, ...]:
        embedding = self.weights.embedding
        probs, total, entropy, best = self.weigh(rows @ embedding.T, self.weights.softcap, temperature)
        drawn = sampler.draw(sampler.shape_probs(probs, sampling), uniforms) if sampling.temperature else best
        expected = probs.div_(total[:, None]).to(embedding.dtype) @ embedding
        summary = torch.stack([best.float(), total.reciprocal(), drawn.float(), entropy])
        return summary, expected * self.weights.embedding_scale

    def _tiles(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(_TILE_ROWS[self.weights.device.type])
