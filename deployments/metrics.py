"""What Easel reports through Ray's Prometheus endpoint, where each name gains the prefix `ray_`."""

from ray.serve.metrics import Counter, Gauge, Histogram

from serve_app.api.exchange import Exchange
from serve_app.blocks import Load

_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180]
_STEPS = [1, 2, 4, 8, 12, 16, 20, 24, 32, 48]
_BATCHES = [1, 2, 3, 4, 6, 8, 12, 16, 32]


class RequestMetrics:
    def __init__(self) -> None:
        self._requests = Counter("easel_requests", "Requests that have ended.", ("protocol", "outcome"))
        self._tokens = Counter("easel_tokens", "Tokens. The cached are among the prompt's.", ("kind",))
        self._prompts = Counter("easel_prompts", "Prompts, by whether the prefix cache had a part.", ("cache",))
        self._queue = Histogram("easel_queue_seconds", "Time until a replica started on the prompt.", _SECONDS)
        self._first_block = Histogram("easel_first_block_seconds", "Time until the first block.", _SECONDS)
        self._steps = Histogram("easel_block_steps", "Steps that a block took.", _STEPS)
        self._passes = Counter("easel_steps", "Passes that predicted for a request, in either way of decoding.")
        self._drafts = Counter("easel_draft_tokens", "Tokens. The accepted are among the drafted.", ("kind",))
        self._mends = {
            "repairs": Counter("easel_repairs", "Tokens replaced to fit a grammar."),
            "endings": Counter("easel_endings", "Answers that were ended for a model that would not go on."),
            "retries": Counter("easel_retries", "Empty or invalid answers that were generated again."),
            "resumes": Counter("easel_resumes", "Requests that went on after losing a replica."),
        }

    def observe(self, exchange: Exchange) -> None:
        self._requests.inc(tags={"protocol": exchange.protocol, "outcome": exchange.outcome})
        for tally in exchange.tallies:
            for name, counter in self._mends.items():
                _add(counter, getattr(tally, name))
            if tally.first_block_at is None:
                continue
            for kind in ("prompt", "cached", "completion"):
                _add(self._tokens, getattr(tally, f"{kind}_tokens"), kind=kind)
            _add(self._passes, tally.steps)
            for kind in ("drafted", "accepted"):
                _add(self._drafts, getattr(tally, f"{kind}_tokens"), kind=kind)
            self._prompts.inc(tags={"cache": "hit" if tally.cached_tokens else "miss"})
            self._queue.observe(tally.queue_ms / 1000)
            self._first_block.observe(tally.first_block_at - exchange.started)
            for steps in tally.block_steps:
                self._steps.observe(steps)


class EngineMetrics:
    def __init__(self) -> None:
        self._batch = Histogram("easel_batch_size", "Requests in a step.", _BATCHES)
        self._requests = Gauge("easel_engine_requests", "Requests in a replica.", ("state",))
        self._memory = Gauge("easel_memory_bytes", "Memory for keys and values.", ("use",))

    def observe(self, load: Load) -> None:
        if load.batch_size:
            self._batch.observe(load.batch_size)
        self._requests.set(load.running, {"state": "running"})
        self._requests.set(load.waiting, {"state": "waiting"})
        self._memory.set(load.request_bytes, {"use": "requests"})
        self._memory.set(load.prefix_bytes, {"use": "prefix_cache"})
        self._memory.set(load.budget_bytes, {"use": "budget"})


def _add(counter: Counter, amount: int, **tags: str) -> None:
    if amount:  # Ray refuses zero.
        counter.inc(amount, tags)
