"""Run one scheduled step: a packed forward pass, and then the head."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from serve_app.engine.decoding.canvas import Canvas
from serve_app.engine.model.head import Head, SamplerOutput
from serve_app.engine.model.kv_cache import CacheLayout, KVCache, Snapshot
from serve_app.engine.model.network import CanvasSpan, EncodedSpan, Network, Span
from serve_app.engine.model.vision import Vision
from serve_app.engine.scheduling.prefix_cache import Key, PrefixCache
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.scheduler import ScheduledRequest, SchedulerOutput


@dataclass
class StepOutput:
    """What the device computed for one request."""

    work: ScheduledRequest
    canvas: Canvas | None
    spans: list[Span] = field(default_factory=list)
    snapshots: list[tuple[Key, Snapshot]] = field(default_factory=list)
    hidden: Tensor = field(default_factory=Tensor)  # of its last span
    reading: SamplerOutput | None = None
    prompt_read_at: float = 0.0


class ModelRunner:
    def __init__(
        self, network: Network, head: Head, vision: Vision | None, layout: CacheLayout, prefixes: PrefixCache
    ) -> None:
        self._network, self._head, self._vision = network, head, vision
        self._layout, self._prefixes = layout, prefixes

    def compute(self, scheduled: SchedulerOutput, canvases: Mapping[Request, Canvas | None]) -> list[StepOutput]:
        """All of a step's work on the device. It advances no request, so it can fail and be tried again."""
        started = time.monotonic()
        outcomes = [StepOutput(item, canvases.get(item.request)) for item in scheduled.requests]
        self._plan_snapshots(outcomes, scheduled.prefix_room)
        for outcome in outcomes:
            outcome.spans = list(self._spans(outcome))
        hidden = iter(self._network.forward([span for outcome in outcomes for span in outcome.spans]))
        for outcome in outcomes:
            outcome.hidden = [next(hidden) for _ in outcome.spans][-1]
        self._read([outcome for outcome in outcomes if isinstance(outcome.spans[-1], CanvasSpan)])
        for outcome in outcomes:  # A prompt's last chunk shares its pass with the first step.
            share = outcome.work.encode / sum(len(span.tokens) for span in outcome.spans)
            outcome.prompt_read_at = started + share * (time.monotonic() - started)
        return outcomes

    def commit(self, outcome: StepOutput) -> None:
        request = outcome.work.request
        request.encoded += outcome.work.encode
        for key, snapshot in outcome.snapshots:
            self._prefixes.add(key, snapshot)
            request.snapshot = snapshot
        if not request.prefilling:
            request.snapshot = None  # so that evicting it frees it

    def _plan_snapshots(self, outcomes: list[StepOutput], room: int) -> None:
        for outcome in outcomes:
            request, parent = outcome.work.request, outcome.work.request.snapshot
            for key in request.branch_keys:
                length = key[0]
                if not request.encoded < length <= request.encoded + outcome.work.encode or key in self._prefixes:
                    continue
                window = self._layout.window_bytes(length)
                if window + self._layout.history_bytes(length) <= room:
                    room -= window + self._layout.history_bytes(length - (parent.length if parent else 0))
                    parent = Snapshot.after(parent, length)
                    outcome.snapshots.append((key, parent))
        self._prefixes.shrink_to(room)

    def _spans(self, outcome: StepOutput) -> Iterator[Span]:
        request, weights = outcome.work.request, self._network.weights
        if request.cache is None:
            cache = KVCache(weights, self._layout, request.capacity)
            if request.snapshot:
                cache.restore(request.snapshot)
            request.cache = cache
        start, snapshots = request.encoded, {snapshot.length: snapshot for _, snapshot in outcome.snapshots}
        for end in sorted({*snapshots, start + outcome.work.encode} - {start}):
            images = [
                (range(placed.start, placed.end), self._vision.embed(placed.image))
                for placed in request.job.images
                if self._vision and start <= placed.start < end
            ]
            tokens = torch.tensor(request.tokens[start:end])
            yield EncodedSpan(request.cache, start, tokens, images, snapshots.get(end))
            start = end
        if canvas := outcome.canvas:
            yield CanvasSpan(request.cache, start, canvas.tokens, canvas.conditioning)

    def _read(self, outcomes: list[StepOutput]) -> None:
        readings = []
        for outcome in outcomes:
            canvas, sampling = outcome.canvas, outcome.work.request.job.sampling
            assert canvas
            readings.append(self._head.read(outcome.hidden, canvas.temperature, canvas.uniforms, sampling))
        if readings:
            summaries = torch.cat([reading.summary for reading in readings], dim=1).cpu()  # the step's one host sync
            widths = [len(outcome.hidden) for outcome in outcomes]
            for outcome, reading, summary in zip(outcomes, readings, summaries.split(widths, dim=1), strict=True):
                outcome.reading = SamplerOutput(summary, reading.conditioning)
