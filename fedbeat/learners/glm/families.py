"""The likelihood of a regression for each kind of outcome, in float64.

Inputs are [N, P]. Coefficients are flat, [O · P], one output after another.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import special

from fedbeat.data.schema import Schema
from fedbeat.errors import UserError
from fedbeat.targets.classes import Classes
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival
from fedbeat.targets.survival.cox import partial_likelihood, score_residuals


class Likelihood(NamedTuple):
    """The log-likelihood, its gradient, and minus its Hessian. All add up over clients."""

    log_likelihood: np.ndarray
    gradient: np.ndarray
    information: np.ndarray


class Family(ABC):
    """A kind of regression.

    Attributes:
        ratio: What the exponential of a coefficient is called, if it has a meaning.
        centre: What was subtracted from the outcomes before they were divided by `spread`.
    """

    title: str
    ratio: str | None = None
    has_intercept = True
    centre, spread = 0.0, 1.0
    correction = "with the factor G/(G−1) · (N−1)/(N−K), as in statsmodels"

    @property
    def prefixes(self) -> list[str]:
        """What the names of each output's terms start with."""
        return [""]

    @abstractmethod
    def likelihood(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        """Return the sums over one client's rows."""

    @abstractmethod
    def scores(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return each row's part of the gradient, [N, O · P]."""

    def network_outputs(self, predictors: np.ndarray) -> np.ndarray:
        """Map linear predictors, [N, O], linearly to the target's outputs, [N, W]."""
        return predictors

    def dispersion(self, log_likelihood: float, freedom: int) -> float:
        """Return the factor on the inverse information that makes it the covariance."""
        return 1.0

    def quantile(self, freedom: int) -> float:
        """Return the half-width of a 95% interval, in standard errors."""
        return float(special.ndtri(0.975))

    def cluster_factor(self, rows: int, groups: int, size: int) -> float:
        """Return the small-sample factor on the cluster-robust covariance of so many terms."""
        return groups / (groups - 1) * (rows - 1) / (rows - size)


@dataclass(frozen=True)
class Multinomial(Family):
    """The log-odds of each class against the first. Outcomes are class numbers, [N]."""

    classes: tuple[str, ...]

    ratio = "odds ratio"

    @property
    def title(self) -> str:  # type: ignore[override]
        first, second, *others = self.classes
        if others:
            return f"Multinomial regression of each class against '{first}'"
        return f"Logistic regression of '{second}' against '{first}'"

    @property
    def prefixes(self) -> list[str]:
        return [f"{name}: " for name in self.classes[1:]] if len(self.classes) > 2 else [""]

    def network_outputs(self, predictors: np.ndarray) -> np.ndarray:
        return np.pad(predictors, ((0, 0), (1, 0)))

    def likelihood(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        logs = self._log_probabilities(x, coefficients)
        chances, outputs = np.exp(logs[:, 1:]), len(self.classes) - 1
        information = np.zeros((outputs, x.shape[1], outputs, x.shape[1]))
        for i, j in combinations_with_replacement(range(outputs), 2):
            weights = chances[:, i] * ((i == j) - chances[:, j])
            information[i, :, j] = information[j, :, i] = x.T * weights @ x
        gradient = (self._residuals(logs, y).T @ x).ravel()
        square = information.reshape(len(gradient), -1)
        return Likelihood(logs[np.arange(len(y)), y].sum(), gradient, square)

    def scores(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        residuals = self._residuals(self._log_probabilities(x, coefficients), y)
        return (residuals[:, :, None] * x[:, None]).reshape(len(x), len(coefficients))

    def _log_probabilities(self, x: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        logits = self.network_outputs(x @ coefficients.reshape(-1, x.shape[1]).T)
        return special.log_softmax(logits, 1)

    def _residuals(self, log_probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (np.eye(len(self.classes))[y] - np.exp(log_probabilities))[:, 1:]


@dataclass(frozen=True)
class Gaussian(Family):
    """Least squares. Outcomes have the value in their first column, [N, 1 or more]."""

    centre: float = 0.0
    spread: float = 1.0

    title = "Linear regression"

    def likelihood(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        residuals = self._residuals(x, y, coefficients)
        return Likelihood(-residuals @ residuals / 2, residuals @ x, x.T @ x)

    def scores(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return self._residuals(x, y, coefficients)[:, None] * x

    def dispersion(self, log_likelihood: float, freedom: int) -> float:
        return abs(2 * log_likelihood / freedom)

    def quantile(self, freedom: int) -> float:
        return float(special.stdtrit(freedom, 0.975))

    def _residuals(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return (y[:, 0] - self.centre) / self.spread - x @ coefficients


@dataclass(frozen=True)
class Cox(Family):
    """Proportional hazards. Outcomes are a time, and 1 for an event, [N, 2]."""

    title = "Cox regression, stratified by client, with Efron's rule for ties"
    ratio = "hazard ratio"
    has_intercept = False
    correction = "without a small-sample factor, as in lifelines unless times are tied"

    def likelihood(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        sums = partial_likelihood(x, y[:, 0], y[:, 1] > 0, coefficients)
        return Likelihood(*map(np.asarray, sums))

    def scores(self, x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return score_residuals(x, y[:, 0], y[:, 1] > 0, coefficients)

    def cluster_factor(self, rows: int, groups: int, size: int) -> float:
        return 1.0


def family_for(schema: Schema) -> Family:
    """Return the regression that suits the schema's target."""
    match schema.target:
        case Classes():
            return Multinomial(tuple(schema.classes))
        case Number(centre=centre, spread=spread):
            return Gaussian(centre, spread)
        case Survival():
            return Cox()
    raise UserError(
        "GLM takes one outcome for each row, and these rows have several labels. Give each label "
        "a column of its own, and fit one at a time. Or use --method Auto."
    )
