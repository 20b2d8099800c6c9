"""Ask a SearXNG server, through its JSON API."""

import asyncio
import json
import logging
import posixpath
import re
from typing import Any, TypeGuard

import httpx

from serve_app.conversation import WebSearch
from serve_app.events import Searched, WebSource
from serve_app.generation.fetching import TooLarge, new_client, read_at_most
from serve_app.utils.unicode import well_formed

logger = logging.getLogger(__name__)

_MAX_SOURCES = 8
_MAX_ANSWER_BYTES = 4 * 2**20
_MAX_TEXT = 600
_MAX_URL = 2048
# SearXNG's limiter refuses a client that accepts no compression or names no language. With "*" it searches in all.
_HEADERS = {"accept-encoding": "gzip", "accept-language": "*"}
_FAILURES = (httpx.HTTPError, httpx.InvalidURL, TimeoutError, TooLarge, ValueError, LookupError, TypeError)


class Searxng:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url.rstrip("/").removesuffix("/search") + "/search"
        self._timeout_s = timeout_s

    async def search(self, query: str, wishes: WebSearch) -> Searched:
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                new_client() as client,
                client.stream("GET", self._url, params={"q": query, "format": "json"}, headers=_HEADERS) as response,
            ):
                answer = json.loads(await read_at_most(response, _MAX_ANSWER_BYTES))
                results = list(answer["results"])
                # An infobox is about the very thing that was asked for, and Wikipedia's hit comes in no other form.
                results = [*map(_as_result, answer.get("infoboxes") or ()), *results]
        except _FAILURES as error:
            # Not the error's own text, which holds the query. SearXNG answers 403 if its JSON format is off.
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else ""
            logger.warning("A search failed: %s %s", type(error).__name__, status)
            return Searched(query, [], "unavailable")
        found = [source for source in map(_source, results) if source]
        if not found and answer.get("unresponsive_engines"):
            logger.warning("A search found nothing, and some of SearXNG's engines did not answer.")
            return Searched(query, [], "unavailable")
        by_url: dict[str, WebSource] = {}
        for source in found:
            if _is_wanted(source.url, wishes):
                by_url.setdefault(source.url, source)
        return Searched(query, list(by_url.values())[:_MAX_SOURCES])


def _as_result(infobox: Any) -> dict[str, Any]:
    """Its `id` is the address of its page, if it has one. Otherwise its first link stands for it."""
    if not isinstance(infobox, dict):
        return {}
    links = [link.get("url") for link in infobox.get("urls") or () if isinstance(link, dict)]
    url = next(filter(_is_page, [infobox.get("id"), *links]), None)
    return {"url": url, "title": infobox.get("infobox"), "content": infobox.get("content")}


def _is_page(url: Any) -> TypeGuard[str]:
    return isinstance(url, str) and url.startswith(("http://", "https://")) and len(url) <= _MAX_URL


def _source(result: Any) -> WebSource | None:
    url = result.get("url") if isinstance(result, dict) else None
    if not _is_page(url):
        return None
    title, snippet = (well_formed(str(result.get(key) or ""))[:_MAX_TEXT] for key in ("title", "content"))
    return WebSource(well_formed(url), title or well_formed(url), snippet)


def _is_wanted(url: str, wishes: WebSearch) -> bool:
    if not (wishes.allowed_domains or wishes.blocked_domains):
        return True
    place = _place(url)
    if place is None or any(_covers(domain, *place) for domain in wishes.blocked_domains):
        return False
    return not wishes.allowed_domains or any(_covers(domain, *place) for domain in wishes.allowed_domains)


def _covers(domain: str, host: str, path: str) -> bool:
    """A domain covers its subdomains, and may name a path."""
    place = _place("https://" + domain.strip().rpartition("://")[2].removeprefix("*").removeprefix("."))
    return place is not None and f".{host}".endswith(f".{place[0]}") and path.startswith(place[1])


def _place(url: str) -> tuple[str, str] | None:
    """The host and the path, each in one spelling. None if a browser might read another host from it than we do."""
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, ValueError):
        return None
    host = parsed.raw_host.decode().rstrip(".")
    if "\\" in url or not re.fullmatch(r"[\w.:-]+", host):
        return None
    return host, posixpath.normpath("/" + parsed.path.lower().lstrip("/")).rstrip("/") + "/"
