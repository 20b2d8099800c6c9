"""One HTML page that needs no network: the table, a plot, and the replies that differ."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader

from serve_app.compare.figures import Figures, is_right
from serve_app.compare.runs import Run
from serve_app.compare.table import lines_of
from serve_app.offline.batch_input import Line

_HEADROOM = 1.15  # beyond the fastest run
_TICKS = 4
_LABEL_WIDTH = 0.14  # as shares of the axes
_LABEL_HEIGHT = 0.05
_SHOWN_REQUEST = 2000  # characters. It may hold an image.


@dataclass(frozen=True)
class Point:
    """Each coordinate is a share of its axis."""

    name: str
    speed: float
    quality: float
    interval: tuple[float, float] | None

    def crowds(self, other: "Point") -> bool:
        return abs(self.speed - other.speed) < _LABEL_WIDTH and abs(self.quality - other.quality) < _LABEL_HEIGHT


@dataclass(frozen=True)
class Difference:
    line: Line
    request: str
    replies: list[tuple[str, bool | None]]  # for each run, with whether it is right


def page_of(runs: Sequence[Run], figures: Sequence[Figures], lines: Sequence[Line]) -> str:
    fastest = _HEADROOM * max(each.tokens_per_s or 0 for each in figures) or 1
    has_accuracy = bool(figures[0].judged_rows)
    points = [
        Point(
            each.name,
            (each.tokens_per_s or 0) / fastest,
            (each.accuracy if has_accuracy else each.similarity) or 0,
            each.accuracy_interval,
        )
        for each in figures
        if not each.failure
    ]
    finished = [run for run in runs if not run.failure]
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("page.html")
    return template.render(
        runs=runs,
        finished=finished,
        table=lines_of(figures),
        quality="Accuracy" if has_accuracy else "Similarity to the baseline",
        points=[(point, sum(map(point.crowds, points[:count]))) for count, point in enumerate(points)],
        ticks=[(tick / _TICKS, f"{fastest * tick / _TICKS:,.0f}") for tick in range(_TICKS + 1)],
        differences=list(_differences(finished, lines)),
        rows=len(lines),
    )


def _differences(runs: Sequence[Run], lines: Sequence[Line]) -> Iterator[Difference]:
    for line, *outcomes in zip(lines, *(run.outcomes for run in runs), strict=True):
        if len({outcome.shown for outcome in outcomes}) == 1:
            continue
        replies = [(each.shown, None if line.expected is None else is_right(line, each)) for each in outcomes]
        yield Difference(line, json.dumps(line.body, ensure_ascii=False, indent=1)[:_SHOWN_REQUEST], replies)
