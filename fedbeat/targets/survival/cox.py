"""Cox's partial likelihood of one client's rows. Its sum over clients is stratified by client."""

from typing import Literal, NamedTuple

import numpy as np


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
    # By time, and at one time the events first. Those at risk at an event then follow its ties.
    order = np.lexsort((~is_event, times))
    inputs, times, is_event = inputs[order].astype(float), times[order], is_event[order]
    inputs -= inputs.mean(0)
    risks = inputs @ coefficients
    risks -= risks.max()
    weights = np.exp(risks)

    events = np.flatnonzero(is_event)
    first_tied = times.searchsorted(times[events])
    tie_counts = np.bincount(first_tied)[first_tied]
    share_gone = (events - first_tied) / tie_counts * (ties == "efron")
    # Sums of the weights and of the weighted inputs, from each row to the last.
    terms = weights[:, None] * np.c_[np.ones(len(times)), inputs]
    from_row = np.pad(terms, ((0, 1), (0, 0)))[::-1].cumsum(0)[::-1]
    tied = from_row[first_tied] - from_row[first_tied + tie_counts]
    at_risk = from_row[first_tied] - share_gone[:, None] * tied
    totals, means = at_risk[:, 0], at_risk[:, 1:] / at_risk[:, :1]

    # Each row's expected number of events, which spares a P × P matrix for every time.
    hazards = np.bincount(first_tied, 1 / totals, len(times)).cumsum()
    hazards[events] -= np.bincount(first_tied, share_gone / totals)[first_tied]
    return PartialLikelihood(
        float((risks[events] - np.log(totals)).sum()),
        (inputs[events] - means).sum(0),
        inputs.T * (weights * hazards) @ inputs - means.T @ means,
    )
