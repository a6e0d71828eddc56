"""The colours, fonts, legends and labels that all plots share."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.formulas import escape_outside_formulas

# Okabe and Ito's colours, which stay apart under colour blindness, and a few more.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
COLOURS += ["#332288", "#882255", "#999933", "#44aa99"]
GREYS = ("#111111", "#555555", "#888888", "#b0b0b0")
WIDTH, HEIGHT = 4.8, 3.1  # In inches.
LETTERS_PER_LINE = 62  # About this many small letters fit across a figure.
MAX_NAME_LENGTH = 22

# Keyword arguments of `Axes.plot`.
LineStyle = dict[str, Any]

RC_PARAMS: Any = {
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
with_style = matplotlib.rc_context(
    RC_PARAMS
)  # A decorator, which leaves the user's own settings alone.


def new_figure(height: float = HEIGHT) -> Figure:
    return Figure((WIDTH, height), dpi=130, layout="constrained")


def line_styles(comparison: Comparison) -> dict[str, LineStyle]:
    """Return each method's style, which is the same in every plot. Bounds are grey and dashed."""
    colours, greys = cycle(COLOURS), cycle(GREYS)
    return {
        method: {"color": next(greys), "linestyle": "--", "linewidth": 1.1}
        if method in comparison.bounds
        else {"color": next(colours), "linestyle": "-", "linewidth": 1.6}
        for method in comparison.methods
    }


def add_legend(
    figure: Figure, handles: Sequence[Any], names: Sequence[str], has_formulas: bool = False
) -> None:
    """Add a legend under the plot, and make the figure taller to hold it."""
    labels = [shorten(name) for name in names]
    column_letters = max(map(len, labels)) + 6
    num_columns = max(1, min(5, LETTERS_PER_LINE // column_letters))
    num_rows = math.ceil(len(names) / num_columns)
    figure.set_figheight(figure.get_figheight() + 0.17 * num_rows)
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=num_columns, columnspacing=1.2
    )
    if has_formulas:
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=_to_mathtext(name), parse_math=True)


def label_rows(axes: Axes, names: Sequence[str], has_formulas: bool = False) -> None:
    """Put the names on the y axis at 0, 1, ..., with the first name at the top."""
    axes.set_yticks(range(len(names)), [shorten(name) for name in names])
    if has_formulas:
        axes.set_yticklabels(map(_to_mathtext, names), parse_math=True)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def shorten(name: str, limit: int = MAX_NAME_LENGTH) -> str:
    """Return the name on one line, cut to `limit` characters."""
    name = "".join(char if char.isprintable() else " " for char in name)
    return name if len(name) <= limit else f"{name[: limit - 1]}…"


def _to_mathtext(name: str) -> str:
    """Return a name as mathtext. A name may be longer if it has a formula, which shrinks."""

    def escape(text: str) -> str:
        return text.replace("$", r"\$")

    long_label = escape_outside_formulas(shorten(name, 4 * MAX_NAME_LENGTH), escape)
    has_formula = re.search(r"(?<!\\)\$", long_label)
    return long_label if has_formula else escape_outside_formulas(shorten(name), escape)


@with_style
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return the figure as `svg`, `pdf` or `png`. It has no date, so its bytes repeat."""
    buffer = io.BytesIO()
    without_date = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=file_format, dpi=200, metadata=without_date.get(file_format))
    return buffer.getvalue()
