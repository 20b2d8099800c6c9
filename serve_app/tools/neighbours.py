"""How long a costly request makes a server's other clients wait. The demo serves, since the cost is the ingress's."""

import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.error import HTTPError

from serve_app.checkpoints.checkpoint import DEMO_MODEL
from serve_app.tools.client import get, post_encoded
from serve_app.tools.local_server import local_server
from serve_app.tools.report import Row

PROMPT_TOKENS = 30_000
_PROBE_INTERVAL_S = 0.005
_READ_BYTES = 2**20
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"


def neighbour_rows(repeats: int) -> Iterator[Row]:
    with local_server(DEMO_MODEL) as (url, _):
        for name, (path, body) in _costly_requests().items():
            encoded = json.dumps(body).encode()
            rounds = [_probed(url, path, encoded) for _ in range(repeats)]
            statuses, seconds, waits = zip(*rounds, strict=True)
            yield {
                "scenario": "neighbours",
                "request": name.ljust(28),
                "status": statuses[0],
                "seconds": statistics.median(seconds),
                "longest_wait_ms": 1000 * statistics.median(waits),
            }


def _costly_requests() -> dict[str, tuple[str, dict[str, Any]]]:
    scored = {"prompt": [40 + index % 200 for index in range(PROMPT_TOKENS)], "max_tokens": 0}
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    tools = [{"type": "function", "function": {"name": f"f{index}"}} for index in range(100_000)]
    constants = [{"const": f"c{index}", "title": f"C{index}"} for index in range(1_200)]
    return {
        "an ordinary one": (_CHAT, chat),
        "prompt_logprobs: 20": (_COMPLETIONS, scored | {"prompt_logprobs": 20}),
        "the same, streamed": (_COMPLETIONS, scored | {"prompt_logprobs": 20, "stream": True}),
        "echo with logprobs: 20": (_COMPLETIONS, scored | {"echo": True, "logprobs": 20}),
        "500,000 bad token ids": (_COMPLETIONS, {"prompt": [-100] * 500_000}),
        "100,000 tools": (_CHAT, chat | {"tools": tools}),
        "a oneOf of 1,200 constants": (_COMPLETIONS, {"prompt": "a", "guided_json": {"oneOf": constants}}),
    }


def _probed(url: str, path: str, body: bytes) -> tuple[int, float, float]:
    """The request's status and seconds, and the slowest answer to the health checks that ran beside it."""
    waits = [0.0]
    started = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(_status_of, url + path, body)
        while not status.done():
            asked = time.perf_counter()
            get(f"{url}/health")
            waits.append(time.perf_counter() - asked)
            time.sleep(_PROBE_INTERVAL_S)
    return status.result(), time.perf_counter() - started, max(waits)


def _status_of(url: str, body: bytes) -> int:
    try:
        with post_encoded(url, body) as response:
            while response.read(_READ_BYTES):
                pass
            return response.status
    except HTTPError as refusal:
        return refusal.code
