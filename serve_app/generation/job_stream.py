"""Run one job to its end, on as many replicas as that takes."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from serve_app.errors import KilledReplicas, ReplicaClosed, ReplicaLost, Unavailable
from serve_app.events import GenerationStats
from serve_app.jobs import Accepted, Block, Job, Update
from serve_app.settings.schema import Settings
from serve_app.utils.mailbox import Mailbox

logger = logging.getLogger(__name__)

# Jobs with the same session name should go to the same replica.
Backend = Callable[[Job, str], AsyncGenerator[Update, None]]
_RETRY_PAUSE_S = 0.25


def continued(job: Job, tokens: list[int]) -> Job:
    """The job that is left once `tokens` are written."""
    return replace(
        job.with_sampling(prompt_logprobs=None),
        tokens=job.tokens + tokens,
        max_tokens=job.max_tokens - len(tokens),
        produced=job.produced + len(tokens),
        first_canvas_length=None,
    )


class JobStream:
    """Reads the backend as fast as it sends, whatever the client's pace, since a Ray stream has no flow control."""

    def __init__(self, backend: Backend, job: Job, session: str, settings: Settings, stats: GenerationStats) -> None:
        self._backend = backend
        self._job = job
        self._session = session
        self._settings = settings
        self._stats = stats
        self._mailbox = Mailbox()
        self._has_queued = False
        self._reader = asyncio.create_task(self._read())

    async def next(self, within_s: float | None) -> Update | None:
        try:
            async with asyncio.timeout(within_s):
                return await self._mailbox.get()
        except TimeoutError:
            return None

    def close(self) -> None:
        self._reader.cancel()

    async def _read(self) -> None:
        try:
            async with asyncio.timeout(self._settings.replica_wait_s) as patience:
                while not await self._attempt(patience):  # noqa: ASYNC110 (nothing signals a new replica)
                    await asyncio.sleep(_RETRY_PAUSE_S)
        except TimeoutError:
            self._mailbox.put(Unavailable(f"No model replica was free within {self._settings.replica_wait_s:g} s."))
        except Exception as error:
            self._mailbox.put(error)

    async def _attempt(self, patience: asyncio.Timeout) -> bool:
        """Blocks are final and seeded by their position, so another replica goes on as this one would have."""
        job = replace(self._job, is_admitted=self._has_queued or bool(self._stats.replicas))
        self._has_queued = True
        try:
            async with aclosing(self._backend(job, self._session)) as updates:
                async for update in updates:
                    self._mailbox.put(update)
                    if isinstance(update, Accepted):
                        self._stats.replicas.append(update.replica)
                        patience.reschedule(None)
                    elif isinstance(update, Block):
                        if update.finish:
                            return True
                        self._job = continued(self._job, update.tokens)
        except ReplicaClosed:
            return False
        except ReplicaLost as error:
            logger.warning("id=%s lost its replica: %s", job.request_id, error)
        if self._stats.resumes >= self._settings.max_resumes:
            raise KilledReplicas(
                f"The request lost {self._stats.resumes + 1} model replicas in turn, and was given up."
            )
        self._stats.resumes += 1
        patience.reschedule(asyncio.get_running_loop().time() + self._settings.replica_wait_s)
        return False
