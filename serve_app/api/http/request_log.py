"""A request's line in the log."""

import json
import logging
import time
from urllib.parse import quote

from serve_app.api.http.context import Exchange
from serve_app.events import Tally

logger = logging.getLogger(__name__)

_MENDS = ("repairs", "endings", "retries", "resumes")
_TIMINGS = ("prompt_n", "cache_n", "predicted_n", "blocks", "steps", "queue_ms", *_MENDS)


def log_request(exchange: Exchange) -> None:
    """The path and the reason hold the client's text, so they are cut and escaped."""
    request, elapsed = exchange.request, 1000 * (time.monotonic() - exchange.started)
    path = quote(request.scope["path"][:200], safe="/:", errors="replace")
    ending = f"{exchange.status or '-'} {exchange.outcome} {elapsed:.0f}ms"
    details = "".join(f" {name}={value}" for name, value in _details(exchange).items() if value)
    logger.info("id=%s %s %s %s%s", exchange.id, request.method, path, ending, details)


def _details(exchange: Exchange) -> dict[str, object]:
    name, tallies = exchange.identity.name, exchange.tallies
    timings = Tally.of_choices(tallies).timings if tallies else {}
    return {
        "key": json.dumps(name) if " " in name else name,
        "reply": exchange.reply_id,
        "replica": ",".join(dict.fromkeys(replica for tally in tallies for replica in tally.replicas)),
        "finish": ",".join(dict.fromkeys(tally.finish_reason for tally in tallies if tally.finish_reason)),
        **{name: round(timings.get(name, 0)) for name in _TIMINGS},
        "reason": exchange.failure and json.dumps(exchange.failure.message[:300]),
    }
