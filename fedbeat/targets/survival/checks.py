"""Outcomes that cannot be true: absurd times, and a client with another unit or swapped events."""

import math
from collections.abc import Sequence

import numpy as np

from fedbeat.targets.survival.cox import partial_likelihood
from fedbeat.targets.target import Miscoding

# What registers write for an unknown time.
UNKNOWN_TIME_CODES = [10**digits - 1 for digits in range(3, 8)]
# A time is absurd from this many times the end of follow-up, or later if times have a long tail.
MIN_ABSURD_FACTOR = 3
MIN_CLIENT_ROWS = 20
MIN_Z_SCORE = 2.5
# A share of events is far from another by the first number, and close to it within the second.
FAR_SHARE, CLOSE_SHARE = 0.4, 0.25
UNIT_RATIOS = {
    7.0: "weeks and days",
    12.0: "years and months",
    30.4375: "months and days",
    365.25: "years and days",
}
# Another unit moves these quantiles alike. Sicker patients move the median, but not the follow-up.
UNIT_QUANTILES = (0.5, 0.9)
MIN_UNIT_RATIO = 5
# Two figures are alike within this factor.
ALIKE_FACTOR = 2
# A client with more of all rows sets the unit. Of two equal clients, the shorter times are named.
MAX_SHARE_IF_SHORTER, MAX_SHARE_IF_LONGER = 0.67, 0.45


def find_absurd_times(times: np.ndarray, grid: Sequence[float]) -> dict[int, str]:
    """Return, by their positions, the times that are absurd beside all others, with the reason."""
    ends = [end for end in grid if end > 0]
    if len(ends) < 2:
        return {}
    last = ends[-1]
    factor = max(MIN_ABSURD_FACTOR, (last / ends[-3:][0]) ** 2)
    is_code = np.isin(times, UNKNOWN_TIME_CODES) & (times > 2 * ends[-2])
    reasons = {}
    for row in np.flatnonzero(is_code | (times > factor * last)).tolist():
        reasons[row] = (
            f"The time {times[row]:.7g} looks like a code for an unknown time."
            if is_code[row]
            else f"The time is {times[row] / last:,.0f} times the end of follow-up, {last:.12g}. "
            "It may be in another unit."
        )
    return reasons


def find_other_unit(
    times: np.ndarray,
    is_event: np.ndarray,
    grid: Sequence[float],
    rows_so_far: Sequence[int],
    overall_share: float,
) -> Miscoding | None:
    """Test whether one client's times, [N], are all shorter or longer than the other clients'.

    Its share of events must be like the others', since a brief follow-up also gives short times.

    Args:
        rows_so_far: The rows of all clients up to each time of the grid, and in all, [K + 1].
        overall_share: The share of events among the rows of all clients.
    """
    total = max(rows_so_far, default=0)
    if not MIN_CLIENT_ROWS <= len(times) < MAX_SHARE_IF_SHORTER * total:
        return None
    if not overall_share / ALIKE_FACTOR < is_event.mean() < overall_share * ALIKE_FACTOR:
        return None
    other_rows = rows_so_far[:-1] - (times[:, None] <= np.array(grid, times.dtype)).sum(0)
    other_shares = np.maximum.accumulate([0, *other_rows]) / (total - len(times))
    usual = np.interp(UNIT_QUANTILES, other_shares, [0, *grid])
    found = np.quantile(times, UNIT_QUANTILES)
    if min(usual[0], found[0]) == 0:
        return None
    ratios = usual / found
    is_shorter = ratios.min() > MIN_UNIT_RATIO
    is_longer = ratios.max() < 1 / MIN_UNIT_RATIO and len(times) < MAX_SHARE_IF_LONGER * total
    if not (is_shorter or is_longer) or ratios.max() > ALIKE_FACTOR * ratios.min():
        return None
    log_ratio = abs(np.log(ratios).mean())
    factor = min(UNIT_RATIOS, key=lambda ratio: abs(math.log(ratio) - log_ratio))
    return Miscoding(
        f"Its times are about {math.exp(log_ratio):,.0f} times as "
        f"{'short' if is_shorter else 'long'} as the other clients', with a similar share of "
        f"events. They may be in another unit: {UNIT_RATIOS[factor]} differ by {factor:g}.",
        factor if is_shorter else 1 / factor,
    )


def describe_swapped_events(
    risks: np.ndarray,
    times: np.ndarray,
    is_event: np.ndarray,
    expected_share: float,
    overall_share: float,
) -> str | None:
    """Say why one client's events seem to be its censored rows, or return None if they do not.

    There are two signs. Higher risks go with being censored, and early. Or the client's share of
    events mirrors the others', which neither its risks nor its follow-up explain. The second sign
    shows also in few rows, and where the model has learnt the client's mistake.

    Args:
        risks: Out of fold, [N], like `times` and `is_event`.
        expected_share: The events that the model expects within these rows' times, per row.
        overall_share: The share of events among the rows of all clients.
    """
    if len(risks) < MIN_CLIENT_ROWS:
        return None
    share = float(is_event.mean())
    gap, gap_if_swapped = abs(share - overall_share), abs(1 - share - overall_share)
    claim = "Its event may be coded the other way round."
    shares = f"{share:.0%} of its rows have an event, against {overall_share:.0%} at all clients."

    as_coded, if_swapped = (_score_test(risks, times, side) for side in (is_event, ~is_event))
    # With all times equal, the test only compares the risks of the two sides.
    by_side = _score_test(risks, np.zeros(len(times)), is_event)
    is_reversed = by_side < -MIN_Z_SCORE and if_swapped > max(as_coded, 0) + MIN_Z_SCORE
    if is_reversed and gap_if_swapped < gap + CLOSE_SHARE / 2:
        return (
            f"Its rows at a higher risk are censored sooner (z = {if_swapped:.1f}), and have fewer "
            f"events (z = {by_side:.1f}). {shares} {claim}"
        )
    surplus = math.copysign(1, share - overall_share) * (share - expected_share)
    if min(gap, surplus) > FAR_SHARE and gap_if_swapped < CLOSE_SHARE:
        return f"{shares} Neither its rows' risks nor their times explain that. {claim}"
    return None


def _score_test(risks: np.ndarray, times: np.ndarray, is_event: np.ndarray) -> float:
    """Return the z-score for a higher risk going with an earlier event: Cox's test of no effect."""
    _, gradient, information = partial_likelihood(risks[:, None], times, is_event, np.zeros(1))
    return float(gradient[0] / math.sqrt(max(information[0, 0], 1e-9)))
