"""How a model of several labels a row is shown."""

from collections.abc import Iterator, Sequence

from fedbeat.listing import format_list
from fedbeat.reports.metric_names import format_metric
from fedbeat.reports.outcomes.presentation import Chart, Presentation, Series, Values
from fedbeat.reports.table_formats import Table, format_cell

MAX_LABELS_NAMED, MAX_LABELS_DRAWN = 10, 30
# The heading of each array by label.
COLUMNS = {
    "label_average_precision": "average precision",
    "label_auroc": "AUROC",
    "label_f1": "F1",
    "label_precision": "precision",
    "label_recall": "recall",
}


def describe(values: Values, names: Sequence[str]) -> Iterator[str]:
    """Yield the overall scores, the best and the worst label, and those that cannot be scored."""
    precisions = dict(zip(names, values["label_average_precision"], strict=True))
    defined = {name: value for name, value in precisions.items() if value is not None}
    if defined:
        shares = [support / values["scored"] for support in values["label_support"] if support]
        yield (
            f"Mean average precision is {values['mean_average_precision']:.3f}, against "
            f"{sum(shares) / len(shares):.3f} for guessing."
        )
    if len(defined) > 1:
        worst, *_, best = sorted(defined, key=defined.__getitem__)
        yield (
            f"By label, it runs from {defined[worst]:.3f} for '{worst}' to "
            f"{defined[best]:.3f} for '{best}'."
        )
    if values.get("macro_f1") is not None:
        macro, micro = (format_metric(name, values[name]) for name in ("macro_f1", "micro_f1"))
        yield f"F1 is {macro} as a mean over labels (macro), and {micro} over all of them (micro)."
    if undefined := [f"'{name}'" for name in names if name not in defined]:
        listed = format_list(undefined, limit=MAX_LABELS_NAMED)
        yield (
            f"None of these rows has {listed}. Average precision is undefined there, and left out "
            "of the mean."
        )


def charts(values: Values, names: Sequence[str]) -> Iterator[Chart]:
    """Yield the scores of the commonest labels."""
    labels = _commonest_first(values)[:MAX_LABELS_DRAWN]
    by_title = {
        "average precision": values["label_average_precision"],
        "F1": values["label_f1"],
        "share of rows": [support / values["scored"] for support in values["label_support"]],
    }
    series = [
        Series(title, [scores[label] for label in labels], range(len(labels)), "points")
        for title, scores in by_title.items()
    ]
    caption = "Each label" if len(labels) == len(names) else f"The {len(labels)} commonest labels"
    yield Chart(caption, "from 0 to 1", "", series, [names[label] for label in labels])


def tables(values: Values, names: Sequence[str]) -> Iterator[Table]:
    """Yield the table of all labels."""
    rows = [
        [
            names[label],
            f"{values['label_support'][label]:,.0f}",
            *(format_cell(name, values[name][label], "undefined") for name in COLUMNS),
        ]
        for label in _commonest_first(values)
    ]
    yield Table("By label", ["label", "rows that have it", *COLUMNS.values()], rows)


def _commonest_first(values: Values) -> list[int]:
    supports = values["label_support"]
    return sorted(range(len(supports)), key=lambda label: -supports[label])


LABELS = Presentation(
    metrics=("mean_average_precision", "mean_auroc", "macro_f1", "micro_f1"),
    glossary="Average precision says how well the probabilities rank the rows for a label, with 1 "
    "as the best. Guessing gets the share of rows that have the label. F1, precision and recall "
    "are those of the labels that predict chooses.",
    describe=describe,
    charts=charts,
    tables=tables,
)
