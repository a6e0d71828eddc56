"""Telling high values from low ones, as FedCorr, FedNoRo and FedELC do with clients and losses."""

from collections import Counter

import numpy as np
from torch import Tensor


def in_upper_component(values: Tensor, fits: int = 1) -> np.ndarray:
    """Fit two Gaussians to the rows, [N] or [N, D], and return whether each is of the higher one.

    With several `fits`, each from another start, return the division that most of them find.
    """
    from sklearn.mixture import GaussianMixture

    if len(values.unique(dim=0)) < 2:
        return np.zeros(len(values), bool)
    points = values.double().numpy().reshape(len(values), -1)
    divisions: Counter[tuple[bool, ...]] = Counter()
    for seed in range(fits):
        mixture = GaussianMixture(2, random_state=seed).fit(points)
        divisions[tuple(mixture.predict(points) == mixture.means_.sum(1).argmax())] += 1
    return np.array(divisions.most_common(1)[0][0])
