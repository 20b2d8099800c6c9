"""Find where an answer cites the sources that a search gave it."""

import re
from collections.abc import Sequence

from serve_app.conversation import JsonObject
from serve_app.events import WebSource


def citations(text: str, sources: Sequence[WebSource]) -> list[JsonObject]:
    """Each covers a whole markdown link, or a bare URL. Offsets count characters."""
    by_url = {source.url.rstrip("/"): source for source in reversed(sources)}
    if not by_url:
        return []
    urls = "|".join(map(re.escape, sorted(by_url, key=len, reverse=True)))
    # A bare URL may be followed by punctuation, but not by more of a longer URL.
    pattern = rf"""\[[^\[\]\n]*\]\(({urls})/?\)|({urls})/?(?=[.,;:!?'*]*(?:[\s)\]>"`]|\Z))"""
    found = [(match, by_url[match[1] or match[2]]) for match in re.finditer(pattern, text)]
    return [
        {
            "type": "url_citation",
            "url": source.url,
            "title": source.title,
            "start_index": at.start(),
            "end_index": at.end(),
        }
        for at, source in found
    ]
