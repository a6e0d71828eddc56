"""The plot of the estimated transition matrix beside the true one."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from fedbeat.reports.plots.style import new_figure, shorten, with_style
from fedbeat.runs.run import Run

MAX_NAMED_CLASSES = 20


@with_style
def transition_plot(run: Run) -> Figure | None:
    """Plot heat maps of T. Row i is the mean of T(x) over the samples of class i."""
    arrays = run.arrays
    kinds = [kind for kind in ("estimated", "true") if f"{kind}_transition" in arrays]
    if not kinds:
        return None
    classes = [shorten(name, 11) for name in run.data["description"]["classes"]]
    rotate_labels = max(map(len, classes)) > 2
    figure = new_figure(2.7 if rotate_labels else 2.5)
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, kind in zip(panels, kinds, strict=True):
        matrix = np.array(arrays[f"{kind}_transition"], dtype=float)
        # On a linear scale the diagonal would leave the wrong labels all but white.
        image = axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.6, 0, 1), interpolation="none")
        axes.set(title=f"{kind} T", xlabel="given label")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, labelsize=7)
        if len(classes) <= MAX_NAMED_CLASSES:
            axes.set_xticks(range(len(classes)), classes, rotation=90 if rotate_labels else 0)
            axes.set_yticks(range(len(classes)), classes)
    panels[0].set_ylabel("true class" if "true" in kinds else "predicted class")
    colorbar_axes = panels[-1].inset_axes((1.05, 0, 0.05, 1))
    figure.colorbar(image, colorbar_axes, ticks=[0, 0.1, 0.25, 0.5, 1], format="%g")
    colorbar_axes.tick_params(labelsize=7)
    return figure
