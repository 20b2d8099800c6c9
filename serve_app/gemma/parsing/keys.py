"""Every way to read an object's key at one place in a call."""

import re
from collections.abc import Iterator

from serve_app.gemma.parsing.argument_types import Expected
from serve_app.gemma.parsing.excerpts import Excerpt, IndexedText
from serve_app.gemma.parsing.quoted import unescaped
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading

_IN_QUOTE_TOKENS = rf"{QUOTE}(?P<verbatim>[^{QUOTE}{STRAY}]*){QUOTE}"
_IN_PLAIN_QUOTES = rf"""(?P<mark>["'])(?P<escaped>(?:\\.|(?!(?P=mark))[^\n{QUOTE}{STRAY}])*)(?P=mark)"""
_QUOTED_KEY = re.compile(f"{_IN_QUOTE_TOKENS}|{_IN_PLAIN_QUOTES}")
_BARE_KEY = re.compile(rf"""[^,:={{}}\[\]()"'\n{QUOTE}{STRAY}]+""")
# These are keys that should have been quoted, such as `Price (USD)` and `og:title`.
_ODD_KEY = re.compile(rf"""[^\s,:{{}}\[("'{QUOTE}{STRAY}][^,:{{}}"\n{QUOTE}{STRAY}]*(?=:)""")
_KEY_WITH_COLONS = re.compile(r"[\w-]+(?::(?!true|false|null)[A-Za-z_][\w-]*)+(?=:)")


def key_readings(source: IndexedText, at: int, expected: Expected, mending: bool) -> Iterator[Reading]:
    text = source.text
    for key in expected.keys:
        if key and text.startswith(key, at):
            yield Reading(key, at + len(key))
    if quoted := _QUOTED_KEY.match(text, at):
        if quoted["mark"]:
            yield Reading(unescaped(quoted["escaped"]), quoted.end())
        else:
            yield Reading(quoted["verbatim"], quoted.end())
    elif bare := _BARE_KEY.match(text, at):
        key = bare[0].rstrip()
        yield Reading(key, at + len(key))
    if not mending:
        return
    patterns = [_ODD_KEY]
    if not expected.keys:
        patterns.append(_KEY_WITH_COLONS)
    for pattern in patterns:
        odd = pattern.match(text, at)
        if odd and Excerpt(source, at, odd.end()).is_balanced:
            key = odd[0].rstrip()
            yield Reading(key, at + len(key), MEND)
