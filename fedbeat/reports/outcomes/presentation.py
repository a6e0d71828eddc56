"""What each kind of outcome shows, as plain data. The terminal then needs no matplotlib."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedbeat.reports.table_formats import Table

# Numbers and arrays by name, without a prefix for the rows. An undefined entry is None.
Values = Mapping[str, Any]
Points = Sequence[float | None]


@dataclass(frozen=True)
class Series:
    """One line or set of points of a chart.

    Args:
        name: Its entry in the legend, if it has one.
        style: For `bars`, `x` holds their edges. A `reference` is a grey, dashed line.
        band: The lower and the upper edge of a range around `y`.
    """

    name: str
    x: Points
    y: Points
    style: Literal["line", "steps", "points", "bars", "reference"] = "line"
    band: tuple[Points, Points] | None = None


@dataclass(frozen=True)
class Chart:
    """A plot. If it has `row_names`, those stand on the y axis at 0, 1, and so on."""

    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    row_names: Sequence[str] = ()


@dataclass(frozen=True)
class Presentation:
    """How one kind of outcome is shown. The functions take the metrics and the labels' names.

    Args:
        metrics: The columns of its tables.
        glossary: What those metrics mean.
        describe: Gives the result in sentences.
    """

    metrics: Sequence[str]
    glossary: str
    describe: Callable[[Values, Sequence[str]], Iterable[str]]
    charts: Callable[[Values, Sequence[str]], Iterable[Chart]]
    tables: Callable[[Values, Sequence[str]], Iterable[Table]] = lambda values, names: ()
