"""Run a job's branches as jobs of their own, which share the pages of its prompt and are read side by side."""

from dataclasses import replace
from functools import partial

from serve_app.engine.sequence import Deliver
from serve_app.errors import RequestError
from serve_app.jobs import Block, Branch, Job, Update


def split(job: Job, deliver: Deliver) -> list[tuple[Job, Deliver]]:
    if not job.branches:
        return [(job, deliver)]
    shared = replace(job, branches=(), branch_points=(len(job.tokens),))
    # The branches wait for the trunk to leave the prompt in the prefix cache, and so all start in the same pass.
    # It has one token more because a causal job always encodes its last, even if the whole prompt is cached.
    trunk = replace(shared, tokens=[*job.tokens, job.tokens[-1]], max_tokens=0).with_sampling(decoding="causal")
    jobs = [trunk, *(_job_of(branch, shared) for branch in job.branches)]
    blocks: dict[int, Block] = {}

    def gather(index: int, update: Update | RequestError) -> None:
        if isinstance(update, RequestError):
            deliver(update)
        elif isinstance(update, Block):
            blocks[index] = update
            if len(blocks) == len(jobs):
                deliver(_as_one([blocks[index] for index in range(len(jobs))]))

    return [(each, partial(gather, index)) for index, each in enumerate(jobs)]


def _job_of(branch: Branch, shared: Job) -> Job:
    job = replace(shared, tokens=shared.tokens + branch.tokens, images=shared.images + branch.images, max_tokens=1)
    return job.with_sampling(
        canvas_length=len(branch.canvas.tokens),
        step_cap=1,
        seed_canvas=branch.canvas,
        read_only=True,
        top_logprobs=0,
        logprob_token_ids=branch.labels,
    )


def _as_one(blocks: list[Block]) -> Block:
    trunk, *branches = blocks
    return Block(
        [each.tokens[0] for each in branches],
        steps=len(branches),
        converged=True,
        elapsed_ms=max(each.elapsed_ms for each in branches),
        finish="length",
        prefill=trunk.prefill,
        scores=[score for each in branches for score in each.scores or ()],
    )
