"""What noised releases cost, in Rényi differential privacy. Opacus does the arithmetic.

A budget is kept at one order, which follows from ε and δ alone. So each release may be planned in
the light of earlier ones (Feldman and Zrnic, 2021).
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

ORDERS = (*range(2, 64), *range(64, 256, 8), *range(256, 1025, 64))
# A run plans to spend this share, so that rounding never takes it over.
PLANNED = 0.999

# The noise's deviation over the most that one unit can change, and the chance that a unit is in.
Release = Sequence[float]


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    @cached_property
    def order(self) -> int:
        """The one that allows the most plain Gaussian releases."""
        return max(ORDERS, key=lambda order: self._room(order) / order)

    def share_of(self, releases: Iterable[Release]) -> float:
        """How much of the budget they use. Above 1, they exceed it."""
        return _cost(releases, self.order) / self._room(self.order)

    def noise_for(self, share: float, steps: int = 1, rate: float = 1.0) -> float:
        """The least noise at which so many releases use this share of the budget."""
        low, high = 0.01, 1e6
        while high > low * 1.0001:
            middle = (low * high) ** 0.5
            is_enough = steps * self.share_of([(middle, rate)]) <= share * PLANNED
            low, high = (low, middle) if is_enough else (middle, high)
        return high

    def _room(self, order: int) -> float:
        return self.epsilon - _epsilon(0.0, order, self.delta)


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    if not releases:
        return 0.0
    return max(0.0, min(_epsilon(_cost(releases, order), order, delta) for order in ORDERS))


def _cost(releases: Iterable[Release], order: int) -> float:
    counts = Counter(map(tuple, releases))
    return sum(count * _divergence(*release, order) for release, count in counts.items())


@cache
def _divergence(noise: float, rate: float, order: int) -> float:
    from opacus.accountants.analysis.rdp import compute_rdp

    return float(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=float(order)))


def _epsilon(cost: float, order: int, delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):  # It takes one order for too few.
        return float(get_privacy_spent(orders=order, rdp=cost, delta=delta)[0])
