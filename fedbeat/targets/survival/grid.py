"""The shared grid of times, and life tables on it. Only counts on this grid leave a client.

The grid's K times end K intervals, the first of which starts at 0. An event belongs to the interval
that holds it. A censored row counts as last seen at the nearest time of the grid. So an outcome is
the number of intervals that the row *survived*, and whether it had its event in the next one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbeat.targets.ranking import Z_95

MAX_INTERVALS = 32
# Intervals hold about equal shares of the events and, with this weight, of the censored rows.
CENSORED_WEIGHT = 0.25
# Follow-up ends where times jump by this factor, after many distinct times and most of the rows.
# What lies beyond is a code such as 9999, or in another unit.
JUMP_FACTOR, MIN_TIMES_BEFORE_JUMP, MAX_SHARE_AFTER_JUMP = 3, 20, 0.1


def round_up(times: np.ndarray) -> np.ndarray:
    """Round times up to two significant digits. Zero stays zero."""
    times = np.asarray(times, np.float64)
    exponents = np.floor(np.log10(np.where(times > 0, times, 1))) - 1
    digits = np.ceil(times / 10**exponents * (1 - 1e-6))  # In float32, 0.1 is just above 0.1.
    return np.where(exponents < 0, digits / 10**-exponents, digits * 10**exponents)


def choose_grid(
    events: Mapping[float, float], censored: Mapping[float, float], min_count: float
) -> list[float]:
    """Return the ends of intervals that each hold at least `min_count` rows.

    The grid ends with follow-up, which is the last time that so many rows reach.

    Args:
        events: The number of events at each rounded time, and `censored` that of the other rows.
    """
    times = np.array(sorted({*events, *censored}), float)
    counts = np.array([[side.get(time, 0) for time in times] for side in (events, censored)], float)
    rows = counts.sum(0)
    at_risk = rows[::-1].cumsum()[::-1]
    is_followed = at_risk >= min_count
    is_jump = (times[1:] > JUMP_FACTOR * times[:-1]) & (
        at_risk[1:] < MAX_SHARE_AFTER_JUMP * rows.sum()
    )
    is_jump[:MIN_TIMES_BEFORE_JUMP] = False
    if is_jump.any():
        is_followed &= at_risk - at_risk[is_jump.argmax() + 1] >= min_count
    if not is_followed.any():  # Too few rows to tell more than the order of magnitude.
        return [10 ** float(np.floor(np.log10(times.max(initial=0) or 1)))]

    shares = counts / counts.sum(1, keepdims=True).clip(1)
    mass = np.average(shares, 0, [1 - CENSORED_WEIGHT, CENSORED_WEIGHT]).cumsum()
    rows_so_far, last = rows.cumsum(), int(is_followed.sum()) - 1
    grid, used_rows, used_mass = list[float](), 0.0, 0.0
    for index in range(last):
        fair_share = (mass[last] - used_mass) / (MAX_INTERVALS - len(grid))
        # Events at time 0 get an interval of their own, so that survival at 0 is right.
        is_due = mass[index] - used_mass >= fair_share or times[index] == 0
        rows_around = rows_so_far[index] - used_rows, rows_so_far[last] - rows_so_far[index]
        if is_due and min(rows_around) >= min_count and len(grid) < MAX_INTERVALS - 1:
            grid.append(float(times[index]))
            used_rows, used_mass = rows_so_far[index], mass[index]
    return [*grid, float(times[last])]


def place_on_grid(grid: Sequence[float], labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many intervals each row survived, [N], and 1 if it had its event in the next.

    An event after the grid's end counts as censored there.

    Args:
        labels: Each row's time, and 1 for an event, [N, 2].
    """
    ends = torch.tensor(grid, dtype=torch.float32, device=labels.device)
    middles = ends - ends.diff(prepend=ends.new_zeros(1)) / 2
    times, is_event = labels[:, 0].float().contiguous(), labels[:, 1] > 0
    survived = torch.where(
        is_event, torch.bucketize(times, ends), torch.bucketize(times, middles, right=True)
    )
    return survived, (is_event & (survived < len(grid))).long()


@dataclass(frozen=True)
class LifeTable:
    """Rows by the intervals that they survived.

    Args:
        counts: [..., 2, K + 1]: the censored rows, and those with an event in the next interval.
    """

    counts: np.ndarray

    @property
    def events(self) -> np.ndarray:
        """The events in each interval, [..., K]."""
        return self.counts[..., 1, :-1]

    @property
    def survivors(self) -> np.ndarray:
        """The rows that were seen to survive each interval, [..., K]."""
        return self.counts.sum(-2)[..., :0:-1].cumsum(-1)[..., ::-1]

    @property
    def at_risk(self) -> np.ndarray:
        return self.events + self.survivors

    @property
    def kaplan_meier(self) -> np.ndarray:
        """The share without an event at the end of each interval, [..., K]."""
        return (1 - self.events / self.at_risk.clip(1)).cumprod(-1)

    @property
    def kaplan_meier_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The 95% interval of `kaplan_meier`, by Greenwood's variance on the log-log scale."""
        survival = self.kaplan_meier
        variance = (self.events / (self.at_risk * self.survivors).clip(1)).cumsum(-1)
        log_survival = np.log(survival.clip(1e-12, 1 - 1e-12))
        power = np.exp(Z_95 * np.sqrt(variance) / -log_survival)
        return survival**power, survival ** (1 / power)

    @property
    def followed(self) -> np.ndarray:
        """The chance of not being censored before each interval's end, [..., K]."""
        reached = self.counts.sum(-2)[..., ::-1].cumsum(-1)[..., :0:-1]
        return (self.at_risk / reached.clip(1)).cumprod(-1)
