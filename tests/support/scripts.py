"""Model outputs chosen by the test, in place of an engine."""

import asyncio
from collections import deque

from serve_app.gemma.vocabulary import Control
from serve_app.jobs import Accepted, Block, CanvasDraft, Prefill, TokenScore

Q = '<|"|>'


def call(name, arguments=""):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>"


def calling(name, arguments=""):
    return call(name, arguments) + "<|tool_response>"


class ScriptedBackend:
    """Each job takes the next script: raw text, or a list of texts, exceptions to raise and events to wait for."""

    def __init__(self, vocabulary, block_size=5):
        self.jobs = []
        self.sessions = []
        self.open_jobs = 0
        self.cached_tokens = 0
        self.block_size = block_size
        self._vocabulary = vocabulary
        self._scripts = deque()
        self._stops = {vocabulary.id(Control.END_TURN), vocabulary.id(Control.RESULT), *vocabulary.encode_raw("<eos>")}

    def say(self, *scripts):
        self._scripts += scripts

    @property
    def prompt(self):
        return self._vocabulary.spell(self.jobs[-1].tokens)

    async def __call__(self, job, session):
        self.jobs.append(job)
        self.sessions.append(session)
        unscripted = "7" * job.max_tokens if job.constraint and job.max_tokens < 999 else "Fine.<turn|>"
        script = self._scripts.popleft() if self._scripts else unscripted
        if isinstance(script, Exception):
            raise script
        self.open_jobs += 1
        try:
            yield Accepted()
            if job.branches:
                scores = [TokenScore(-0.5, [(label, -5.0) for label in branch.labels]) for branch in job.branches]
                yield Block([0] * len(scores), 1, True, finish="length", scores=scores)
                return
            async for update in self._play([script] if isinstance(script, str) else script, job):
                yield update
        finally:
            self.open_jobs -= 1

    async def _play(self, steps, job):
        room = job.max_tokens
        prefill = Prefill(self.cached_tokens, 1.0, 2.0)
        for step in steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, asyncio.Event):
                await step.wait()
                continue
            tokens = self._vocabulary.encode_raw(step)
            for start in range(0, len(tokens), self.block_size):
                block = tokens[start : start + self.block_size][:room]
                block = block[: next((at + 1 for at, token in enumerate(block) if token in self._stops), None)]
                room -= len(block)
                finish = "stop" if block and block[-1] in self._stops else None if room else "length"
                if job.sampling.include_drafts:
                    yield CanvasDraft(1, block, [0.5] * len(block), [True] * len(block))
                scores = (
                    None
                    if job.sampling.top_logprobs is None
                    else [TokenScore(-0.5, [(t, -0.5)][: job.sampling.top_logprobs]) for t in block]
                )
                yield Block(block, 2, True, 10.0, finish, prefill, scores=scores)
                if finish:
                    return
                prefill = None
                await asyncio.sleep(0)
        raise AssertionError("the script ended before the reply did")
