"""How a model of the time to an event is shown."""

from collections.abc import Iterator, Sequence

from fedbeat.reports.outcomes.presentation import Chart, Presentation, Series, Values
from fedbeat.reports.table_formats import MISSING, Table

MAX_TIMES_TABULATED = 6


def describe(values: Values, names: Sequence[str]) -> Iterator[str]:
    """Yield the concordance, the Brier score and the calibration error, each with its meaning."""
    if (concordance := values.get("concordance")) is None:
        yield "Concordance is undefined: no row has an event before another row's time."
    else:
        yield (
            f"Concordance is {concordance:.3f}: of two rows, the one whose event comes first gets "
            f"the higher risk {concordance:.0%} of the time. Guessing gives 0.5."
        )
    if values.get("brier") is not None:
        yield (
            f"The mean Brier score up to time {values['brier_until']:,.10g} is "
            f"{values['brier']:.3f}, against {values['guess_brier']:.3f} for one Kaplan-Meier "
            "curve for all. Lower is better."
        )
    if (error := values.get("calibration_error")) is not None:
        yield f"Predicted and observed survival differ by {100 * error:.1f} points on average."


def charts(values: Values, names: Sequence[str]) -> Iterator[Chart]:
    """Yield the Kaplan-Meier curves, their calibration, and the Brier score over time."""
    if not (groups := _name_groups(values)):
        return
    times = values["curve_times"]
    curves, calibration = [], []
    for group, name in groups.items():
        observed, low, high = (
            [1.0, *values[f"kaplan_meier{edge}"][group]] for edge in ("", "_low", "_high")
        )
        curves.append(Series(name, [0, *times], observed, "steps", (low, high)))
        predicted = values["predicted_survival"][group]
        calibration.append(Series(name, predicted, values["kaplan_meier"][group], "points"))
    caption = "Kaplan-Meier curves by risk group, with 95% intervals"
    yield Chart(caption, "time", "share with no event yet", curves)
    yield Chart(
        "Calibration at each time: exact predictions lie on the dashes",
        "predicted survival",
        "observed survival (Kaplan-Meier)",
        [*calibration, Series("", [0, 1], [0, 1], "reference")],
    )
    brier = Series("", times, values["brier_by_time"])
    yield Chart("The Brier score at each time", "time", "Brier score", [brier])


def tables(values: Values, names: Sequence[str]) -> Iterator[Table]:
    """Yield each risk group's observed and predicted survival at a few times."""
    if not (groups := _name_groups(values)):
        return
    times = values["curve_times"]
    step = -(-len(times) // MAX_TIMES_TABULATED)
    shown = range(step - 1, len(times), step)

    def format_survival(group: int, index: int) -> str:
        observed = values["kaplan_meier"][group][index]
        predicted = values["predicted_survival"][group][index]
        return MISSING if None in (observed, predicted) else f"{observed:.0%} ({predicted:.0%})"

    rows = [
        [name, f"{values['group_sizes'][group]:,.0f}", *(format_survival(group, i) for i in shown)]
        for group, name in groups.items()
    ]
    header = ["group", "rows", *(f"time {times[index]:,.10g}" for index in shown)]
    yield Table("Observed survival, with the predicted in brackets", header, rows)


def _name_groups(values: Values) -> dict[int, str]:
    """Name the risk groups that have rows, by their position from the lowest risk up."""
    groups = [group for group, size in enumerate(values.get("group_sizes", ())) if size]
    if len(groups) < 2:
        return dict.fromkeys(groups, "all rows")
    names = {group: f"risk group {number}" for number, group in enumerate(groups, 1)}
    return names | {groups[0]: "lowest risk", groups[-1]: "highest risk"}


SURVIVAL = Presentation(
    metrics=("concordance", "brier", "calibration_error"),
    glossary="Rows are put into groups by their predicted risk. The Brier score is the squared "
    "error of the predicted survival, with weights for censoring. Curves come from counts on a "
    "coarse grid of times, in the unit of the data.",
    describe=describe,
    charts=charts,
    tables=tables,
)
