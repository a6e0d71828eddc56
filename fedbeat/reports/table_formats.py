"""Tables of results, and their forms in CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from fedbeat.files import write_csv, write_text
from fedbeat.reports.formulas import escape_outside_formulas
from fedbeat.reports.metric_names import format_metric, format_number, is_percentage, metric_title
from fedbeat.reports.scores import Score, Spread

TABLE_FILES = ("runs.csv", "table.csv", "table.md", "table.tex")
MISSING = "–"
MAX_CLIENTS_SHOWN = 32
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After \\, these would be read as its options.
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{char: f"${char}$" for char in "<>|"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "–": "--", "\n": " "},
    **{"α": r"$\alpha$", "β": r"$\beta$", "μ": r"$\mu$", "ρ": r"$\rho$", "τ": r"$\tau$"},
}


@dataclass(frozen=True)
class Table:
    """A table of plain text, not yet escaped for any format.

    Args:
        bold_cells: The (row, column) of each cell to set in bold.
        has_formulas: Whether LaTeX between dollars is typeset. That suits the names of methods and
            settings, but not those of clients, which come from the data.
    """

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    bold_cells: set[tuple[int, int]] = field(default_factory=set)
    has_formulas: bool = True

    @property
    def min_letters(self) -> int:
        """The table's width in letters, with gaps between columns, if all cells wrap at spaces."""
        columns = zip(self.header, *self.rows, strict=False)
        return sum(max(map(len, " ".join(cells).split(" "))) + 2 for cells in columns)

    def escape_text(self, text: str, escape: Callable[[str], str]) -> str:
        """Return a cell or the caption on one line, with a format's `escape` applied."""
        text = " ".join(text.split())
        return escape_outside_formulas(text, escape) if self.has_formulas else escape(text)

    def escape_rows(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Return the escaped rows, with each bold cell put into `bold_template`."""
        rows = [[self.escape_text(cell, escape) for cell in cells] for cells in self.rows]
        for row, column in self.bold_cells:
            rows[row][column] = bold_template.format(rows[row][column])
        return rows


class Results(Protocol):
    """What `write_tables` needs of a `Comparison`."""

    def run_rows(self) -> list[dict[str, Any]]: ...
    def rows(self) -> list[dict[str, Any]]: ...
    def tables(self) -> list[Table]: ...


def client_table(scores: Mapping[str, Mapping[str, Spread]], name: str, metric: str) -> Table:
    """Return a table of clients by stages, from the result of `Comparison.by_client`."""
    stages = list(dict.fromkeys(stage for by_stage in scores.values() for stage in by_stage))
    num_seeds = max(spread.seeds for by_stage in scores.values() for spread in by_stage.values())
    rows = [
        [client, *(_format_spread(metric, by_stage.get(stage), num_seeds) for stage in stages)]
        for client, by_stage in islice(scores.items(), MAX_CLIENTS_SHOWN)
    ]
    unit = " in %" if is_percentage(metric) else ""
    caption = f"{name}: {metric_title(metric)}{unit} by client"
    if len(rows) < len(scores):
        caption += f" (the first {len(rows)} of {len(scores):,})"
    return Table(caption, ["client", *stages], rows, has_formulas=False)


def format_cell(metric: str, value: float | None, if_missing: str = MISSING) -> str:
    """Return a cell with one value of a metric."""
    return if_missing if value is None else format_metric(metric, float(value))


def format_score(metric: str, score: Score | None, num_seeds: int) -> str:
    """Return a cell such as `84.9 ± 0.3`, followed by `(2 of 3)` if some seeds are missing."""
    return _format_spread(metric, score.value if score else None, num_seeds)


def format_lead(metric: str, score: Score | None) -> str:
    """Return a cell such as `+1.2 ± 0.3 to FedAvg`."""
    if score is None or score.lead is None:
        return MISSING
    text = _format_spread(metric, score.lead, score.lead.seeds)
    signed = text.replace("-", "−") if text.startswith("-") else f"+{text}"
    return f"{signed} to {score.rival}"


def to_markdown(tables: Iterable[Table]) -> str:
    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    paragraphs = []
    for table in tables:
        header = [table.escape_text(cell, _escape_markdown) for cell in table.header]
        alignment = "|---|" + "--:|" * (len(header) - 1)
        rows = table.escape_rows(_escape_markdown, "**{}**")
        paragraphs.append(f"{table.escape_text(table.caption, _escape_markdown)}:")
        paragraphs.append("\n".join([format_row(header), alignment, *map(format_row, rows)]))
    return "\n\n".join(paragraphs) + "\n"


def to_latex(tables: Iterable[Table]) -> str:
    def format_row(cells: Sequence[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        lines += [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{_escape_latex(table.caption)}.}}",
            rf"  \begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"    \toprule",
            format_row([table.escape_text(cell, _escape_latex) for cell in table.header]),
            r"    \midrule",
            *map(format_row, table.escape_rows(_escape_latex, r"\textbf{{{}}}")),
            r"    \bottomrule",
            r"  \end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def write_tables(results: Results, folder: Path) -> None:
    """Write `table.csv`, `table.md` and `table.tex`, and each run's metrics to `runs.csv`."""
    tables = results.tables()
    write_csv(folder / "runs.csv", results.run_rows())
    write_csv(folder / "table.csv", results.rows())
    write_text(folder / "table.md", to_markdown(tables))
    write_text(folder / "table.tex", to_latex(tables))


def _format_spread(metric: str, spread: Spread | None, num_seeds: int) -> str:
    if spread is None:
        return MISSING
    text = format_number(metric, spread.mean, scale=spread.mean)
    if spread.deviation is not None:
        text += f" ± {format_number(metric, spread.deviation, scale=spread.mean)}"
    return text if spread.seeds == num_seeds else f"{text} ({spread.seeds} of {num_seeds})"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))
