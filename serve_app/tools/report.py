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
        if not self._continues_table(row):
            self._widths = [max(len(name), len(cell), _NARROWEST) for name, cell in cells.items()]
            if self.rows:
                print()
            print(row["scenario"])
            self._print(list(cells))
        self._print(list(cells.values()))
        self.rows.append(row)

    def _continues_table(self, row: Row) -> bool:
        if not self.rows:
            return False
        last = self.rows[-1]
        return last["scenario"] == row["scenario"] and list(last) == list(row)

    def _print(self, cells: list[str]) -> None:
        print("  " + "  ".join(map(str.rjust, cells, self._widths)), flush=True)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{round(value, 4):.3g}"
