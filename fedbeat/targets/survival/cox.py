"""Cox's partial likelihood of one client's rows. Its sum over clients is stratified by client."""

from typing import Literal, NamedTuple

import numpy as np

# Relative to the highest risk. The sum over the rows at risk must not round to zero.
MIN_LOG_WEIGHT = -600


class PartialLikelihood(NamedTuple):
    """The log-likelihood at P coefficients, its gradient, [P], and minus its Hessian, [P, P]."""

    log_likelihood: float
    gradient: np.ndarray
    information: np.ndarray


def partial_likelihood(
    inputs: np.ndarray,
    times: np.ndarray,
    is_event: np.ndarray,
    coefficients: np.ndarray,
    ties: Literal["efron", "breslow"] = "efron",
) -> PartialLikelihood:
    """Return the partial log-likelihood and its derivatives, in O(N log N + N P²).

    A row that is censored at an event's time is at risk then. Rows without any event give zeros.

    Args:
        inputs: [N, P].
        times: [N], like `is_event`.
        ties: Under Efron's rule, events at one time leave the rows at risk in equal parts. Under
            Breslow's, they all stay until the last has happened.
    """
    size = len(coefficients)
    if not is_event.any():
        return PartialLikelihood(0.0, np.zeros(size), np.zeros((size, size)))
    sets = _RiskSets(inputs, times, is_event, coefficients, ties)
    # Each row's expected number of events spares a P × P matrix for every time.
    expected = sets.expected(np.ones((len(sets.events), 1)))[:, 0]
    return PartialLikelihood(
        float((sets.risks[sets.events] - np.log(sets.totals)).sum()),
        (sets.inputs[sets.events] - sets.means).sum(0),
        sets.inputs.T * expected @ sets.inputs - sets.means.T @ sets.means,
    )


def score_residuals(
    inputs: np.ndarray, times: np.ndarray, is_event: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return each row's part of the gradient under Efron's rule, [N, P], for robust errors."""
    if not is_event.any():
        return np.zeros(inputs.shape)
    sets = _RiskSets(inputs, times, is_event, coefficients, "efron")
    expected = sets.expected(np.c_[np.ones(len(sets.events)), sets.means])
    scores = expected[:, 1:] - expected[:, :1] * sets.inputs
    tied_means = sets.sum_by_time(sets.means)[sets.first_tied] / sets.tie_counts[:, None]
    scores[sets.events] += sets.inputs[sets.events] - tied_means
    return scores[sets.order.argsort()]


class _RiskSets:
    """The rows in the `order` of time, and for each of E events the sums over the rows at risk."""

    def __init__(
        self,
        inputs: np.ndarray,
        times: np.ndarray,
        is_event: np.ndarray,
        coefficients: np.ndarray,
        ties: str,
    ) -> None:
        # At one time the events come first. Those at risk at an event then follow its ties.
        self.order = order = np.lexsort((~is_event, times))
        self.inputs, times = inputs[order] - inputs.mean(0, float), times[order]
        risks = self.inputs @ coefficients
        self.risks = (risks - risks.max()).clip(MIN_LOG_WEIGHT)
        self.weights = np.exp(self.risks)[:, None]

        self.events = np.flatnonzero(is_event[order])
        self.first_tied = first_tied = times.searchsorted(times[self.events])
        self.tie_counts = np.bincount(first_tied)[first_tied]
        self.share_gone = ((self.events - first_tied) / self.tie_counts * (ties == "efron"))[
            :, None
        ]
        # Sums of the weights and of the weighted inputs, from each row to the last.
        terms = self.weights * np.c_[np.ones(len(times)), self.inputs]
        from_row = np.pad(terms, ((0, 1), (0, 0)))[::-1].cumsum(0)[::-1]
        tied = from_row[first_tied] - from_row[first_tied + self.tie_counts]
        at_risk = from_row[first_tied] - self.share_gone * tied
        self.totals, self.means = at_risk[:, 0], at_risk[:, 1:] / at_risk[:, :1]

    def sum_by_time(self, values: np.ndarray) -> np.ndarray:
        """Add up the events' values, [E, K], in the first row of their time, [N, K]."""
        sums = np.zeros((len(self.order), values.shape[1]))
        np.add.at(sums, self.first_tied, values)
        return sums

    def expected(self, values: np.ndarray) -> np.ndarray:
        """Sum the events' values, [E, K], weighted by each row's chance of being that event."""
        shares = values / self.totals[:, None]
        sums = self.sum_by_time(shares).cumsum(0)
        sums[self.events] -= self.sum_by_time(self.share_gone * shares)[self.first_tied]
        return self.weights * sums
