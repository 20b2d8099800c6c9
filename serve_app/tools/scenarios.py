"""The benchmark's measurements. transformers' rounds alternate with ours, since a machine's speed drifts."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

from serve_app.engine.startup import describe_engine
from serve_app.gemma import blank
from serve_app.jobs import Block, Prefill
from serve_app.tools import causal, hardware, shapes
from serve_app.tools.contestants import OverHttp, random_job, seconds
from serve_app.tools.formats import format_rows
from serve_app.tools.local_server import local_server
from serve_app.tools.profiling import profile
from serve_app.tools.report import Row
from serve_app.tools.workbench import BATCH, Setup, Workbench

_USUAL_STEPS = 14  # the real weights' median for a block
_CLIENTS = [(16, 14), (48, 6), (96, 18), (160, 11), (256, 4), (384, 14), (512, 8), (768, 12)]  # prompt tokens, steps
_CROWD = 16  # requests
_CROWD_STEPS = 8
_ROOM_FOR_A_CROWD = 2000  # tokens, for each of a usual batch
_SHORT_PROMPT = 16
_SHORT_REPLY = 32
_SYSTEM_PROMPT = 6000
_QUESTION = 40
_LONG_PROMPTS = (3_200, 32_000)
_MIB = 2**20


class Benchmark:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._bench = Workbench(setup, longest_prompt=max(_LONG_PROMPTS))

    def rows(self) -> Iterator[Row]:
        if self._bench.error is not None:
            yield {"scenario": self._setup.options.quantization, "error_of_a_layers_experts": self._bench.error}
        described = describe_engine(self._bench.easel.core)
        yield {"scenario": "engine", "activations": described["activations"], **described["backends"]}
        tuning = described["tuning"] or {}
        for tiles in tuning.get("tiles", ()):
            yield {"scenario": "tiles", **tiles}
        measures = {
            "step": self._steps,
            "prefill": self._prefill,
            "clients": self._clients,
            "load": self._load,
            "prefix": self._prefix,
            "long": self._long,
            "memory": self._memory,
            "causal": self._causal,
            "profile": self._profile,
            "formats": self._formats,
            "http": self._http,
        }
        for name, measure in measures.items():
            if name in self._setup.scenarios:
                yield from measure()

    def _steps(self) -> Iterator[Row]:
        weights = self._bench.weights
        easel = self._bench.easel
        steps = self._setup.steps
        limits = hardware.measure_limits(weights.device, weights.dtype)
        yield {"scenario": "limits", "gb_per_s": limits.bytes_per_second / 1e9, "gflops": limits.flops / 1e9}
        for context, batch in product(self._setup.contexts, (1, BATCH)):
            reached = self._bench.experts_reached(context, batch)  # which also warms this size up
            timed = self._alternate(partial(easel.step_ms, context, steps, batch), context, compare=batch == 1)
            floor = hardware.floor_ms(weights, limits, batch, shapes.CANVAS, context, reached)
            yield {
                "scenario": "step",
                "context": context,
                "batch": batch,
                **timed,
                "experts_reached": reached,
                "floor_ms": floor,
                "tokens_per_s": 1000 * batch * shapes.CANVAS / (_USUAL_STEPS * timed["ms"]),
            }

    def _alternate(self, ours: Callable[[], float], context: int, compare: bool) -> Row:
        """Medians over the rounds. Each round's ratio is of two times that were taken one after the other."""
        our_times = []
        their_times = []
        ratios = []
        for _ in range(self._setup.repeats):
            our_ms = ours()
            our_times.append(our_ms)
            if not compare:
                continue
            their_ms = self._bench.their_step_ms(context)
            if their_ms:
                their_times.append(their_ms)
                ratios.append(their_ms / our_ms)
        row: Row = {"ms": statistics.median(our_times)}
        if not ratios:  # The empty columns keep this row in the same table.
            return row | dict.fromkeys(("transformers_ms", "transformers_in", "speedup", "least_speedup"))
        return row | {
            "transformers_ms": statistics.median(their_times),
            "transformers_in": str(self._bench.transformers.model.dtype).removeprefix("torch."),
            "speedup": statistics.median(ratios),
            "least_speedup": min(ratios),
        }

    def _prefill(self) -> Iterator[Row]:
        for length in self._setup.contexts:
            times = []
            for _ in range(self._setup.repeats):
                self._bench.easel.run([random_job(length, 1)])
                times.append(self._last_prefill().prompt_ms)
            ms = statistics.median(times)
            yield {"scenario": "prefill", "prompt_tokens": length, "ms": ms, "tokens_per_s": 1000 * length / ms}

    def _clients(self) -> Iterator[Row]:
        def tokens_per_s(run: Callable[..., None]) -> float:
            jobs = [random_job(length, steps, shapes.CANVAS) for length, steps in _CLIENTS]
            return len(jobs) * shapes.CANVAS / seconds(partial(run, jobs))

        ours = tokens_per_s(self._bench.easel.run)
        theirs = tokens_per_s(self._bench.transformers.run)
        yield {
            "scenario": "clients",
            "tokens_per_s": ours,
            "transformers_tokens_per_s": theirs,
            "speedup": ours / theirs,
        }

    def _load(self) -> Iterator[Row]:
        """Random weights never converge, so every block takes its limit of steps under both policies."""
        engines = {
            policy: self._bench.new_engine(
                self._bench.weights, _ROOM_FOR_A_CROWD, canvas_policy=policy, max_batch_size=_CROWD
            )
            for policy in ("fixed", "by_load")
        }
        times: dict[str, list[float]] = {policy: [] for policy in engines}
        for _, (policy, easel) in product(range(self._setup.repeats), engines.items()):
            jobs = [random_job(_SHORT_PROMPT, _CROWD_STEPS, _SHORT_REPLY) for _ in range(_CROWD)]
            times[policy].append(seconds(partial(easel.run, jobs)))
        fixed, by_load = map(statistics.median, times.values())
        sizes = {"requests": _CROWD, "tokens": _SHORT_REPLY, "steps": _CROWD_STEPS}
        yield {"scenario": "load", **sizes, "fixed_s": fixed, "by_load_s": by_load, "speedup": fixed / by_load}

    def _prefix(self) -> Iterator[Row]:
        system = random_job(_SYSTEM_PROMPT, 1).tokens
        questions = [random_job(_QUESTION, 1) for _ in range(2)]
        jobs = [replace(job, tokens=system + job.tokens, branch_points=(len(system),)) for job in questions]
        cold, warm = (1000 * seconds(partial(self._bench.easel.run, [job])) for job in jobs)
        reused = self._last_prefill().cached_tokens / len(system)
        yield {"scenario": "prefix", "reused": reused, "cold_ms": cold, "ms": warm, "speedup": cold / warm}

    def _long(self) -> Iterator[Row]:
        for length in _LONG_PROMPTS:
            run = partial(self._bench.easel.run, [random_job(length, 1)])
            peak = hardware.peak_extra_bytes(run, self._bench.weights.device) / _MIB
            yield {
                "scenario": "long",
                "prompt_tokens": length,
                "prefill_ms": self._last_prefill().prompt_ms,
                "peak_mib": peak,
            }

    def _memory(self) -> Iterator[Row]:
        """What a conditioned step takes beyond the weights and the KV cache. Graphs would hide it, so they are off."""
        weights = self._bench.weights
        copies = shapes.PUBLISHED_VOCABULARY // len(weights.embedding)
        if copies != 1:
            weights = replace(
                weights, embedding=weights.embedding.repeat(copies, 1), vocabulary_size=copies * weights.vocabulary_size
            )
        easel = self._bench.new_engine(weights, _QUESTION, cuda_graphs=False)
        for _ in range(BATCH):
            easel.add_cached(random_job(_QUESTION, 2))
        easel.core.step()
        peak = hardware.peak_extra_bytes(easel.core.step, weights.device) / _MIB
        yield {"scenario": "memory", "batch": BATCH, "vocabulary": len(weights.embedding), "peak_mib": peak}

    def _causal(self) -> Iterator[Row]:
        yield from causal.causal_rows(self._bench.easel, self._setup.contexts[0], self._setup.repeats)
        yield from causal.demo_rows()

    def _profile(self) -> Iterator[Row]:
        weights = self._bench.weights
        easel = self._bench.easel
        limits = hardware.measure_limits(weights.device, weights.dtype)
        yield {"scenario": "limits", "gb_per_s": limits.bytes_per_second / 1e9, "gflops": limits.flops / 1e9}
        for context in self._setup.contexts:
            causal_job = random_job(context, 1, max_tokens=2).with_sampling(decoding="causal", draft_sources=())
            for name, job in (("step", random_job(context, 2)), ("causal token", causal_job)):
                rows = profile(easel, job, limits, self._setup.repeats)
                yield from ({"scenario": f"profile of a {name} after {context:,} tokens", **row} for row in rows)

    def _formats(self) -> Iterator[Row]:
        if self._setup.options.quantization:
            print("Leaving out the formats scenario, which starts from bf16.", file=sys.stderr)
            return
        yield from format_rows(self._bench, self._setup)

    def _http(self) -> Iterator[Row]:
        setup = self._setup
        model = self._bench.model
        context = self._setup.contexts[0]
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            blank.save_tokenizer(Path(folder), size=model.config.text_config.vocab_size)
            del model
            alone = torch.device(setup.options.device).type == "cuda" and setup.shape == "full"
            if alone:  # The card cannot hold the server's copy too.
                del self._bench
                hardware.free_memory()
            with local_server(folder, **vars(setup.options)) as (url, _):
                ours = partial(OverHttp(url).step_ms, context, setup.steps)
                yield {"scenario": "http", "context": context, **self._alternate(ours, context, compare=not alone)}

    def _last_prefill(self) -> Prefill:
        block = self._bench.easel.updates[-1]
        assert isinstance(block, Block) and block.prefill
        return block.prefill
