"""A comparison's tables, and their forms in CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path

from fedbeat.files import write_csv, write_text
from fedbeat.reports.figures import full_title, is_score, is_share, number
from fedbeat.reports.formulas import with_formulas
from fedbeat.reports.scores import Score, Scored, Spread

TABLE_FILES = ("runs.csv", "table.csv", "table.md", "table.tex")
MISSING = "–"
MOST_CLIENTS_SHOWN = 32
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After \\, these would be read as its options.
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{char: f"${char}$" for char in "<>|"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "–": "--", "\n": " "},
    **{"α": r"$\alpha$", "β": r"$\beta$", "μ": r"$\mu$", "ρ": r"$\rho$", "τ": r"$\tau$"},
}


@dataclass(frozen=True)
class Table:
    """Plain text in rows. `best` holds the (row, column) of the cells to set in bold.

    The names of methods and settings may hold formulas. Those of clients are data, and do not.
    """

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    best: set[tuple[int, int]] = field(default_factory=set)
    has_formulas: bool = True

    def escaped(self, text: str, escape: Callable[[str], str]) -> str:
        text = " ".join(text.split())
        return with_formulas(text, escape) if self.has_formulas else escape(text)


def tables(comparison: Scored, by_client: bool = True) -> Iterator[Table]:
    """Methods down and settings across: a table per figure, and one of the paired differences."""
    seeds, settings = len(comparison.seeds), comparison.settings
    how = f"mean ± deviation over {seeds} seeds" if seeds > 1 else "one seed"
    for figure in comparison.figures:
        columns = [comparison.scores(setting, figure) for setting in settings]
        methods = [m for m in comparison.methods if any(m in column for column in columns)]
        named = full_title(figure, (entry.run for entry in comparison.started()))
        header = ["method", *(setting or named for setting in settings)]
        unit = " in %" if is_share(figure) else ""
        names = [f"{m} (bound)" if m in comparison.bounds else m for m in methods]
        cells = [[column.get(method) for column in columns] for method in methods]
        best = {
            (row, column)
            for row, method in enumerate(methods)
            for column, scores in enumerate(columns, 1)
            if is_score(figure) and method == _winner(scores, comparison.bounds)
        }
        values = [
            [spread(figure, each.value if each else None, seeds) for each in row] for row in cells
        ]
        caption = f"{named}{unit}, {how}"
        yield Table(caption[0].upper() + caption[1:], header, _named(names, values), best)
        if figure == comparison.figures[0] and any(each and each.lead for r in cells for each in r):
            leads = [[lead(figure, each) for each in row] for row in cells]
            caption = "Difference in points to the best other method, paired by seed"
            yield Table(caption, header, _named(names, leads))
    for setting, method in product(settings, comparison.methods) if by_client else ():
        if accuracy := comparison.by_client(method, setting):
            yield client_table(accuracy, ", ".join(filter(None, (method, setting))))


def client_table(accuracy: Mapping[str, Mapping[str, Spread]], name: str) -> Table:
    """Clients down and stages across, from `Comparison.by_client`."""
    stages = list(dict.fromkeys(stage for own in accuracy.values() for stage in own))
    seeds = max(each.seeds for own in accuracy.values() for each in own.values())
    rows = [
        [client, *(spread("accuracy", own.get(stage), seeds) for stage in stages)]
        for client, own in islice(accuracy.items(), MOST_CLIENTS_SHOWN)
    ]
    cut = f" (the first {len(rows)} of {len(accuracy):,})" if len(rows) < len(accuracy) else ""
    return Table(
        f"{name}: test accuracy in % by client{cut}", ["client", *stages], rows, has_formulas=False
    )


def spread(figure: str, value: Spread | None, seeds: int) -> str:
    """`84.9 ± 0.3`, with the number of seeds if some are missing."""
    if value is None:
        return MISSING
    parts = (each for each in (value.mean, value.deviation) if each is not None)
    text = " ± ".join(number(figure, each, like=value.mean) for each in parts)
    return text if value.seeds == seeds else f"{text} ({value.seeds} of {seeds})"


def lead(figure: str, score: Score | None) -> str:
    if score is None or score.lead is None:
        return MISSING
    text = spread(figure, score.lead, score.lead.seeds)
    return f"{text.replace('-', '−') if text.startswith('-') else '+' + text} to {score.rival}"


def markdown(comparison: Scored) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    parts = []
    for table in tables(comparison):
        head = [table.escaped(cell, _markdown) for cell in table.header]
        rule = "|---|" + "--:|" * (len(head) - 1)
        body = _marked(table, _markdown, "**{}**")
        parts += [
            f"{table.escaped(table.caption, _markdown)}:",
            "\n".join([line(head), rule, *map(line, body)]),
        ]
    return "\n\n".join(parts) + "\n"


def latex(comparison: Scored) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables(comparison):
        lines += [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{_latex(table.caption)}.}}",
            rf"  \begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"    \toprule",
            line([table.escaped(cell, _latex) for cell in table.header]),
            r"    \midrule",
            *map(line, _marked(table, _latex, r"\textbf{{{}}}")),
            r"    \bottomrule",
            r"  \end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def write_tables(comparison: Scored, folder: Path) -> None:
    """`table.csv`, `table.md` and `table.tex`, and each run's own figures in `runs.csv`."""
    runs = [
        {"setting": each.setting, "method": each.method, "seed": each.seed}
        | {figure: each.figure(figure) for figure in comparison.figures}
        | {"error": each.error}
        for each in comparison.entries
    ]
    write_csv(folder / "runs.csv", runs)
    write_csv(folder / "table.csv", comparison.rows())
    write_text(folder / "table.md", markdown(comparison))
    write_text(folder / "table.tex", latex(comparison))


def _winner(scores: dict[str, Score], bounds: set[str]) -> str | None:
    rivals = [method for method in scores if method not in bounds]
    return max(rivals, key=lambda method: scores[method].value.mean) if len(rivals) > 1 else None


def _named(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[name, *row] for name, row in zip(names, rows, strict=True)]


def _marked(table: Table, escape: Callable[[str], str], bold: str) -> Iterator[list[str]]:
    for row, cells in enumerate(table.rows):
        styles = (bold if (row, column) in table.best else "{}" for column in range(len(cells)))
        yield [
            style.format(table.escaped(cell, escape))
            for style, cell in zip(styles, cells, strict=True)
        ]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
