"""The accountant: what noised releases cost, in Rényi differential privacy, by Opacus.

A budget is kept at one Rényi order, which follows from ε and δ alone. So each release may be
planned in the light of earlier ones (Feldman and Zrnic, 2021).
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
PLANNED_SHARE = 0.999

# A release is a pair. Its noise multiplier is the noise's standard deviation over the most that one
# unit can change. Its sampling rate is the chance that a unit takes part.
Release = Sequence[float]


@dataclass(frozen=True)
class Budget:
    """A limit of (ε, δ) on a series of releases."""

    epsilon: float
    delta: float

    @cached_property
    def order(self) -> int:
        """The Rényi order that allows the most plain Gaussian releases."""
        return max(ORDERS, key=lambda order: self._max_divergence(order) / order)

    def share_of(self, releases: Iterable[Release]) -> float:
        """Return the share of the budget that the releases use. Above 1, they exceed it."""
        return _total_divergence(releases, self.order) / self._max_divergence(self.order)

    @cache  # noqa: B019  A run has one budget, and asks the same at every step.
    def noise_for(self, share: float, steps: int = 1, rate: float = 1.0) -> float:
        """Return the least noise multiplier at which `steps` releases fit in this share.

        It is found by bisection, to within 0.01%. `rate` is the releases' sampling rate.
        """
        low, high = 0.01, 1e6
        while high > low * 1.0001:
            middle = (low * high) ** 0.5
            is_enough = steps * self.share_of([(middle, rate)]) <= share * PLANNED_SHARE
            low, high = (low, middle) if is_enough else (middle, high)
        return high

    def _max_divergence(self, order: int) -> float:
        return self.epsilon - _epsilon_offset(order, self.delta)


@cache
def import_opacus() -> ModuleType:
    """Import Opacus, which is slow to load, without letting it configure the root logger."""
    handler = logging.NullHandler()  # Opacus leaves a root logger with a handler alone.
    logging.root.addHandler(handler)
    try:
        return import_module("opacus")
    finally:
        logging.root.removeHandler(handler)


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    """Return the ε that the releases have spent, at the Rényi order that gives the least."""
    if not releases:
        return 0.0
    bounds = (
        _total_divergence(releases, order) + _epsilon_offset(order, delta) for order in ORDERS
    )
    return max(0.0, min(bounds))


def _total_divergence(releases: Iterable[Release], order: int) -> float:
    counts = Counter(map(tuple, releases))
    return sum(count * _divergence(*release, order) for release, count in counts.items())


@cache
def _divergence(noise: float, rate: float, order: int) -> float:
    compute_rdp = import_opacus().accountants.analysis.rdp.compute_rdp
    return float(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=float(order)))


@cache
def _epsilon_offset(order: int, delta: float) -> float:
    """Return what is added to a Rényi divergence to make it an ε."""
    get_privacy_spent = import_opacus().accountants.analysis.rdp.get_privacy_spent
    with warnings.catch_warnings(action="ignore"):  # Opacus warns when given a single order.
        return float(get_privacy_spent(orders=order, rdp=0.0, delta=delta)[0])
