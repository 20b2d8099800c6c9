"""Narrower canvases under load. They need fewer steps, so a card that is full writes more tokens for each row."""

import math
from typing import NamedTuple

from serve_app.jobs import SamplingParams

_NARROWEST = 4  # positions, for models whose canvas is small already
_SLACK = 1  # requests. A load that is this near the range in use changes nothing, so the width does not flicker.


class CanvasShape(NamedTuple):
    width: int
    freezes: bool


class _Tier(NamedTuple):
    fewest: int  # requests
    most: float
    divisor: int  # of the model's canvas


# The ranges are dlmrt's. In the narrowest canvas the reference rule rarely stops before its limit, so that one freezes.
_FULL = _Tier(1, 2, divisor=1)
_HALF = _Tier(3, 11, divisor=2)
_EIGHTH = _Tier(12, math.inf, divisor=8)


class WidthByLoad:
    def __init__(self, canvas_length: int) -> None:
        self._canvas_length = canvas_length
        self._tier = _FULL

    def observe(self, running: int) -> None:
        if not self._tier.fewest - _SLACK <= running <= self._tier.most + _SLACK:
            self._tier = next(tier for tier in (_FULL, _HALF, _EIGHTH) if running <= tier.most)

    def shape_for(self, sampling: SamplingParams) -> CanvasShape | None:
        """None for a request that has chosen its own canvas."""
        if sampling.canvas_length or sampling.seed_canvas or sampling.read_only:
            return None
        tier = self._tier
        if tier is _EIGHTH and sampling.freeze is False:
            tier = _HALF
        width = max(self._canvas_length // tier.divisor, min(_NARROWEST, self._canvas_length))
        return CanvasShape(width, freezes=tier is _EIGHTH or bool(sampling.freeze))
