"""Ask a SearXNG server, through its JSON API."""

import asyncio
import json
import logging
from collections.abc import Sequence
from typing import Any

import httpx

from serve_app.conversation import WebSearch
from serve_app.events import Searched, Source
from serve_app.generation.fetching import TooLarge, new_client, read_at_most
from serve_app.unicode import well_formed

logger = logging.getLogger(__name__)

_MAX_SOURCES = 8
_MAX_ANSWER_BYTES = 4 * 2**20
_MAX_TEXT = 600
_MAX_URL = 2048


class Searxng:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url.rstrip("/").removesuffix("/search") + "/search"
        self._timeout_s = timeout_s

    async def search(self, query: str, wishes: WebSearch) -> Searched:
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                new_client() as client,
                client.stream("GET", self._url, params={"q": query, "format": "json"}) as response,
            ):
                results = list(json.loads(await read_at_most(response, _MAX_ANSWER_BYTES))["results"])
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, TooLarge, ValueError, LookupError, TypeError) as error:
            # Not the error's own text, which holds the query. SearXNG answers 403 if its JSON format is off.
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else ""
            logger.warning("A search failed: %s %s", type(error).__name__, status)
            return Searched(query, [], "unavailable")
        sources = [source for source in map(_source, results) if source and _is_wanted(source.url, wishes)]
        return Searched(query, sources[:_MAX_SOURCES])


def _source(result: Any) -> Source | None:
    url = result.get("url") if isinstance(result, dict) else None
    if not isinstance(url, str) or not url.startswith(("http://", "https://")) or len(url) > _MAX_URL:
        return None
    title, snippet = (well_formed(str(result.get(key) or ""))[:_MAX_TEXT] for key in ("title", "content"))
    return Source(well_formed(url), title or well_formed(url), snippet)


def _is_wanted(url: str, wishes: WebSearch) -> bool:
    allowed = not wishes.allowed_domains or _is_within(url, wishes.allowed_domains)
    return allowed and not _is_within(url, wishes.blocked_domains)


def _is_within(url: str, domains: Sequence[str]) -> bool:
    """A domain covers its subdomains, and may name a path."""
    authority, _, path = url.lower().partition("://")[2].partition("/")
    host = authority.rpartition("@")[2].partition(":")[0]
    places = [domain.lower().rpartition("://")[2].partition("/") for domain in domains]
    return any(f".{host}".endswith(f".{name}") and path.startswith(prefix) for name, _, prefix in places)
