"""One block on its way from noise to text."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from serve_app.blocks import Draft, Sampling
from serve_app.engine.kernels import sampler
from serve_app.errors import GenerationFailed


@dataclass(frozen=True)
class DenoisingConfig:
    """How to denoise. The defaults are transformers'."""

    canvas_length: int
    stop_tokens: tuple[int, ...]
    pad_token: int = 0
    max_steps: int = 48
    t_min: float = 0.4
    t_max: float = 0.8
    entropy_bound: float = 0.1
    stability_threshold: int = 1
    confidence_threshold: float = 0.005

    @classmethod
    def of(
        cls, generation_config: dict[str, Any], canvas_length: int, stop_tokens: tuple[int, ...]
    ) -> "DenoisingConfig":
        names = ("t_min", "t_max", "stability_threshold", "confidence_threshold")
        return cls(canvas_length, stop_tokens)._with(
            pad_token=generation_config.get("pad_token_id"),
            max_steps=generation_config.get("max_denoising_steps"),
            entropy_bound=(generation_config.get("sampler_config") or {}).get("entropy_bound"),
            **{name: generation_config.get(name) for name in names},
        )

    def for_request(self, sampling: Sampling) -> "DenoisingConfig":
        return self._with(
            canvas_length=min(sampling.canvas_length or self.canvas_length, self.canvas_length),
            max_steps=sampling.max_steps,
            entropy_bound=sampling.entropy_bound,
            confidence_threshold=sampling.confidence_threshold,
        )

    def _with(self, **changes: Any) -> "DenoisingConfig":
        return replace(self, **{name: value for name, value in changes.items() if value is not None})


class Noise:
    """A block's random numbers. They depend on nothing but the seed and the position, so any replica draws the same."""

    def __init__(self, seed: int, position: int, width: int, vocabulary_size: int) -> None:
        digest = hashlib.sha256(f"{seed} {position}".encode()).digest()
        self._generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
        self._width, self._vocabulary_size = width, vocabulary_size

    def tokens(self) -> Tensor:
        return torch.randint(self._vocabulary_size, (self._width,), generator=self._generator)

    def uniforms(self) -> Tensor:
        return torch.rand(self._width, generator=self._generator)


class Canvas:
    """Only `advance` changes it, so a forward pass that failed can be run again."""

    def __init__(self, denoising: DenoisingConfig, noise: Noise) -> None:
        self._denoising, self._noise = denoising, noise
        self.tokens = noise.tokens()
        self.uniforms = noise.uniforms()
        self.conditioning: Tensor | None = None
        self.best: list[int] = []
        self.steps = 0
        self.converged = False
        self._repeats = 0

    @property
    def temperature(self) -> float:
        denoising = self._denoising
        return (
            denoising.t_min
            + (denoising.t_max - denoising.t_min) * (denoising.max_steps - self.steps) / denoising.max_steps
        )

    @property
    def done(self) -> bool:
        return self.converged or self.steps >= self._denoising.max_steps

    def advance(self, summary: Tensor, conditioning: Tensor) -> None:
        """`summary` is the head's, on the CPU."""
        require_finite(summary)
        best, self._confidence, drawn, entropy = summary
        self._accepted = sampler.accept(entropy, self._denoising.entropy_bound)
        self.tokens = torch.where(self._accepted, drawn.long(), self._noise.tokens())
        self.uniforms = self._noise.uniforms()
        self.conditioning = conditioning
        self.steps += 1

        previous, self.best = self.best, best.long().tolist()
        self._repeats = self._repeats + 1 if self.best == previous else 0
        stable = self._repeats >= self._denoising.stability_threshold
        self.converged = stable and entropy.mean().item() < self._denoising.confidence_threshold

    def draft(self) -> Draft:
        return Draft(self.steps, self.best, self._confidence.tolist(), self._accepted.tolist())


def require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise GenerationFailed(
            "The model's logits were NaN. If dtype is float16, use bfloat16; else check the weights."
        )
