"""The probabilities and thresholds of the true tags, from counts of tags of which some are missing.

A true tag is taken to be given with a probability that depends on the tag, and not on the input.
So P(given) = share · P(true), as in Elkan and Noto (2008), and checked rows tell the share.
"""

import numpy as np
from scipy.special import expit, log_expit

from fedbeat.targets.labels.metrics import bin_centres

# A tag's share leans on that of all tags as much as on this many checks of its own.
PRIOR_CHECKS = 30
# The share of all tags leans on 1 in the same way, so that a few checks change little.
OVERALL_PRIOR_CHECKS = 5
# The L2 penalties on the log of the slope, and on each tag's offset from that of its share.
SLOPE_PENALTY, OFFSET_PENALTY = 10.0, 4.0
# A model that knows nothing would get its best F1 by giving every rare tag to every row.
MIN_THRESHOLD = 0.05


def given_shares(checked: np.ndarray, true: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Return the share of each tag's true rows that have it in the labels. All shapes are [L].

    Args:
        checked: The checked rows that truly have the tag.
        true: The rows that those stand for, and `missing` those among them that still lack it.
    """
    overall = missing.sum() / max(true.sum(), 1)
    overall *= checked.sum() / (checked.sum() + OVERALL_PRIOR_CHECKS)
    by_tag = missing / true.clip(min=1)
    return 1 - (checked * by_tag + PRIOR_CHECKS * overall) / (checked + PRIOR_CHECKS)


def fit_platt(counts: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the slope and the offsets, [L], that turn outputs into the log-odds of the true tags.

    Args:
        counts: The rows without and with each tag, by their output, [2, L, bins].
        shares: The `given_shares`, [L].
    """
    from scipy.optimize import minimize  # It is slow to import, and `predict` does not need it.

    untagged, tagged = counts
    centres, expected_offsets = bin_centres(counts.shape[2]), -np.log(shares)
    with np.errstate(divide="ignore"):
        log_missing = np.log1p(-shares)[:, None]

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_slope, deviations = point[0], point[1:]
        scaled = np.exp(log_slope) * centres
        log_odds = scaled + (expected_offsets + deviations)[:, None]
        log_untagged = np.logaddexp(log_expit(-log_odds), log_missing + log_expit(log_odds))
        loss = -(tagged * log_expit(log_odds) + untagged * log_untagged).sum()
        loss += (SLOPE_PENALTY * log_slope**2 + OFFSET_PENALTY * deviations @ deviations) / 2
        true_rows = tagged + untagged * expit(log_odds + log_missing)
        errors = (tagged + untagged) * expit(log_odds) - true_rows
        by_slope = (errors * scaled).sum() + SLOPE_PENALTY * log_slope
        return loss, np.append(by_slope, errors.sum(1) + OFFSET_PENALTY * deviations)

    point = minimize(loss_and_gradient, np.zeros(1 + len(shares)), jac=True, method="L-BFGS-B").x
    return float(np.exp(point[0])), expected_offsets + point[1:]


def choose_thresholds(rows: np.ndarray, slope: float, offsets: np.ndarray) -> np.ndarray:
    """Return each tag's threshold for F1, [L], from the rows by their output, [L, bins].

    On calibrated probabilities, the best threshold is half of the best F1 (Lipton, Elkan and
    Narayanaswamy, 2014). A tag gets the mean of its own best threshold and that of micro F1.
    """
    if not rows.any():
        return np.full(len(offsets), 0.5)
    probabilities = expit(slope * bin_centres(rows.shape[1]) + offsets[:, None])
    overall = _best_expected_f1(rows.reshape(1, -1), probabilities.reshape(1, -1))
    return ((_best_expected_f1(rows, probabilities) + overall) / 4).clip(min=MIN_THRESHOLD)


def _best_expected_f1(rows: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the F1 at the best threshold, [L], for rows with these probabilities, [L, bins]."""
    order = (-probabilities).argsort(1)
    flagged = np.take_along_axis(rows, order, 1).cumsum(1)
    hits = np.take_along_axis(rows * probabilities, order, 1).cumsum(1)
    return (2 * hits / (flagged + hits[:, -1:]).clip(min=1)).max(1)
