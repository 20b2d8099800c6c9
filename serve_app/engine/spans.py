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
            spans.append(_causal_span(item, step, count_slots))
    return owners, spans


def _causal_span(item: ScheduledRequest, step: StepInput, count_slots: Mapping[TokenCounts, int]) -> Span:
    request = item.request
    start = request.encoded
    end = request.encoded + item.encode
    tokens = request.tokens[start:end]
    images = [image for image in request.images if start <= image.start < end]
    if not isinstance(step, TokenInput):
        return Span(start, np.asarray(tokens), request.tables, images=images, adapter=request.adapter)
    tokens.extend(step.draft[: item.draft])
    return Span(
        start,
        np.asarray(tokens),
        request.tables,
        images=images,
        adapter=request.adapter,
        draw=step,
        draw_count=item.draft + 1,
        count_slot=count_slots[step.token_counts] if step.token_counts else None,
    )


def trial_passes(weights: Weights, groups: Sequence[CacheGroup], width: int) -> list[list[Span]]:
    """A canvas after a few tokens, and a draw after the same. The cache is still empty, so any pages will do."""
    random = np.random.default_rng(0)
    vocabulary_size = weights.vocabulary_size
    prompt = random.integers(vocabulary_size, size=min(3, width))
    noise = random.integers(vocabulary_size, size=width)
    pages = count()
    tables = [
        PageTable(group, 0, [next(pages) for _ in range(group.end_page(len(prompt) + width))]) for group in groups
    ]
    adapter = next(iter(weights.adapters.keys), None)
    canvas = CanvasInput(
        noise, random.random(width), None, temperature=0.8, entropy_bound=0.1, sampling=SamplingParams()
    )
    # Its mask leaves one token, so that no rounding can change the draw.
    allowed = np.zeros((1, mask_bytes(vocabulary_size)), np.uint8)
    allowed[0, -1] = 1
    draw = TokenInput([], random.random(1), SamplingParams(), allowed=allowed)
    return [
        [Span(len(prompt), noise, tables, canvas, adapter=adapter), Span(0, prompt, tables, adapter=adapter)],
        [Span(0, prompt, tables, adapter=adapter, draw=draw, draw_count=1)],
    ]
