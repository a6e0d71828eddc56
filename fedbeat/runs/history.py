"""`metrics.csv`: one row per round.

While Excel locks the file on Windows, the rows wait in `.metrics.csv.waiting`, where `Run.metrics`
reads them.
"""

import csv
import io
from collections.abc import Mapping
from typing import Any

from fedbeat.runs.metrics import TRAFFIC

Row = Mapping[str, Any]

FIRST_COLUMNS = ("stage", "round", "seconds")


class History:
    """The rows so far. Each is formatted once, unless a later one adds a column."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows
        self._format_all()

    def append(self, row: Row) -> None:
        self.rows.append(dict(row))
        if row.keys() <= set(self._writer.fieldnames):
            self._writer.writerow(row)
        else:
            self._format_all()

    @property
    def text(self) -> str:
        return self._text.getvalue()

    def total(self, stage: str, column: str) -> float:
        return sum(row.get(column, 0) for row in self.rows if row["stage"] == stage)

    def _format_all(self) -> None:
        names = dict.fromkeys([*FIRST_COLUMNS, *(name for row in self.rows for name in row)])
        columns = sorted(names, key=lambda name: (name.startswith("client/"), name in TRAFFIC))
        self._text = io.StringIO()
        self._writer = csv.DictWriter(self._text, columns, lineterminator="\n")
        self._writer.writeheader()
        self._writer.writerows(self.rows)
