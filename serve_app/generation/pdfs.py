"""Turn a PDF into what the model can read: each page's text, and an image of the page where text is not enough."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
from collections import OrderedDict, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve_app.conversation import Image, Text
from serve_app.gemma.prompt.images import PUBLISHED_SETTINGS
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.utils import thread_pool
from serve_app.utils.unicode import well_formed

_WORKER = [sys.executable, "-P", str(Path(__file__).with_name("pdf_worker.py"))]
_WORKERS = min(max(os.cpu_count() or 1, 2), 8)  # for one API key
_TIMEOUT_S = 600  # The worker limits its own CPU time, which does not depend on the machine's load.
_CACHE_BYTES = 2**29
_LEAST_BYTES = 2**12  # that an entry of the cache counts as
_HOPELESS_CHARACTERS = 16  # for each token of the context
_TOO_SLOW = "is damaged or too complex: reading it took too long"
_INTERRUPTED = "could not be read just now: the program that reads it was stopped. Send it again"
_Key = tuple[str, bytes]  # an owner and a file's digest. A shared entry would tell one key what another has sent.


@dataclass(frozen=True)
class Reading:
    parts: tuple[Text | Image, ...] = ()
    problem: str | None = None  # It goes on from "The PDF".

    @property
    def size(self) -> int:
        return _LEAST_BYTES + sum(len(part.text if isinstance(part, Text) else part.url) for part in self.parts)


class PdfReader:
    """Every turn brings the earlier files again, so it remembers what it has read, and what it could not."""

    def __init__(self, vocabulary: Vocabulary, processor_settings: dict[str, Any], context_length: int) -> None:
        settings = PUBLISHED_SETTINGS | processor_settings
        self._vocabulary = vocabulary
        self._context_length = context_length
        self._image_tokens = settings["max_soft_tokens"]
        self._pixels = self._image_tokens * (settings["patch_size"] * settings["pooling_kernel_size"]) ** 2
        self._threads = ThreadPoolExecutor(2 * _WORKERS, thread_name_prefix="pdf")
        self._places: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_WORKERS))
        self._pending: dict[_Key, asyncio.Future[Reading]] = {}
        self._readings: OrderedDict[_Key, Reading] = OrderedDict()
        self._cached_bytes = 0

    async def read(self, data: bytes, owner: str) -> Reading:
        key = owner, await thread_pool.run(lambda: hashlib.sha256(data).digest())
        if not self._knows(key):
            await self._start(key, data)
        if key in self._readings:
            self._readings.move_to_end(key)
            return self._readings[key]
        return await asyncio.shield(self._pending[key])  # A client that gives up will soon ask again.

    def _knows(self, key: _Key) -> bool:
        return key in self._readings or key in self._pending

    async def _start(self, key: _Key, data: bytes) -> None:
        """One owner gets half of the workers. A file whose client leaves while it waits for one is never read."""
        owner, _ = key
        places = self._places[owner]
        await places.acquire()
        if self._knows(key):
            places.release()
            return
        self._pending[key] = asyncio.ensure_future(self._read_anew(key, data))
        self._pending[key].add_done_callback(lambda _: places.release())

    async def _read_anew(self, key: _Key, data: bytes) -> Reading:
        try:
            reading = await asyncio.get_running_loop().run_in_executor(self._threads, self._in_a_worker, data)
        finally:
            del self._pending[key]
        if reading.problem == _INTERRUPTED:
            return reading
        self._readings[key] = reading
        self._cached_bytes += reading.size
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._readings.popitem(last=False)[1].size
        return reading

    def _in_a_worker(self, data: bytes) -> Reading:
        most_images = self._context_length // self._image_tokens
        limits = self._pixels, most_images, _HOPELESS_CHARACTERS * self._context_length
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy would reserve memory for every core.
        command = [*_WORKER, *map(str, limits)]
        try:
            done = subprocess.run(command, input=data, capture_output=True, timeout=_TIMEOUT_S, env=environment)
        except subprocess.TimeoutExpired:
            return Reading(problem=_TOO_SLOW)
        if done.returncode == -signal.SIGXCPU:
            return Reading(problem=_TOO_SLOW)
        if -done.returncode in (signal.SIGKILL, signal.SIGTERM):  # as when the machine is short of memory
            return Reading(problem=_INTERRUPTED)
        if done.returncode < 0:
            return Reading(problem="is damaged or too complex: it crashed the program that reads it")
        if done.returncode:
            raise RuntimeError(f"the PDF worker failed: {done.stderr.decode(errors='replace')}")
        answer = json.loads(done.stdout)
        if "problem" in answer:
            return Reading(problem=answer["problem"])
        return self._fitting(_as_parts(answer["pages"]))

    def _fitting(self, parts: list[Text | Image]) -> Reading:
        """One that could never fit counts as unreadable, or no later turn of its conversation would fit either."""
        texts = [part.text for part in parts if isinstance(part, Text)]
        tokens = len(self._vocabulary.encode(texts)) + self._image_tokens * (len(parts) - len(texts))
        if tokens >= self._context_length:
            sizes = f"it has about {tokens:,} tokens, and the context holds {self._context_length:,}"
            return Reading(problem=f"is too long for the model's context: {sizes}")
        return Reading(tuple(parts))


def _as_parts(pages: list[dict[str, str]]) -> list[Text | Image]:
    parts: list[Text | Image] = []
    for number, page in enumerate(pages, 1):
        note = ", also shown as an image" if page["image"] else ""
        parts.append(Text(f"[Page {number} of {len(pages)}{note}]\n{well_formed(page['text'])}".rstrip()))
        if page["image"]:
            parts.append(Image(page["image"]))
    return parts
