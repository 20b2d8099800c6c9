"""The figures as text, with a line for each measure and a column for each run."""

from collections.abc import Callable, Sequence

from rich import box
from rich.table import Table

from serve_app.compare.figures import Figures

_NOTHING = "-"


def _written(name: str, format: str) -> Callable[[Figures], str]:
    def cell(figures: Figures) -> str:
        value = getattr(figures, name)
        return _NOTHING if value is None else f"{value:{format}}"

    return cell


def _interval(figures: Figures) -> str:
    if figures.accuracy_interval is None:
        return _NOTHING
    low, high = figures.accuracy_interval
    return f"{low:.0%} to {high:.0%}"


_MEASURES = {
    "Tokens a second": _written("tokens_per_s", ",.0f"),
    "First block, ms": _written("first_block_ms", ",.0f"),
    "Steps a block": _written("steps_per_block", ".1f"),
    "Empty replies": _written("empty", ","),
    "Cut replies": _written("cut", ","),
    "Repairs": _written("repairs", ","),
    "Failed calls": _written("failed_calls", ","),
    "Failed requests": _written("failed_requests", ","),
    "Agreement": _written("agreement", ".0%"),
    "Agreement of another seed": _written("seed_agreement", ".0%"),
    "Similarity": _written("similarity", ".0%"),
    "Similarity of another seed": _written("seed_similarity", ".0%"),
}
_WITH_EXPECTED = {"Accuracy": _written("accuracy", ".1%"), "Its 95% interval": _interval}


def lines_of(runs: Sequence[Figures]) -> list[list[str]]:
    """Each starts with its measure's name."""
    measures = _MEASURES | (_WITH_EXPECTED if runs[0].judged_rows else {})
    return [[name, *map(cell, runs)] for name, cell in measures.items()]


def table_of(runs: Sequence[Figures]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for figures in runs:
        table.add_column(figures.name, justify="right", overflow="fold")
    for line in lines_of(runs):
        table.add_row(*line)
    return table
