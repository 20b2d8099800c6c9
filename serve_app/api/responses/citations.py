"""Find where an answer cites the sources that a search gave it."""

import re
from collections.abc import Sequence

from serve_app.conversation import JsonObject
from serve_app.events import WebSource

_LINK_TEXT = r"\[[^\[\]\n]*\]"
# A bare URL may be followed by punctuation, but not by more of a longer URL.
_END_OF_URL = r"""(?=[.,;:!?'*]*(?:[\s)\]>"`]|\Z))"""


def citations(text: str, sources: Sequence[WebSource]) -> list[JsonObject]:
    """Each covers a whole markdown link, or a bare URL. Offsets count characters."""
    by_url = {source.url.rstrip("/"): source for source in reversed(sources)}
    if not by_url:
        return []
    longest_first = sorted(by_url, key=len, reverse=True)
    any_url = "|".join(map(re.escape, longest_first))
    link = rf"{_LINK_TEXT}\(({any_url})/?\)"
    bare_url = rf"({any_url})/?{_END_OF_URL}"
    found = []
    for match in re.finditer(f"{link}|{bare_url}", text):
        url = match[1] or match[2]
        found.append(_citation(by_url[url], match))
    return found


def _citation(source: WebSource, match: re.Match[str]) -> JsonObject:
    return {
        "type": "url_citation",
        "url": source.url,
        "title": source.title,
        "start_index": match.start(),
        "end_index": match.end(),
    }
