"""What the scheduler knows of a job."""

from serve_app.blocks import Job
from serve_app.engine.model.kv_cache import KVCache, Snapshot
from serve_app.engine.scheduling.prefix_cache import Key, prefix_keys


class Request:
    def __init__(self, job: Job, tokens: list[int]) -> None:
        self.job, self.tokens = job, tokens
        self.capacity = len(job.tokens) + job.max_tokens
        self.branch_keys: list[Key] = list(prefix_keys(job, job.branch_points))
        self.cache: KVCache | None = None
        self.encoded = 0  # how many of its tokens the cache has read
        self.snapshot: Snapshot | None = None  # its latest, whether found in the prefix cache or made here

    @property
    def unencoded(self) -> int:
        return len(self.tokens) - self.encoded

    @property
    def prefilling(self) -> bool:
        return self.encoded < len(self.job.tokens)

    def start_from(self, snapshot: Snapshot | None) -> None:
        self.cache, self.snapshot = None, snapshot
        self.encoded = snapshot.length if snapshot else 0

    def release(self) -> None:
        """Free its memory. If it runs again, it reads its tokens again and goes on with the same canvas."""
        self.start_from(None)
