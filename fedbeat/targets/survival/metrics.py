"""Concordance, the Brier score and Kaplan-Meier curves, from counts that clients can add up.

The counts are [B, 2, K + 1]: a `LifeTable` for each of B bins of rising risk.
"""

from typing import Any

import numpy as np

from fedbeat.targets.survival.grid import LifeTable

# The first of these numbers of risk groups is taken that leaves no group with too few rows.
GROUP_COUNTS, MIN_GROUP_ROWS = (4, 2, 1), 10
# Means over time end where censoring leaves less than this share, which would weigh too much.
MIN_FOLLOWED = 0.1
# With this many pairs, half of what they say about the grid's error is carried over to other pairs.
PRIOR_PAIRS = 1000


def count_pairs(times: np.ndarray, is_event: np.ndarray, risks: np.ndarray) -> np.ndarray:
    """Return twice the concordant pairs of rows, and the comparable ones, [2], as Harrell does.

    Tied risks count a half. A row that is censored at an event's time is compared with it, and two
    events at one time are not.
    """
    event_times, event_risks = times[is_event, None], risks[is_event, None]
    is_later = (times > event_times) | ((times == event_times) & ~is_event)
    parts = is_later & (risks < event_risks), is_later & (risks <= event_risks), is_later
    lower, lower_or_tied, pairs = map(np.count_nonzero, parts)
    return np.array([lower + lower_or_tied, pairs])


def concordance(counts: np.ndarray, pair_counts: np.ndarray) -> float | None:
    """Return Harrell's concordance over the pairs of all rows, or None if there is no pair.

    Pairs of two clients are known only on the grids of time and risk. The pairs within clients are
    known both ways, and show what the grids lose. So the result is exact for one small client.

    Args:
        pair_counts: [2, 2]: `count_pairs` within clients, exactly and on the grids.
    """
    table = LifeTable(counts.astype(float))
    survivors = table.survivors
    twice_lower = 2 * survivors.cumsum(0) - survivors
    on_grid = np.array([(table.events * part).sum() for part in (twice_lower, survivors.sum(0))])
    exact, coarse = pair_counts
    scale = 1 + (on_grid[1] - coarse[1]) / (coarse[1] + PRIOR_PAIRS)
    twice_concordant, pairs = on_grid + scale * (exact - coarse)
    return float(np.clip(twice_concordant / 2 / pairs, 0, 1)) if pairs > 0 else None


def brier_scores(counts: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the Brier score at each time, [K], with rows weighted for censoring as Graf does.

    Args:
        predicted: Each bin's predicted survival, [B, K].
    """
    table, followed = LifeTable(counts), LifeTable(counts.sum(0)).followed.clip(1e-12)
    errors = (table.events / followed).cumsum(1) * predicted**2
    errors += table.survivors / followed * (1 - predicted) ** 2
    return errors.sum(0) / counts.sum()


def curve_metrics(counts: np.ndarray, predicted: np.ndarray, grid: np.ndarray) -> dict[str, Any]:
    """Return the Brier score, the calibration error, and the curves of the risk groups, [G, K].

    Both errors are means over time, up to `brier_until`. Too few rows for a group get no curves.

    Args:
        predicted: Each bin's predicted survival, [B, K].
    """
    overall = LifeTable(counts.sum(0))
    is_followed = overall.at_risk > 0
    if not is_followed.any():
        return {}
    last = max(int(np.sum(overall.followed >= MIN_FOLLOWED)) - 1, 0)
    durations = np.diff(grid, prepend=0).clip(1e-30) * (grid <= grid[last])
    brier = brier_scores(counts, predicted)
    guess_brier = brier_scores(counts, overall.kaplan_meier)

    bin_sizes = counts.sum((1, 2))
    group_count = _count_groups(bin_sizes)
    group_counts, sizes, survivors = (
        by_bin.reshape(group_count, -1, *by_bin.shape[1:]).sum(1)
        for by_bin in (counts, bin_sizes, bin_sizes[:, None] * predicted)
    )
    groups, expected = LifeTable(group_counts), survivors / sizes.clip(1)[:, None]
    is_known = groups.at_risk > 0
    gaps = np.abs(expected - groups.kaplan_meier)
    low, high = groups.kaplan_meier_interval
    means = {
        "brier": float(np.average(brier, weights=durations)),
        "brier_until": float(grid[last]),
        "guess_brier": float(np.average(guess_brier, weights=durations)),
        "calibration_error": float(np.average(gaps, weights=groups.at_risk * durations)),
    }
    if sizes.sum() < MIN_GROUP_ROWS:
        return means
    return means | {
        "curve_times": grid.tolist(),
        "brier_by_time": _to_lists(brier, is_followed),
        "group_sizes": sizes.tolist(),
        "predicted_survival": _to_lists(expected, is_known),
        "kaplan_meier": _to_lists(groups.kaplan_meier, is_known),
        "kaplan_meier_low": _to_lists(low, is_known),
        "kaplan_meier_high": _to_lists(high, is_known),
    }


def _count_groups(bin_sizes: np.ndarray) -> int:
    """Return into how many groups the bins of risk can be merged. A group may be empty."""
    for count in GROUP_COUNTS:
        sizes = bin_sizes.reshape(count, -1).sum(1)
        if sizes[sizes > 0].min() >= MIN_GROUP_ROWS:
            break
    return count


def _to_lists(values: np.ndarray, is_known: np.ndarray) -> list[Any]:
    """Return rounded values as nested lists, with None for those that are not known."""
    return np.ma.array(values.round(5), mask=~is_known).tolist()
