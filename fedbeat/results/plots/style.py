"""The look that all plots share."""

import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbeat.results.comparison import Comparison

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


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """A legend under the plot, which the figure grows to hold."""
    names = [short(name) for name in names]
    columns = max(1, min(5, 62 // (max(map(len, names)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.17 * -(-len(names) // columns))
    figure.legend(handles, names, loc="outside lower center", ncols=columns, columnspacing=1.2)


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows 0, 1, ... from the top."""
    axes.set_yticks(range(len(names)), [short(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def short(name: str, limit: int = LONGEST_NAME) -> str:
    name = "".join(char if char.isprintable() else " " for char in name)
    return name if len(name) <= limit else f"{name[: limit - 1]}…"


@styled
def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
