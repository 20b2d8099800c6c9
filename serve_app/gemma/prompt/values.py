"""JSON values in Gemma's syntax: bare sorted keys, and strings between quote tokens with nothing escaped."""

import json
import re
from collections.abc import Iterator
from typing import Any

from serve_app.gemma.vocabulary import Control, Piece

BARE_KEY = re.compile(r"""[^\s:=,{}\[\]()"'\ud800]+""")


def write_value(value: Any) -> Iterator[Piece]:
    if isinstance(value, str):
        yield from (Control.QUOTE, value, Control.QUOTE)
    elif isinstance(value, dict):
        yield "{"
        for index, key in enumerate(sorted(value, key=str.lower)):
            if index:
                yield ","
            yield from write_key(key)
            yield ":"
            yield from write_value(value[key])
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from write_value(item)
        yield "]"
    else:
        yield json.dumps(value)


def write_key(key: str) -> list[Piece]:
    if BARE_KEY.fullmatch(key):
        return [key]
    return [Control.QUOTE, key, Control.QUOTE]
