"""How to denoise: the checkpoint's own settings, and a request's changes to them."""

from dataclasses import dataclass, replace
from typing import Any

from serve_app.jobs import Job, SamplingParams

_ORL_ENTROPY_BOUND = 0.12  # with which the schedule that follows the entropy was trained


@dataclass(frozen=True)
class DenoisingConfig:
    """The defaults are transformers'."""

    canvas_length: int
    stop_tokens: tuple[int, ...]
    pad_token: int = 0
    max_steps: int = 48
    t_min: float = 0.4
    t_max: float = 0.8
    entropy_bound: float = 0.1
    stability_threshold: int = 1
    confidence_threshold: float = 0.005
    # The rest are Easel's own.
    late_confidence_threshold: float = 0
    step_cap: int | None = None
    cuts_repeats: bool = True
    freezes: bool = False
    follows_entropy: bool = False  # in place of the fall from `t_max` to `t_min`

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

    def for_job(self, job: Job) -> "DenoisingConfig":
        sampling = job.sampling
        config = self
        if sampling.temperature_schedule == "entropy":
            config = replace(self, follows_entropy=True, entropy_bound=_ORL_ENTROPY_BOUND)
        return config._with(
            freezes=sampling.freeze,
            stop_tokens=self._stop_tokens_for(sampling),
            late_confidence_threshold=sampling.late_confidence_threshold,
            step_cap=sampling.step_cap,
            cuts_repeats=not (sampling.max_steps or sampling.step_cap or sampling.seed_canvas or sampling.read_only),
            canvas_length=min(sampling.canvas_length or self.canvas_length, self.canvas_length),
            max_steps=sampling.max_steps,
            entropy_bound=sampling.entropy_bound,
            confidence_threshold=sampling.confidence_threshold,
        )

    def first_stop(self, tokens: list[int]) -> int:
        """Its index, or else the number of tokens."""
        return min((tokens.index(stop) for stop in self.stop_tokens if stop in tokens), default=len(tokens))

    def _stop_tokens_for(self, sampling: SamplingParams) -> tuple[int, ...]:
        if sampling.read_only:
            return ()
        if sampling.ignore_eos:
            return sampling.stop_token_ids
        return self.stop_tokens + sampling.stop_token_ids

    def _with(self, **changes: Any) -> "DenoisingConfig":
        return replace(self, **{name: value for name, value in changes.items() if value is not None})
