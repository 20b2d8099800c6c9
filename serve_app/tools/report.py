"""Rows of measurements, printed as tables while they come."""

from typing import Any

Row = dict[str, Any]
_NARROWEST = 7


class Report:
    """Each run of rows with the same scenario and columns is one table."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._widths: list[int] = []

    def add(self, row: Row) -> None:
        cells = {name: _cell(value) for name, value in row.items() if name != "scenario"}
        if not self.rows or (self.rows[-1]["scenario"], list(self.rows[-1])) != (row["scenario"], list(row)):
            self._widths = [max(len(name), len(cell), _NARROWEST) for name, cell in cells.items()]
            print(f"\n{row['scenario']}" if self.rows else row["scenario"])
            self._print(list(cells))
        self._print(list(cells.values()))
        self.rows.append(row)

    def _print(self, cells: list[str]) -> None:
        print("  " + "  ".join(map(str.rjust, cells, self._widths)), flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"
    return "" if value is None else str(value)
