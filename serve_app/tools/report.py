"""Rows of measurements, as tables."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any


def tables(rows: Sequence[dict[str, Any]]) -> str:
    """One for each run of rows with the same scenario."""
    blocks = []
    for scenario, group in groupby(rows, key=lambda row: row["scenario"]):
        members = list(group)
        names = list(dict.fromkeys(name for row in members for name in row if name != "scenario"))
        lines = [names, *([_cell(row.get(name)) for name in names] for row in members)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        blocks.append("\n".join([scenario, *("  " + "  ".join(map(str.rjust, line, widths)) for line in lines)]))
    return "\n\n".join(blocks)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
