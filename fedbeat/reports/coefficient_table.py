"""A regression's coefficients as text, for the report and the terminal."""

from collections.abc import Iterator

import numpy as np

from fedbeat.listing import format_list
from fedbeat.reports.table_formats import MISSING, Table
from fedbeat.runs.coefficients import FILE, Coefficient, Coefficients
from fedbeat.runs.run import Run

MAX_TERMS_PRINTED = 20


def select_clearest(rows: list[Coefficient], count: int) -> list[Coefficient]:
    """Return, in their order, so many rows whose estimates are the most errors away from 0."""
    ranked = sorted(rows, key=lambda row: -abs((row.estimate or 0) / (row.error or np.inf)))
    return [row for row in rows if row in ranked[:count]]


def format_coefficients(table: Coefficients, rows: list[Coefficient]) -> Table:
    """Return the rows as text. Where there is a ratio, the interval is that of the ratio."""
    header = ["term", "estimate", "error", *filter(None, [table.ratio]), "95% interval"]
    lines = []
    for term, *numbers in rows:
        cells = [f"{number:.4g}" for number in numbers[:2] if number is not None]
        if cells and not (table.ratio and term in table.intercepts):
            with np.errstate(over="ignore"):
                centre, _, low, high = np.exp(np.array(numbers, float)) if table.ratio else numbers
            cells += [f"{centre:.4g}"] * bool(table.ratio) + [f"{low:.4g} to {high:.4g}"]
        lines.append([term, *cells, *[MISSING] * (len(header) - 1 - len(cells))])
    return Table("", header, lines, has_formulas=False)


def describe_coefficients(run: Run, table: Coefficients) -> Iterator[str]:
    """Yield the sentences that follow the table in the terminal."""
    yield from table.notes
    counts = [
        f"{metrics['left_out']:,.0f} at client {client}"
        for stage in run.summary["stages"].values()
        for client, metrics in stage["clients"].items()
        if metrics.get("left_out")
    ]
    if counts:
        yield f"Rows left out: {format_list(counts)}."
    if run.data["role"] == "site":  # Only the server has logged them.
        yield from table.warnings
    yield f"All {len(table.rows):,} terms are in {run.path / FILE}"
