"""A request's line in the log."""

import json
import logging
import time
from collections.abc import Iterable
from urllib.parse import quote

from serve_app.api.http.context import RequestContext
from serve_app.events import GenerationStats

logger = logging.getLogger(__name__)

_MENDS = ("repairs", "endings", "retries", "resumes")
_TIMINGS = ("prompt_n", "cache_n", "predicted_n", "blocks", "steps", "queue_ms", *_MENDS)
_MAX_PATH_LENGTH = 200
_MAX_REASON_LENGTH = 300


def log_request(context: RequestContext) -> None:
    """The path and the reason hold the client's text, so they are cut and escaped."""
    request = context.request
    elapsed_ms = 1000 * (time.monotonic() - context.started)
    path = quote(request.scope["path"][:_MAX_PATH_LENGTH], safe="/:", errors="replace")
    ending = f"{context.status or '-'} {context.outcome} {elapsed_ms:.0f}ms"
    details = "".join(f" {name}={value}" for name, value in _details(context).items() if value)
    logger.info("id=%s %s %s %s%s", context.id, request.method, path, ending, details)


def _details(context: RequestContext) -> dict[str, object]:
    key_name = context.identity.name
    if " " in key_name:
        key_name = json.dumps(key_name)
    details: dict[str, object] = {"key": key_name, "reply": context.reply_id}
    if context.adapter:
        details["adapter"] = json.dumps(context.adapter.key)
    if context.choice_stats:
        details |= _generation_details(context.choice_stats)
    if context.failure:
        details["reason"] = json.dumps(context.failure.message[:_MAX_REASON_LENGTH])
    return details


def _generation_details(choice_stats: list[GenerationStats]) -> dict[str, object]:
    replicas = [replica for stats in choice_stats for replica in stats.replicas]
    finish_reasons = [stats.finish_reason for stats in choice_stats if stats.finish_reason]
    details: dict[str, object] = {"replica": _each_once(replicas), "finish": _each_once(finish_reasons)}
    timings = GenerationStats.of_choices(choice_stats).timings
    for name in _TIMINGS:
        details[name] = round(timings[name])
    return details


def _each_once(words: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(words))
