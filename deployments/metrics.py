"""What Easel reports through Ray's metrics agents, where each name gains the prefix `ray_`."""

import time
from collections.abc import Sequence

from ray.serve.metrics import Counter, Gauge, Histogram

from serve_app.api.http.context import RequestContext
from serve_app.events import GenerationStats
from serve_app.jobs import Load

_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600]
_STEP_SECONDS = [0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5, 30]
_STEPS = [1, 2, 4, 8, 12, 16, 20, 24, 32, 48]
_BATCHES = [1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128]
_WHOSE = ("key", "adapter")


class RequestMetrics:
    def __init__(self) -> None:
        self._requests = _counter("requests", "Requests that have ended.", "protocol", "outcome", *_WHOSE)
        self._finishes = _counter("finishes", "Replies, by why they ended.", "reason")
        self._tokens = _counter("tokens", "Tokens. The cached are among the prompt's.", "kind", *_WHOSE)
        self._prompts = _counter("prompts", "Prompts, by whether the prefix cache had a part.", "cache")
        self._latency = _histogram("request_seconds", "Time from a request's arrival to its reply's end.", _SECONDS)
        self._queue = _histogram("queue_seconds", "Time until a replica started on the prompt.", _SECONDS)
        self._first_block = _histogram("first_block_seconds", "Time until the first block.", _SECONDS)
        self._steps = _histogram("block_steps", "Steps that a block took.", _STEPS)
        self._passes = _counter("steps", "Passes that predicted for a request, in either way of decoding.")
        self._drafts = _counter("draft_tokens", "Tokens. The accepted are among the drafted.", "kind")
        self._mends = {
            "repairs": _counter("repairs", "Tokens replaced to fit a grammar."),
            "endings": _counter("endings", "Answers whose closing punctuation was added."),
            "retries": _counter("retries", "Empty or invalid answers that were generated again."),
            "resumes": _counter("resumes", "Requests that went on after losing a replica."),
        }

    def observe(self, context: RequestContext) -> None:
        model = context.service.model_name
        whose = {"key": context.identity.name, "adapter": context.adapter.name if context.adapter else ""}
        _add(self._requests, 1, model=model, protocol=context.protocol, outcome=context.outcome, **whose)
        if context.choice_stats and context.outcome == "ok":
            self._latency.observe(time.monotonic() - context.started, {"model": model})
        for stats in context.choice_stats:
            for name, counter in self._mends.items():
                _add(counter, getattr(stats, name), model=model)
            if stats.finish_reason:
                _add(self._finishes, 1, model=model, reason=stats.finish_reason)
            if stats.first_block_at is not None:
                self._first_block.observe(stats.first_block_at - context.started, {"model": model})
                self._observe_work(stats, model, whose)

    def _observe_work(self, stats: GenerationStats, model: str, whose: dict[str, str]) -> None:
        for kind in ("prompt", "cached", "completion"):
            _add(self._tokens, getattr(stats, f"{kind}_tokens"), model=model, kind=kind, **whose)
        _add(self._passes, stats.steps, model=model)
        for kind in ("drafted", "accepted"):
            _add(self._drafts, getattr(stats, f"{kind}_tokens"), model=model, kind=kind)
        _add(self._prompts, 1, model=model, cache="hit" if stats.cached_tokens else "miss")
        self._queue.observe(stats.queue_ms / 1000, {"model": model})
        for steps in stats.block_steps:
            self._steps.observe(steps, {"model": model})


class EngineMetrics:
    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        self._batch = _histogram("batch_size", "Requests in a step.", _BATCHES)
        self._step = _histogram("step_seconds", "Time that a step of the whole batch took.", _STEP_SECONDS)
        self._preemptions = _counter("preemptions", "Running requests that were paused to make room.")
        self._requests = Gauge("easel_engine_requests", "Requests in a replica.", ("model", "state"))
        self._memory = Gauge("easel_memory_bytes", "Memory for keys and values.", ("model", "use"))
        self._usage = Gauge("easel_kv_cache_usage_ratio", "The KV cache's part that running requests hold.", ("model",))
        self._latest: Load | None = None

    def observe(self, load: Load) -> None:
        if load.batch_size:
            self._batch.observe(load.batch_size, self._tags)
            self._step.observe(load.step_seconds, self._tags)
        counted = self._latest.preemptions if self._latest else 0
        _add(self._preemptions, load.preemptions - counted, **self._tags)
        self._latest = load
        self.repeat_gauges()

    def repeat_gauges(self) -> None:
        """Ray forgets a gauge once it has exported it."""
        load = self._latest
        if load is None:
            return
        for state, count in (("running", load.running), ("waiting", load.waiting)):
            self._requests.set(count, self._tags | {"state": state})
        uses = {"requests": load.request_bytes, "prefix_cache": load.prefix_bytes, "budget": load.budget_bytes}
        for use, size in uses.items():
            self._memory.set(size, self._tags | {"use": use})
        self._usage.set(load.request_bytes / load.budget_bytes, self._tags)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"easel_{name}", description, ("model", *labels))


def _histogram(name: str, description: str, boundaries: Sequence[float]) -> Histogram:
    return Histogram(f"easel_{name}", description, boundaries, ("model",))


def _add(counter: Counter, amount: int, **tags: str) -> None:
    if amount:  # Ray refuses zero.
        counter.inc(amount, tags)
