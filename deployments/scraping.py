"""Gather one application's metrics from every node's Ray agent, as one page for Prometheus."""

import asyncio
import logging
from collections.abc import Iterable

import httpx
import ray
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from deployments import ray_internals
from serve_app.api.auth.keys import Identity
from serve_app.errors import Unavailable

logger = logging.getLogger(__name__)

OTHER_KEYS = "(others)"
_TIMEOUT_S = 5


async def scrape(application: str, caller: Identity) -> bytes:
    """A node that does not answer is left out, since the others' metrics matter most just then."""
    nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
    urls = [httpx.URL(scheme="http", host=node["NodeManagerAddress"], port=node["MetricsExportPort"]) for node in nodes]
    headers = ray_internals.token_headers()
    # Plain HTTP inside the cluster: no proxy, and no certificates to load.
    async with httpx.AsyncClient(headers=headers, timeout=_TIMEOUT_S, trust_env=False, verify=False) as client:
        answers = await asyncio.gather(*(_page(client, url) for url in urls))
    pages = [page for page in answers if page is not None]
    if not pages:
        raise Unavailable("No node's metrics agent has answered. The server's log says why.")
    return await asyncio.to_thread(generate_latest, Merged(pages, application, caller))


async def _page(client: httpx.AsyncClient, url: httpx.URL) -> str | None:
    try:
        response = await client.get(url.join("/metrics"))
        return response.raise_for_status().text
    except httpx.HTTPError as error:
        logger.warning("The metrics at %s cannot be read: %s", url, type(error).__name__)
        return None


class Merged(Collector):
    def __init__(self, pages: Iterable[str], application: str, caller: Identity) -> None:
        self._pages = pages
        self._application = application
        self._caller = caller

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for page in self._pages:
            # Most of a page is about Ray itself, and parsing is slow.
            lines = (line for line in page.splitlines() if line.startswith("#") or "application=" in line)
            for family in text_string_to_metric_families("\n".join(lines)):
                samples = [each for each in family.samples if each.labels.get("application") == self._application]
                if samples:
                    empty = Metric(family.name, family.documentation, family.type)
                    families.setdefault(family.name, empty).samples += samples
        if not self._caller.is_admin:
            for family in families.values():
                family.samples = _without_other_names(family.samples, self._caller.name)
        return families.values()


def _without_other_names(samples: list[Sample], own: str) -> list[Sample]:
    """The other keys' counts are added up, and not left out, so that totals are the same for every key."""
    merged: dict[tuple[str, frozenset[tuple[str, str]]], Sample] = {}
    for sample in samples:
        labels = sample.labels
        if labels.get("key", "") not in ("", own):
            labels = labels | {"key": OTHER_KEYS}
        series = sample.name, frozenset(labels.items())
        so_far = merged[series].value if series in merged else 0
        merged[series] = sample._replace(labels=labels, value=so_far + sample.value)
    return list(merged.values())
