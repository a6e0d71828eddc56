"""Fitting survival curves to risks, from counts of rows that the model was not trained on."""

import numpy as np
from scipy.special import expit

from fedbeat.targets.survival_grid import LifeTable

# The bins in which clients count risks. They are finest around 0, the risk of a typical row.
RISK_EDGES = np.sinh(np.linspace(-5, 5, 97)) / 8
# The precision of the prior under which each interval keeps the hazard of all training rows.
INTERVAL_PRECISION = 2.0
NEWTON_STEPS = 30


def fit_hazards(counts: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the log-odds of an event in each interval as an intercept plus a slope times the risk.

    The slope changes steadily from the first interval to the last, and is never negative. So the
    curves suit proportional hazards, and also risks that fade with time.

    Args:
        counts: A `LifeTable` for each bin of `RISK_EDGES`, [bins, 2, K + 1].
        baseline: The log-odds that ignore the risk, [K].

    Returns:
        The intercepts and the slopes, each [K].
    """
    table, size = LifeTable(counts), len(baseline)
    bins, intervals = table.at_risk.nonzero()
    events, at_risk = table.events[bins, intervals], table.at_risk[bins, intervals]
    risks = (RISK_EDGES[bins] + RISK_EDGES[bins + 1]) / 2
    progress = np.linspace(0, 1, size)
    ends = np.stack([1 - progress, progress], 1)
    # The parameters: the first and the last slope less 1, their intercepts, and each interval's.
    design = np.hstack([risks[:, None] * ends[intervals], ends[intervals], np.eye(size)[intervals]])
    precision = np.diag([0.2] * 4 + [INTERVAL_PRECISION] * size)
    precision[:2, :2] += [[2, -2], [-2, 2]]  # Few events cannot tell the two slopes apart.

    parameters = np.zeros(4 + size)
    for _ in range(NEWTON_STEPS):
        hazards = expit(baseline[intervals] + risks + design @ parameters)
        gradient = design.T @ (at_risk * hazards - events) + precision @ parameters
        hessian = design.T * (at_risk * hazards * (1 - hazards)) @ design + precision
        # A slope at its bound of 0 stays there while the gradient pushes it down.
        is_free = np.r_[(parameters[:2] > -1) | (gradient[:2] < 0), np.ones(2 + size, bool)]
        step = np.linalg.solve(hessian[np.ix_(is_free, is_free)], gradient[is_free])
        parameters[is_free] -= step / max(1, np.abs(step).max())
        parameters[:2] = parameters[:2].clip(-1)
    return baseline + ends @ parameters[2:4] + parameters[4:], 1 + ends @ parameters[:2]


def risk_quantiles(counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the risks below which these shares of the counted rows lie."""
    rows_below = np.r_[0, counts.sum((1, 2)).cumsum()]
    return np.interp(shares * rows_below[-1], rows_below, RISK_EDGES)
