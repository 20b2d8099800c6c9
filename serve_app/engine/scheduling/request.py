"""What the scheduler knows of a job."""

import hashlib
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from serve_app.engine.scheduling.page_table import PageTable
from serve_app.jobs import Job, PlacedImage
from serve_app.utils.fairness import Member

PrefixKey = tuple[int, bytes]  # a prefix's length and digest


class Request(Member):
    def __init__(self, job: Job) -> None:
        super().__init__(job.owner, job.request_id or None, job.user, job.priority)
        self.id = job.request_id  # for the log
        self._client_salt = job.sampling.cache_salt
        self.images = job.images
        self.adapter = job.adapter
        # Its decoder sets these four.
        self.tokens = array("i", job.tokens)  # the prompt, and the reply as far as it is final
        self.lookahead = 0  # positions after the tokens that its next step uses as scratch: a canvas's width
        self.draft_length = 0  # tokens that it would like its next pass to check, if there are pages for them
        self.ready = True  # False while its decoder works on another thread

        # While its prompt is being scored, the first row that is still wanted. No cached prefix may pass it.
        self.wanted_row: int | None = None
        self.branch_keys = list(self.prefix_keys(_usable_branch_points(job)))
        self.longest_draft = sys.maxsize  # until a pass runs out of memory
        self.progress_key: PrefixKey | None = None  # of what it left in the prefix cache when it was preempted
        self.encoded = 0  # how many of its tokens are in the cache
        self.checked = 0  # how many after those its last pass has cached as a draft
        self.prefill_end = 0  # how many it had when it was last admitted
        self.last_pass = 0  # the number of the latest that it was in
        self.tables: list[PageTable] = []
        self.borrowed: dict[int, int] = {}  # by table, a page of its cached prefix that it has still to copy

    @property
    def unencoded(self) -> int:
        return len(self.tokens) - self.encoded

    @property
    def prefilling(self) -> bool:
        return self.encoded < self.prefill_end

    def image_around(self, position: int) -> PlacedImage | None:
        """An image's tokens see each other, so a chunk must not end inside one."""
        return next((image for image in self.images if image.start < position < image.end), None)

    def prefix_keys(self, lengths: Iterable[int]) -> Iterator[PrefixKey]:
        """In rising order, for the lengths that its tokens reach, in one pass over them."""
        # An adapter changes the keys and values, so each version's prefixes are its own.
        sharers = repr((self.owner, self._client_salt, self.adapter)).encode()
        digest = hashlib.sha256(hashlib.sha256(sharers).digest())
        done = 0
        for length in sorted({length for length in lengths if 0 < length <= len(self.tokens)}):
            digest.update(self.tokens[done:length])
            done = length
            # Images all have the same placeholder token, so their content counts too.
            images = b"".join(placed.image.digest for placed in self.images if placed.start < length)
            yield length, hashlib.sha256(digest.digest() + images).digest()


def _usable_branch_points(job: Job) -> Iterator[int]:
    """A causal pass predicts from its last token, so that one cannot come from the cache."""
    for point in job.branch_points:
        if job.sampling.decoding == "causal" and point == len(job.tokens):
            yield point - 1
        else:
            yield point


@contextmanager
def sitting_out(requests: Sequence[Request]) -> Iterator[None]:
    """Schedule a pass without them, since their next steps depend on one that is still running."""
    for request in requests:
        request.ready = False
    try:
        yield
    finally:
        for request in requests:
            request.ready = True


@contextmanager
def awaiting_a_token(requests: Sequence[Request]) -> Iterator[None]:
    """Schedule them as if they had the token that a running pass is drawing. The device fills its value in."""
    for request in requests:
        request.tokens.append(0)
    try:
        yield
    finally:
        for request in requests:
            request.tokens.pop()
