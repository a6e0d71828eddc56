"""The cells and tables of metrics in the report of one run."""

from collections.abc import Mapping, Sequence

from fedbeat.reports.evaluation import Scores
from fedbeat.reports.metric_names import metric_title
from fedbeat.reports.outcomes.kinds import PRESENTATIONS
from fedbeat.reports.table_formats import MISSING, Table, format_cell
from fedbeat.targets.ranking import wilson_interval

MAX_TABLE_ROWS = 200
TO = "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}"  # It keeps a range on one line.
INTERVAL = "{} ({}" + TO + "{})"


def metric_cells(target: str, scores: Scores) -> dict[str, str]:
    """Return the cells of a table's row by their headings."""
    metrics = scores.metrics
    cells = {"rows": f"{metrics['scored']:,.0f}"}
    if target in PRESENTATIONS:
        names = PRESENTATIONS[target].metrics
        return cells | {metric_title(name): format_cell(name, metrics.get(name)) for name in names}
    auroc = format_cell("auroc", metrics.get("auroc"))
    if interval := scores.auroc_interval():
        low, high = interval
        auroc += f" ({low:.2f}{TO}{high:.2f})"
    return cells | {
        "accuracy": format_rate(metrics["test_accuracy"], metrics["scored"]),
        "guessing": format_cell("guess_accuracy", metrics.get("guess_accuracy")),
        "AUROC": auroc,
        "log loss": format_cell("test_loss", metrics.get("test_loss")),
    }


def format_rate(share: float, num_rows: float) -> str:
    """Return a share of so many rows, with its 95% interval."""
    low, high = wilson_interval(share, num_rows)
    return f"{share:.1%} ({low:z.0%}{TO}{high:.0%})"


def metric_table(caption: str, heading: str, cells: Mapping[str, Mapping[str, str]]) -> Table:
    """Return a table from each row's name and cells, without the columns that are empty."""
    columns = dict.fromkeys(
        column for row in cells.values() for column, cell in row.items() if cell != MISSING
    )
    rows = [
        [name, *(row.get(column, MISSING) for column in columns)] for name, row in cells.items()
    ]
    return truncated_table(caption, [heading, *columns], rows)


def truncated_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    if len(rows) > MAX_TABLE_ROWS:
        caption += f" (the first {MAX_TABLE_ROWS} of {len(rows):,})"
    return Table(caption, header, rows[:MAX_TABLE_ROWS])
