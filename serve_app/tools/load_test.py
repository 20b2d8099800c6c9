"""Load-test any OpenAI-compatible server, from the client's side alone."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

from serve_app.tools.client import events, get, post

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_WORDS = "tide harbour ferry lamp rope gull chart anchor fog signal pier crew engine cargo north wind".split()  # noqa: SIM905


@dataclass(frozen=True)
class Traffic:
    url: str
    api_key: str | None
    model: str | None
    clients: int
    requests: int
    prompt_words: int
    max_tokens: int
    extra: dict[str, Any]


@dataclass(frozen=True)
class _Reply:
    first_s: float
    whole_s: float
    tokens: int


def load_test(traffic: Traffic) -> dict[str, Any]:
    base = traffic.url.rstrip("/").removesuffix("/v1") + "/v1"
    model = traffic.model or get(f"{base}/models", traffic.api_key)["data"][0]["id"]
    started = time.perf_counter()
    with ThreadPoolExecutor(traffic.clients) as pool:
        outcomes = list(pool.map(lambda _: _ask(base, model, traffic), range(traffic.requests)))
    elapsed = time.perf_counter() - started
    replies = [outcome for outcome in outcomes if isinstance(outcome, _Reply)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    row: dict[str, Any] = {"scenario": "load", "model": model, "clients": traffic.clients, "failed": len(failures)}
    if replies:
        firsts = sorted(1000 * reply.first_s for reply in replies)
        row["tokens_per_s"] = sum(reply.tokens for reply in replies) / elapsed
        row["tokens_per_s_a_client"] = statistics.median(reply.tokens / reply.whole_s for reply in replies)
        row |= {"first_text_ms": statistics.median(firsts), "first_text_p95_ms": firsts[int(0.95 * len(firsts))]}
    if failures:
        row["first_failure"] = failures[0]
    return row


def _ask(base: str, model: str, traffic: Traffic) -> _Reply | str:
    """A failure comes back as its description."""
    prompt = f"{' '.join(random.choices(_WORDS, k=traffic.prompt_words))}\nWrite a long story with those words."
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": traffic.max_tokens}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | traffic.extra
    started = time.perf_counter()
    first = None
    usage = None
    try:
        for chunk in events(post(f"{base}/chat/completions", body, traffic.api_key)):
            if "error" in chunk:
                return str(chunk["error"])
            if first is None and _has_text(chunk):
                first = time.perf_counter() - started
            usage = chunk.get("usage") or usage
    except (OSError, HTTPException, ValueError) as error:
        return str(error)
    whole = time.perf_counter() - started
    if not usage:
        return "the stream had no usage"
    return _Reply(first or whole, whole, usage["completion_tokens"])


def _has_text(chunk: dict[str, Any]) -> bool:
    for choice in chunk.get("choices", []):
        delta = choice.get("delta", {})
        if any(delta.get(field) for field in _TEXT_FIELDS):
            return True
    return False
