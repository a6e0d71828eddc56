"""The estimated transition matrix beside the true one."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from fedbeat.reports.plots.style import new_figure, short, styled
from fedbeat.runs.run import Run

MOST_CLASSES_NAMED = 20


@styled
def transition_plot(run: Run) -> Figure | None:
    """Heat maps of T(x), with row i the mean over the samples of class i."""
    arrays = run.arrays
    kinds = [kind for kind in ("estimated", "true") if f"{kind}_transition" in arrays]
    if not kinds:
        return None
    classes = [short(name, 11) for name in run.data["description"]["classes"]]
    upright = max(map(len, classes)) > 2
    figure = new_figure(2.5 + 0.2 * upright)
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, kind in zip(panels, kinds, strict=True):
        matrix = np.array(arrays[f"{kind}_transition"], dtype=float)
        # On a linear scale the diagonal would leave the wrong labels all but white.
        image = axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.6, 0, 1), interpolation="none")
        axes.set(title=f"{kind} T", xlabel="given label")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, labelsize=7)
        if len(classes) <= MOST_CLASSES_NAMED:
            axes.set_xticks(range(len(classes)), classes, rotation=90 * upright)
            axes.set_yticks(range(len(classes)), classes)
    panels[0].set_ylabel("true class" if "true" in kinds else "predicted class")
    scale = panels[-1].inset_axes((1.05, 0, 0.05, 1))
    figure.colorbar(image, scale, ticks=[0, 0.1, 0.25, 0.5, 1], format="%g")
    scale.tick_params(labelsize=7)
    return figure
