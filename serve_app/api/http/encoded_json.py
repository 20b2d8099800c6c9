"""Lists that are encoded a little at a time. One call of `json.dumps` holds every thread up until it has ended."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from starlette.responses import Response, StreamingResponse

from serve_app.conversation import JsonObject

Item = TypeVar("Item")
_ITEMS_AT_ONCE = 64
_PIECE_LENGTH = 2**16
_PAUSE_S = 0.002  # Ray pickles together all the pieces that have piled up since it last sent any.
_COMPACT = (",", ":")
_MEDIA_TYPE = "application/json"


@dataclass(frozen=True)
class Encoded:
    """The JSON of several consecutive items of a list. It takes their place in that list."""

    text: str


def in_runs(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while run := list(islice(remaining, _ITEMS_AT_ONCE)):
        yield run


def encoded(items: Iterable[Any]) -> list[Encoded]:
    arrays = (json.dumps(run, separators=_COMPACT) for run in in_runs(items))
    return [Encoded(array[1:-1]) for array in arrays]  # without the brackets


def json_pieces(value: JsonObject, ensure_ascii: bool) -> list[str]:
    """The JSON of a value whose lists may hold `Encoded` items. A short one is one piece."""
    runs: list[Encoded] = []
    mark = secrets.token_hex(16)  # It is random, so that no client's text can hold it.

    def leave_a_gap(run: Encoded) -> str:
        runs.append(run)
        return mark

    outline = json.dumps(value, separators=_COMPACT, ensure_ascii=ensure_ascii, default=leave_a_gap)
    first, *rest = outline.split(f'"{mark}"')
    pieces = [first]
    for run, after in zip(runs, rest, strict=True):
        if len(run.text) + len(pieces[-1]) < _PIECE_LENGTH:
            pieces[-1] += run.text + after
        else:
            pieces += [run.text, after]
    return pieces


def json_response(value: JsonObject) -> Response:
    pieces = json_pieces(value, ensure_ascii=False)
    if len(pieces) == 1:
        return Response(pieces[0], media_type=_MEDIA_TYPE)
    return StreamingResponse(paced(pieces), media_type=_MEDIA_TYPE)


async def paced(pieces: list[str]) -> AsyncIterator[str]:
    """Pauses between the pieces, so that other requests can run."""
    yield pieces[0]
    for piece in pieces[1:]:
        await asyncio.sleep(_PAUSE_S)
        yield piece
