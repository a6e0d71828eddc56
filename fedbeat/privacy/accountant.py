"""The accountant: what noised releases cost.

Releases that take all units are together one Gaussian release, whose ε is known exactly. Once any
release samples its units, all are counted in Rényi differential privacy, by Opacus.

Either budget is a limit on one sum, which follows from ε and δ alone. So each release may be
planned in the light of earlier ones (for Rényi's, Feldman and Zrnic, 2021).
"""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType

from scipy.special import log_ndtr

ORDERS = (*range(2, 64), *range(64, 256, 8), *range(256, 1025, 64))
# A run plans to spend this share, so that rounding never takes it over.
PLANNED_SHARE = 0.999

# A release is a pair. Its noise multiplier is the noise's standard deviation over the most that one
# unit can change. Its sampling rate is the chance that a unit takes part.
Release = Sequence[float]


@dataclass(frozen=True)
class Budget:
    """A limit of (ε, δ) on a series of releases. Its shares are those of a Rényi divergence."""

    epsilon: float
    delta: float

    @cached_property
    def exact(self) -> "ExactBudget":
        """The same limit, for releases of which none samples its units."""
        return ExactBudget(self.epsilon, self.delta)

    def allows(self, releases: Sequence[Release]) -> bool:
        """Return whether the releases keep to the limit, by the exact bound where that holds."""
        return (self.exact if _is_full_batch(releases) else self).share_of(releases) <= 1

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


class ExactBudget(Budget):
    """A budget for full-batch releases alone. Its shares are those of the largest μ² that fits."""

    def share_of(self, releases: Iterable[Release]) -> float:
        releases = list(releases)
        assert _is_full_batch(releases), "The exact bound does not hold for sampled releases."
        ratio = _total_mu(releases) / self._max_mu
        return ratio * ratio

    @cached_property
    def _max_mu(self) -> float:
        return _bisect(lambda mu: _gaussian_delta(mu, self.epsilon) > self.delta)[0]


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
    """Return the ε that the releases have spent: the exact one, or the least Rényi bound."""
    if not releases:
        return 0.0
    if _is_full_batch(releases):
        mu = _total_mu(releases)
        return _bisect(lambda epsilon: _gaussian_delta(mu, epsilon) <= delta)[1]
    bounds = (
        _total_divergence(releases, order) + _epsilon_offset(order, delta) for order in ORDERS
    )
    return max(0.0, min(bounds))


def _is_full_batch(releases: Iterable[Release]) -> bool:
    return all(rate == 1 for _, rate in releases)


def _total_mu(releases: Iterable[Release]) -> float:
    """Return μ, such that full-batch releases reveal just as much as one with noise 1/μ."""
    return math.hypot(*(1 / noise for noise, _ in releases))


def _gaussian_delta(mu: float, epsilon: float) -> float:
    """Return the δ of one release with noise 1/μ: Φ(μ/2 − ε/μ) − exp(ε) · Φ(−μ/2 − ε/μ)."""
    upper, lower = mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu
    return math.exp(log_ndtr(upper)) - math.exp(epsilon + log_ndtr(lower))


def _bisect(holds: Callable[[float], bool]) -> tuple[float, float]:
    """Return a close pair of numbers between which a condition turns true as its argument rises."""
    low, high = 0.0, 1.0
    while not holds(high):
        low, high = high, 2 * high
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low, high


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
