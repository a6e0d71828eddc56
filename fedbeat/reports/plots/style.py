"""The look that all plots share."""

import io
import re
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.formulas import with_formulas

# Okabe and Ito's colours, which stay apart under colour blindness, and a few more.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
COLOURS += ["#332288", "#882255", "#999933", "#44aa99"]
GREYS = ("#111111", "#555555", "#888888", "#b0b0b0")
WIDTH, HEIGHT = 4.8, 3.1
LONGEST_NAME = 22

RC: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "fedbeat",
    "text.parse_math": False,  # A dollar in a user's name is a dollar.
}
styled = matplotlib.rc_context(RC)


def new_figure(height: float = HEIGHT) -> Figure:
    return Figure((WIDTH, height), dpi=130, layout="constrained")


def lines(comparison: Comparison) -> dict[str, dict[str, Any]]:
    """Each method's look, the same in every plot. Bounds are grey and dashed."""
    colours, greys = cycle(COLOURS), cycle(GREYS)
    return {
        method: {"color": next(greys), "linestyle": "--", "linewidth": 1.1}
        if method in comparison.bounds
        else {"color": next(colours), "linestyle": "-", "linewidth": 1.6}
        for method in comparison.methods
    }


def add_legend(
    figure: Figure, handles: Sequence[Any], names: Sequence[str], are_methods: bool = False
) -> None:
    """A legend under the plot, which the figure grows to hold."""
    shown = [short(name) for name in names]
    columns = max(1, min(5, 62 // (max(map(len, shown)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.17 * -(-len(names) // columns))
    legend = figure.legend(
        handles, shown, loc="outside lower center", ncols=columns, columnspacing=1.2
    )
    for text, name in zip(legend.get_texts(), names, strict=True) if are_methods else ():
        text.set(text=_typeset(name), parse_math=True)


def name_rows(axes: Axes, names: Sequence[str], are_methods: bool = False) -> None:
    """Label the rows 0, 1, ... from the top."""
    axes.set_yticks(range(len(names)), [short(name) for name in names])
    if are_methods:
        axes.set_yticklabels(map(_typeset, names), parse_math=True)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def short(name: str, limit: int = LONGEST_NAME) -> str:
    name = "".join(char if char.isprintable() else " " for char in name)
    return name if len(name) <= limit else f"{name[: limit - 1]}…"


def _typeset(name: str) -> str:
    """A method's name, for a text that parses formulas."""
    whole, cut = (
        with_formulas(short(name, limit), lambda part: part.replace("$", r"\$"))
        for limit in (4 * LONGEST_NAME, LONGEST_NAME)
    )
    return whole if re.search(r"(?<!\\)\$", whole) else cut


@styled
def drawn(figure: Figure, kind: str) -> bytes:
    """As `svg`, `pdf` or `png`, without the date."""
    buffer, undated = io.BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=200, metadata=undated.get(kind))
    return buffer.getvalue()
