"""The table of the cohort by client, whose cells neither show nor imply a count under ten."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedbeat.data.description.cohort import (
    EVENT,
    GAPS,
    MAX_COLUMNS,
    MAX_LEVELS,
    OUTCOME,
    Variable,
    pool_small,
)
from fedbeat.data.description.small_counts import MIN_COUNT, is_small
from fedbeat.reports.evaluation import OUT_OF_FOLD_ROWS, ClientCohort, Evaluation, stored_scores
from fedbeat.reports.sections import Section
from fedbeat.reports.table_formats import Table
from fedbeat.runs.run import Run

TITLE = "The cohort"
HIDDEN, UNKNOWN = "hidden", "not known"
CLIENTS_PER_TABLE = 6
LEGEND = (
    "A number has its median and, in brackets, its quartiles, all rounded. In this table, a count "
    "under ten is hidden or pooled, and so are the cells from which it would follow. Other "
    "sections can still show or imply such a count."
)


def cohort_section(run: Run, evaluation: Evaluation) -> Section | None:
    """Return the rows, the outcome and each column, for all clients and for those at hand."""
    if run.has_epsilon:
        return Section(TITLE, "There is no table: its counts would be outside the run's ε.")
    description, role = run.data["description"], run.data["role"]
    parts, notes = (
        list(evaluation.cohort),
        ["These are all clients' rows, without shared test data."],
    )
    if role != "simulation" or not parts:
        size = sum(description["sizes"].values())
        totals = ClientCohort("all", size, size, read_totals(run))
        # What this site leaves of the total must not be small either.
        parts = [totals, *(part for part in parts if not is_small(size - part.rows))]
        notes = [
            "These are the training rows. The quartiles of all come from bins, and can be 3% off.",
            "A client's own figures can only be worked out where its data is.",
        ]
    whole, *clients = parts[0], *(part for part in parts[1:] if part.units >= MIN_COUNT)
    if whole.units < MIN_COUNT or not (whole.variables or clients):
        return None
    is_grouped = any(_is_grouped(part) for part in (whole, *clients))
    notes.append(LEGEND)
    if is_grouped:
        notes.append("Rows are grouped: a group counts once in each level that it has.")
    if not any(variable.name.startswith((OUTCOME, EVENT)) for variable in whole.variables):
        notes.append("The run did not sum the outcome in a form that may be shown.")
    if len(description["columns"]) > MAX_COLUMNS:
        notes.append(f"Only the first {MAX_COLUMNS} columns are shown.")
    lines = [["", whole.name, *(client.name for client in clients)]]
    lines.append(["rows", *(f"{part.rows:,}" for part in (whole, *clients))])
    overall = {variable.name: variable for variable in whole.variables}
    for at, variable in enumerate((clients or [whole])[0].variables):
        by_client = [client.variables[at] for client in clients]
        lines += _lines(overall.get(variable.name), by_client, with_shares=not is_grouped)
    tables = []
    for start in range(1, len(lines[0]), CLIENTS_PER_TABLE):
        header, *rows = ([line[0], *line[start : start + CLIENTS_PER_TABLE]] for line in lines)
        tables.append(Table("", header, rows, has_formulas=False))
    return Section(TITLE, " ".join(notes), tables=tables)


def read_totals(run: Run) -> list[Variable]:
    """Return the variables over all clients' training rows, as far as the run folder has them."""
    description = run.data["description"]
    variables = [Variable(**content) for content in description.get("cohort", ())]
    size = sum(description["sizes"].values())
    scores = {scores.rows_name: scores for scores in stored_scores(run)}.get(OUT_OF_FOLD_ROWS)
    is_grouped = description.get("rules", {}).get("roles", {}).get("group_column")
    is_grouped = is_grouped or _is_grouped(ClientCohort("", size, size, variables))
    if is_grouped or not scores or scores.metrics["scored"] != size:
        return variables
    names = description["classes"]
    outcomes = [
        Variable(f"{OUTCOME}: {tag}", pool_small({"yes": count, "no": size - count}, 0))
        for tag, count in zip(
            names[:MAX_LEVELS], scores.metrics.get("label_support", ()), strict=False
        )
    ]
    if shares := scores.metrics.get("class_shares"):
        counts = {name: round(share * size) for name, share in zip(names, shares, strict=True)}
        outcomes.append(Variable(OUTCOME, pool_small(counts, 0)))
    return outcomes + variables


def find_hidden_cells(counts: np.ndarray) -> np.ndarray:
    """Return which cells of a table, [levels, clients], to hide if its margins are shown.

    They form a rectangle that holds every small count, and whose rows and columns each sum to ten
    or more. So for all that is shown, each of its cells can take at least eleven values.
    """
    small = (counts > 0) & (counts < MIN_COUNT)
    levels, clients = small.sum(1) > 0, small.sum(0) > 0
    for _ in range(sum(counts.shape)):
        for table, chosen, across in ((counts, levels, clients), (counts.T, clients, levels)):
            for line in table[chosen]:
                if line[across].sum() < MIN_COUNT:
                    across[np.where(across | (line == 0), np.inf, line).argmin()] = True
    return np.outer(levels, clients)


def _is_grouped(part: ClientCohort) -> bool:
    sums = (sum(variable.counts.values()) for variable in part.variables)
    return part.units != part.rows or any(total != part.rows for total in sums)


def _lines(
    overall: Variable | None, by_client: Sequence[Variable], with_shares: bool
) -> Iterator[list[str]]:
    """Yield a variable's lines of the table: a title, a cell for all, and one for each client."""
    variables = [overall, *by_client] if overall else by_client
    first, unknown = variables[0], [] if overall else [UNKNOWN]
    counts = np.array([list(variable.counts.values()) for variable in variables]).T
    is_hidden = np.zeros(counts.shape, bool)
    if overall:
        elsewhere = (counts[:, 0] - counts[:, 1:].sum(1)).clip(0)
        is_hidden[:, 1:] = find_hidden_cells(np.column_stack([counts[:, 1:], elsewhere]))[:, :-1]
    if is_number := first.quartiles is not None:
        yield [first.name, *unknown, *(_format_quartiles(part.quartiles) for part in variables)]
    if is_number and len(counts) == 1:
        yield [f"{first.name}: {GAPS}", *unknown, *[HIDDEN] * len(variables)]
        return
    for at, level in enumerate(first.counts):
        if counts[at, 0] and (level == GAPS or not is_number):
            shares = counts[at] / counts.sum(0).clip(1)
            cells = (
                HIDDEN if hide else _format_count(count, share if with_shares else None)
                for count, share, hide in zip(counts[at], shares, is_hidden[at], strict=True)
            )
            yield [f"{first.name}: {level}", *unknown, *cells]


def _format_count(count: int, share: float | None) -> str:
    return "none" if not count else f"{count:,}" if share is None else f"{count:,} ({share:.0%})"


def _format_quartiles(quartiles: Sequence[str] | None) -> str:
    if not quartiles:
        return "too few"
    return "{1} ({0} to {2})".format(*quartiles) if len(set(quartiles)) > 1 else quartiles[0]
