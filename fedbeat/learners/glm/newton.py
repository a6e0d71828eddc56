"""Newton's method on summed likelihoods, and the standard errors at its end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedbeat.learners.glm.families import Likelihood

# Each exchange tries these multiples of the step. That spares the round trips of a line search.
STEP_LENGTHS = np.array([0.3, 1.0, 2.5])
# The fit ends once the step's squared length, in standard errors, is below this.
MIN_DECREMENT = 1e-7
# A term is collinear if the terms before it leave less than this share of its information.
MIN_NEW_SHARE = 1e-10
# Below this share of the first information, an eigenvalue is rounding.
MIN_EIGENVALUE = 1e-13
# At a maximum, a further step changes no variance. Under separation, it multiplies some by e.
MAX_VARIANCE_CHANGE, MAX_STEP_IN_ERRORS = 0.01, 1e-3


def find_independent(information: np.ndarray, rows: int) -> np.ndarray:
    """Return whether each term adds anything to those before it, [P], by Gaussian elimination."""
    remainder, is_kept = information.copy(), np.zeros(len(information), bool)
    for term, total in enumerate(information.diagonal()):
        is_kept[term] = remainder[term, term] > MIN_NEW_SHARE * total + MIN_EIGENVALUE * rows
        if is_kept[term]:
            rest = remainder[term:, term:]
            rest -= np.outer(rest[0], rest[0] / rest[0, 0])
    return is_kept


@dataclass(frozen=True)
class Iterate:
    """Coefficients, [K], with all clients' sums there, and the root information at 0, [K]."""

    coefficients: np.ndarray
    sums: Likelihood
    scales: np.ndarray

    def inverse_root(self, floor: float = MIN_EIGENVALUE) -> np.ndarray:
        """Return R, [K, K], such that R Rᵀ is the inverse of the information."""
        values, vectors = np.linalg.eigh(self.sums.information / np.outer(self.scales, self.scales))
        return vectors / np.sqrt(values.clip(floor)) / self.scales[:, None]

    def step(self) -> np.ndarray:
        root = self.inverse_root()
        return root @ (self.sums.gradient @ root)

    def without(self, part: Likelihood) -> np.ndarray:
        """Return the coefficients after one step on all rows but those whose sums are `part`."""
        information = self.sums.information - part.information + np.diag(1e-8 * self.scales**2)
        return self.coefficients + np.linalg.solve(information, self.sums.gradient - part.gradient)


def maximize(
    start: Likelihood, evaluate: Callable[[np.ndarray], list[Likelihood]], max_exchanges: int
) -> Iterate:
    """Climb from the sums at 0 until one more step reaches the maximum.

    Args:
        evaluate: Returns all clients' sums at each of several coefficients, [M, K].
    """
    scales = np.sqrt(start.information.diagonal())
    best, reach = Iterate(np.zeros(len(scales)), start, scales), 1.0
    for _ in range(max_exchanges):
        step = best.step()
        if step @ best.sums.gradient < MIN_DECREMENT:
            break
        points = best.coefficients + reach * STEP_LENGTHS[:, None] * step
        tried = [Iterate(*pair, scales) for pair in zip(points, evaluate(points), strict=True)]
        winner = max([best, *tried], key=lambda iterate: float(iterate.sums.log_likelihood))
        best, reach = winner, reach / 20 if winner is best else 1.0
    return best


def find_settled(before: Iterate, last: Iterate, contrasts: np.ndarray) -> np.ndarray:
    """Return for each contrast, [T, K], whether it has a finite estimate that `last` has reached.

    `last` is one full step after `before`. The two floors expose a variance that rests on one.
    """
    earlier = np.square(contrasts @ before.inverse_root(10 * MIN_EIGENVALUE)).sum(1)
    variances = np.square(contrasts @ last.inverse_root()).sum(1)
    is_still = np.abs(contrasts @ last.step()) < MAX_STEP_IN_ERRORS * np.sqrt(variances)
    return is_still & (np.abs(variances / earlier - 1) < MAX_VARIANCE_CHANGE)
