"""What noised releases cost, in Rényi differential privacy. Opacus does the arithmetic.

A budget is kept at one order, which follows from ε and δ alone. So each release may be planned in
the light of earlier ones (Feldman and Zrnic, 2021).
"""

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType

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

    @cache  # noqa: B019  A run has one budget, and asks the same at every step.
    def noise_for(self, share: float, steps: int = 1, rate: float = 1.0) -> float:
        """The least noise at which so many releases use this share of the budget."""
        low, high = 0.01, 1e6
        while high > low * 1.0001:
            middle = (low * high) ** 0.5
            is_enough = steps * self.share_of([(middle, rate)]) <= share * PLANNED
            low, high = (low, middle) if is_enough else (middle, high)
        return high

    def _room(self, order: int) -> float:
        return self.epsilon - _conversion(order, self.delta)


@cache
def opacus() -> ModuleType:
    """Loaded when it is needed. It would set up the root logger, were that without a handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        return import_module("opacus")
    finally:
        logging.root.removeHandler(handler)


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    if not releases:
        return 0.0
    return max(0.0, min(_cost(releases, order) + _conversion(order, delta) for order in ORDERS))


def _cost(releases: Iterable[Release], order: int) -> float:
    counts = Counter(map(tuple, releases))
    return sum(count * _divergence(*release, order) for release, count in counts.items())


@cache
def _divergence(noise: float, rate: float, order: int) -> float:
    compute_rdp = opacus().accountants.analysis.rdp.compute_rdp
    return float(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=float(order)))


@cache
def _conversion(order: int, delta: float) -> float:
    """What is added to a Rényi divergence to make it an ε."""
    get_privacy_spent = opacus().accountants.analysis.rdp.get_privacy_spent
    with warnings.catch_warnings(action="ignore"):  # It takes one order for too few.
        return float(get_privacy_spent(orders=order, rdp=0.0, delta=delta)[0])
