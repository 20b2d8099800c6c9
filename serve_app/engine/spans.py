"""The spans of a pass: from the scheduler's decision, or made up for a self-check."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from serve_app.engine.kernels.causal_sampler import mask_bytes
from serve_app.engine.model.step import CanvasInput, StepInput, TokenInput
from serve_app.engine.model.token_counts import TokenCounts
from serve_app.engine.model.weights import Weights
from serve_app.engine.packing import Span
from serve_app.engine.scheduling.output import ScheduledRequest, SchedulerOutput
from serve_app.engine.scheduling.page_table import CacheGroup, PageTable
from serve_app.engine.scheduling.request import Request
from serve_app.jobs import SamplingParams


def spans_of(
    scheduled: SchedulerOutput, inputs: Mapping[Request, StepInput], count_slots: Mapping[TokenCounts, int]
) -> tuple[list[ScheduledRequest], list[Span]]:
    """Whose each span is, and the spans. A request that encodes a block and starts the next has two."""
    owners = []
    spans = []
    for item in scheduled.requests:
        request = item.request
        step = inputs.get(item.request)
        if isinstance(step, CanvasInput):
            owners.append(item)
            spans.append(Span(len(request.tokens), step.noise, request.tables, step, adapter=request.adapter))
        if item.encode:
            owners.append(item)
            spans.append(_causal_span(item, step if isinstance(step, TokenInput) else None, count_slots))
    return owners, spans


def _causal_span(item: ScheduledRequest, draw: TokenInput | None, count_slots: Mapping[TokenCounts, int]) -> Span:
    request = item.request
    start = request.encoded
    end = request.encoded + item.encode
    tokens = request.tokens[start:end]
    tokens.extend(draw.draft[: item.draft] if draw else ())
    return Span(
        start,
        np.asarray(tokens),
        request.tables,
        images=[image for image in request.images if start <= image.start < end],
        adapter=request.adapter,
        draw=draw,
        draw_count=item.draft + 1 if draw else 0,
        count_slot=count_slots[draw.token_counts] if draw and draw.token_counts else None,
    )


def trial_passes(weights: Weights, groups: Sequence[CacheGroup], width: int) -> list[list[Span]]:
    """A canvas after a few tokens, and a draw after the same. The cache is still empty, so any pages will do."""
    random = np.random.default_rng(0)
    vocabulary_size = len(weights.embedding)
    prompt, noise = (random.integers(vocabulary_size, size=length) for length in (min(3, width), width))
    pages = count()
    tables = [
        PageTable(group, 0, [next(pages) for _ in range(group.end_page(len(prompt) + width))]) for group in groups
    ]
    adapter = next(iter(weights.adapters), None)
    canvas = CanvasInput(noise, random.random(width), None, 0.8, 0.1, SamplingParams())
    # Its mask leaves one token, so that no rounding can change the draw.
    allowed = np.zeros((1, mask_bytes(vocabulary_size)), np.uint8)
    allowed[0, -1] = 1
    draw = TokenInput([], random.random(1), SamplingParams(), allowed=allowed)
    return [
        [Span(len(prompt), noise, tables, canvas, adapter=adapter), Span(0, prompt, tables, adapter=adapter)],
        [Span(0, prompt, tables, adapter=adapter, draw=draw, draw_count=1)],
    ]
