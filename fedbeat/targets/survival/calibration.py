"""Survival curves for risks, fitted to counts of rows that the model was not trained on."""

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.targets.survival.grid import LifeTable

# The bins in which clients count risks. They are finest around 0, the risk of a typical row.
RISK_EDGES = np.sinh(np.linspace(-5, 5, 97)) / 8
# The precisions of the priors that keep curves as they were in training, all on the log scale: of
# the slope and the frailty, of the hazards' level, and of its change from one interval to the next.
SHAPE_PRECISION, LEVEL_PRECISION, CHANGE_PRECISION = 2.0, 2.0, 10.0
MAX_LOG_FACTOR = 5.0


def cumulative_hazards(baseline: Tensor, risks: Tensor, frailty: Tensor | float) -> Tensor:
    """Return minus the log of survival under a gamma frailty. The tensors' shapes broadcast.

    Args:
        baseline: The cumulative hazards at a risk of 0.
        frailty: Its variance. At 1 the odds are proportional, and towards 0 the hazards are.
    """
    scaled = frailty * baseline
    log_odds = scaled + torch.log(-torch.expm1(-scaled))
    return nn.functional.softplus(log_odds + risks, threshold=40) / frailty


@torch.inference_mode(False)
@torch.enable_grad()
def fit_curves(counts: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the likeliest baseline, [K], factor on the risks, and frailty.

    Args:
        counts: A `LifeTable` for each bin of `RISK_EDGES`, [bins, 2, K + 1].
        baseline: The cumulative hazards of all rows together, [K]. Over time they rise less than
            a typical row's, since those at a high risk go first.
    """
    from scipy.optimize import minimize  # It is slow to import, and `predict` does not need it.

    is_used = counts.any((1, 2))
    table = LifeTable(counts[is_used].astype(float))
    events, survivors = torch.tensor(table.events), torch.tensor(table.survivors.copy())
    risks = torch.tensor((RISK_EDGES[1:] + RISK_EDGES[:-1])[is_used, None] / 2)
    increments = torch.tensor(np.diff(baseline, prepend=0))

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = torch.tensor(point, requires_grad=True)
        shape, levels = logs[:2], logs[2:]
        slope, frailty = shape.exp()
        totals = cumulative_hazards((increments * levels.exp()).cumsum(0), slope * risks, frailty)
        hazards = nn.functional.pad(totals, (1, 0)).diff().clamp(min=1e-30)
        loss = (survivors * hazards - events * torch.log(-torch.expm1(-hazards))).sum()
        loss += SHAPE_PRECISION / 2 * shape.square().sum()
        loss += LEVEL_PRECISION / 2 * levels.mean().square()
        loss += CHANGE_PRECISION / 2 * levels.diff().square().sum()
        return loss.item(), torch.autograd.grad(loss, logs)[0].numpy()

    start = np.zeros(2 + len(baseline))
    bounds = [(-MAX_LOG_FACTOR, MAX_LOG_FACTOR)] * len(start)
    factors = np.exp(minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-8).x)
    return (increments.numpy() * factors[2:]).cumsum(), float(factors[0]), float(factors[1])


def risk_quantiles(counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the risks below which these shares of the counted rows lie."""
    rows_below = np.r_[0, counts.sum((1, 2)).cumsum()]
    return np.interp(shares * rows_below[-1], rows_below, RISK_EDGES)
