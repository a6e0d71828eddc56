"""A comparison's tables, and their forms in CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING

from fedbeat.files import write_csv, write_text
from fedbeat.reports.formulas import escape_outside_formulas
from fedbeat.reports.metric_names import format_number, is_percentage, is_score, join_names
from fedbeat.reports.scores import Score, Spread

if TYPE_CHECKING:
    from fedbeat.reports.comparison import Comparison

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


def metric_tables(comparison: "Comparison") -> Iterator[Table]:
    """Yield a table of methods by settings for each metric, and the leads in the first metric."""
    settings = comparison.settings
    num_seeds = len(comparison.seeds)
    seeds_note = f"mean ± deviation over {num_seeds} seeds" if num_seeds > 1 else "one seed"
    for metric in comparison.figures:
        columns = [comparison.scores(setting, metric) for setting in settings]
        winners = [_best_method(scores, comparison.bounds) for scores in columns]
        value_rows: list[list[str]] = []
        lead_rows, bold_cells = [], set()
        for method in comparison.methods:
            scores = [column.get(method) for column in columns]
            if not any(scores):
                continue
            for column, winner in enumerate(winners, 1):
                if is_score(metric) and method == winner:
                    bold_cells.add((len(value_rows), column))
            name = f"{method} (bound)" if method in comparison.bounds else method
            value_rows.append([name, *(format_score(metric, score, num_seeds) for score in scores)])
            lead_rows.append([name, *(format_lead(metric, score) for score in scores)])

        title = comparison.title_of(metric)
        header = ["method", *(setting or title for setting in settings)]
        unit = " in %" if is_percentage(metric) else ""
        caption = f"{title[0].upper()}{title[1:]}{unit}, {seeds_note}"
        yield Table(caption, header, value_rows, bold_cells)
        has_leads = any(score.lead for column in columns for score in column.values())
        if metric == comparison.figures[0] and has_leads:
            caption = "Difference in points to the best other method, paired by seed"
            yield Table(caption, header, lead_rows)


def client_table(accuracy: Mapping[str, Mapping[str, Spread]], name: str) -> Table:
    """Return a table of clients by stages, from the result of `Comparison.by_client`."""
    stages = list(dict.fromkeys(stage for by_stage in accuracy.values() for stage in by_stage))
    num_seeds = max(spread.seeds for by_stage in accuracy.values() for spread in by_stage.values())
    rows = [
        [client, *(_format_spread("accuracy", by_stage.get(stage), num_seeds) for stage in stages)]
        for client, by_stage in islice(accuracy.items(), MAX_CLIENTS_SHOWN)
    ]
    caption = f"{name}: test accuracy in % by client"
    if len(rows) < len(accuracy):
        caption += f" (the first {len(rows)} of {len(accuracy):,})"
    return Table(caption, ["client", *stages], rows, has_formulas=False)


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


def to_markdown(comparison: "Comparison") -> str:
    """Return all of a comparison's tables in Markdown."""

    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    paragraphs = []
    for table in _all_tables(comparison):
        header = [table.escape_text(cell, _escape_markdown) for cell in table.header]
        alignment = "|---|" + "--:|" * (len(header) - 1)
        rows = table.escape_rows(_escape_markdown, "**{}**")
        paragraphs.append(f"{table.escape_text(table.caption, _escape_markdown)}:")
        paragraphs.append("\n".join([format_row(header), alignment, *map(format_row, rows)]))
    return "\n\n".join(paragraphs) + "\n"


def to_latex(comparison: "Comparison") -> str:
    """Return all of a comparison's tables in LaTeX."""

    def format_row(cells: Sequence[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in _all_tables(comparison):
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


def write_tables(comparison: "Comparison", folder: Path) -> None:
    """Write `table.csv`, `table.md` and `table.tex`, and each run's metrics to `runs.csv`."""
    runs = [
        {"setting": entry.setting, "method": entry.method, "seed": entry.seed}
        | {metric: entry.figure(metric) for metric in comparison.figures}
        | {"error": entry.error}
        for entry in comparison.entries
    ]
    write_csv(folder / "runs.csv", runs)
    write_csv(folder / "table.csv", comparison.rows())
    write_text(folder / "table.md", to_markdown(comparison))
    write_text(folder / "table.tex", to_latex(comparison))


def _all_tables(comparison: "Comparison") -> Iterator[Table]:
    yield from metric_tables(comparison)
    for setting, method in product(comparison.settings, comparison.methods):
        if accuracy := comparison.by_client(method, setting):
            yield client_table(accuracy, join_names(method, setting))


def _format_spread(metric: str, spread: Spread | None, num_seeds: int) -> str:
    if spread is None:
        return MISSING
    text = format_number(metric, spread.mean, scale=spread.mean)
    if spread.deviation is not None:
        text += f" ± {format_number(metric, spread.deviation, scale=spread.mean)}"
    return text if spread.seeds == num_seeds else f"{text} ({spread.seeds} of {num_seeds})"


def _best_method(scores: Mapping[str, Score], bounds: set[str]) -> str | None:
    """Return the method with the highest mean, or None unless at least two methods compete."""
    means = {method: score.value.mean for method, score in scores.items() if method not in bounds}
    return max(means, key=means.__getitem__) if len(means) > 1 else None


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))
