"""A run's figures."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from serve_app.compare.outcomes import Outcome
from serve_app.compare.runs import Run
from serve_app.offline.batch_input import Line

_Z = statistics.NormalDist().inv_cdf(0.975)  # for an interval of 95%
_MOST_WORDS = 2000  # that are compared, since the time grows with their square


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The fields are the keys of a run in `--json`. A share goes from 0 to 1, and None means that nothing counted."""

    name: str
    settings: dict[str, Any]
    model: str
    failure: str | None = None
    rows: int = 0
    tokens: int = 0
    seconds: float = 0
    tokens_per_s: float | None = None
    first_block_ms: float | None = None
    steps_per_block: float | None = None
    empty: int | None = None
    cut: int | None = None
    repairs: int | None = None
    failed_calls: int | None = None
    failed_requests: int | None = None
    agreement: float | None = None
    seed_agreement: float | None = None
    similarity: float | None = None
    seed_similarity: float | None = None
    judged_rows: int = 0
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None


def figures_of(run: Run, baseline: Run, lines: Sequence[Line]) -> Figures:
    variant = run.variant
    named: dict[str, Any] = {"name": variant.name, "settings": variant.changes, "model": variant.checkpoint.name}
    if run.failure:
        return Figures(**named, failure=run.failure)
    outcomes = run.outcomes
    choices = [stats for outcome in outcomes for stats in outcome.choices]
    tokens = sum(stats.completion_tokens for stats in choices)
    waits_ms = [1000 * outcome.first_block_s for outcome in outcomes if outcome.first_block_s is not None]
    verdicts = [
        is_right(line, outcome) for line, outcome in zip(lines, outcomes, strict=True) if line.expected is not None
    ]
    return Figures(
        **named,
        rows=len(outcomes),
        tokens=tokens,
        seconds=run.seconds,
        tokens_per_s=tokens / run.seconds,
        first_block_ms=statistics.median(waits_ms) if waits_ms else None,
        steps_per_block=_mean([steps for stats in choices for steps in stats.block_steps]),
        empty=sum(outcome.is_empty for outcome in outcomes),
        cut=sum(outcome.is_cut for outcome in outcomes),
        repairs=sum(stats.repairs for stats in choices),
        failed_calls=sum(stats.failed_calls for stats in choices) + sum(each.has_missed_its_call for each in outcomes),
        failed_requests=sum(outcome.error is not None for outcome in outcomes),
        agreement=_agreement(baseline.outcomes, outcomes),
        seed_agreement=_agreement(baseline.outcomes, baseline.under_another_seed),
        similarity=_similarity(baseline.outcomes, outcomes),
        seed_similarity=_similarity(baseline.outcomes, baseline.under_another_seed),
        judged_rows=len(verdicts),
        accuracy=_mean(verdicts),
        accuracy_interval=wilson_interval(sum(verdicts), len(verdicts)) if verdicts else None,
    )


def is_right(line: Line, outcome: Outcome) -> bool:
    return str(line.expected) in outcome.reply


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Unlike the usual one, it is not empty when a few rows are all right."""
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    low = centre - radius if right else 0.0
    high = centre + radius if right < count else 1.0
    return low, high


def words_in_common(one: str, other: str) -> float:
    """As a share, and in order. Long replies are hardly ever the same."""
    return SequenceMatcher(None, one.split()[:_MOST_WORDS], other.split()[:_MOST_WORDS], autojunk=False).ratio()


def _agreement(first: Sequence[Outcome], second: Sequence[Outcome]) -> float | None:
    return _mean([one == other for one, other in _replies(first, second)])


def _similarity(first: Sequence[Outcome], second: Sequence[Outcome]) -> float | None:
    return _mean([words_in_common(one, other) for one, other in _replies(first, second)])


def _replies(first: Sequence[Outcome], second: Sequence[Outcome]) -> list[tuple[str, str]]:
    """A row that fails both times shows no agreement."""
    pairs = zip(first, second, strict=True)
    return [(one.shown, other.shown) for one, other in pairs if one.error is None or other.error is None]


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
