"""A request's line in the log."""

import json
import logging
import time
from urllib.parse import quote

from serve_app.api.http.context import RequestContext
from serve_app.events import GenerationStats

logger = logging.getLogger(__name__)

_MENDS = ("repairs", "endings", "retries", "resumes")
_TIMINGS = ("prompt_n", "cache_n", "predicted_n", "blocks", "steps", "queue_ms", *_MENDS)


def log_request(context: RequestContext) -> None:
    """The path and the reason hold the client's text, so they are cut and escaped."""
    request = context.request
    elapsed = 1000 * (time.monotonic() - context.started)
    path = quote(request.scope["path"][:200], safe="/:", errors="replace")
    ending = f"{context.status or '-'} {context.outcome} {elapsed:.0f}ms"
    details = "".join(f" {name}={value}" for name, value in _details(context).items() if value)
    logger.info("id=%s %s %s %s%s", context.id, request.method, path, ending, details)


def _details(context: RequestContext) -> dict[str, object]:
    name = context.identity.name
    choice_stats = context.choice_stats
    timings = GenerationStats.of_choices(choice_stats).timings if choice_stats else {}
    return {
        "key": json.dumps(name) if " " in name else name,
        "reply": context.reply_id,
        "replica": ",".join(dict.fromkeys(replica for stats in choice_stats for replica in stats.replicas)),
        "finish": ",".join(dict.fromkeys(stats.finish_reason for stats in choice_stats if stats.finish_reason)),
        **{name: round(timings.get(name, 0)) for name in _TIMINGS},
        "reason": context.failure and json.dumps(context.failure.message[:300]),
    }
