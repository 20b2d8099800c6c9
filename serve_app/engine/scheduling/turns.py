"""Whose turn it is, when more requests are running than one pass has rows for."""

import sys
from typing import NamedTuple

from serve_app.engine.options import PASS_CANVASES, PASS_SPANS
from serve_app.engine.scheduling.limits import SchedulerLimits
from serve_app.engine.scheduling.request import Request


class Turn(NamedTuple):
    requests: list[Request]
    longest_draft: int = sys.maxsize


class _Room(NamedTuple):
    canvas_rows: int
    causal_rows: int  # beside the prompts', which have `prefill_chunk`
    spans: int
    images: int  # An image is never cut, so each may pass its prompt's share of the chunk.


def take_turns(active: list[Request], limits: SchedulerLimits) -> Turn:
    """Those that have waited longest go first. Drafts get the rows that are left, in even shares."""
    if len(active) <= PASS_CANVASES:
        return Turn(active)
    room = _Room(limits.pass_rows, limits.pass_rows, PASS_SPANS, PASS_CANVASES)
    chosen = set[Request]()
    for request in sorted(active, key=lambda each: each.last_pass):
        left = _Room(*(had - taken for had, taken in zip(room, _room_for(request, limits), strict=True)))
        if min(left) >= 0 or not chosen:
            chosen.add(request)
            room = left
    drafting = sum(1 for request in chosen if request.draft_length)
    longest_draft = max(room.causal_rows, 0) // max(drafting, 1)
    return Turn([request for request in active if request in chosen], longest_draft)


def _room_for(request: Request, limits: SchedulerLimits) -> _Room:
    unencoded = request.unencoded
    has_image = any(image.end > request.encoded for image in request.images)
    may_predict = unencoded <= limits.prefill_chunk or has_image
    canvas_rows = request.lookahead if may_predict else 0
    causal_rows = 0 if limits.is_chunked(request) else unencoded
    return _Room(canvas_rows, causal_rows, spans=bool(canvas_rows) + bool(unencoded), images=int(has_image))
