"""How a number goes wrong: by a slipped decimal point, by another unit, or wildly.

A label is right, or is a right label times one of `FACTORS`, or is wild. Right labels scatter about
the prediction as the quartiles of the residuals say, which a few wrong labels do not move. How
often each factor occurs follows from a likelihood-ratio test, whose terms are sums over rows.

All values here are in spreads and are measured from zero, so that a factor multiplies them.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedbeat.targets import unit_ratios
from fedbeat.targets.number.grid import (
    CELLS,
    RESIDUAL_EDGES,
    count_residuals,
    interpolate_cells,
    interpolate_quantile,
    pool_neighbours,
)

POWERS_OF_TEN = (10, 100, 1000, 10**4, 10**6)
UNITS = (
    unit_ratios.POUNDS_PER_KG,
    unit_ratios.CM_PER_INCH,
    unit_ratios.FEET_PER_METRE,
    unit_ratios.KJ_PER_KCAL,
    unit_ratios.DAYS_PER_WEEK,
    unit_ratios.MONTHS_PER_YEAR,
    unit_ratios.GLUCOSE,
    unit_ratios.HOURS_PER_DAY,
    unit_ratios.DAYS_PER_MONTH,
    unit_ratios.CHOLESTEROL,
    unit_ratios.MINUTES_PER_HOUR,
    unit_ratios.CREATININE,
    unit_ratios.PSI_PER_MPA,
    unit_ratios.DAYS_PER_YEAR,
)
FACTORS = torch.tensor([*POWERS_OF_TEN, *UNITS], dtype=torch.float64)
FACTORS = torch.cat([FACTORS, 1 / FACTORS])
IS_DECIMAL = torch.tensor(2 * ([True] * len(POWERS_OF_TEN) + [False] * len(UNITS)))
# The shares of wrong labels that the test tries. The last stands for a whole client.
RATES = torch.tensor([0.003, 0.01, 0.03, 0.07, 0.15, 0.3, 0.995], dtype=torch.float64)
# The share of labels that is taken to have each slipped point without evidence, and to be wild.
BASE_RATE, WILD_RATE = 2e-4, 1e-3
# The shares of right labels in a wider tail that the test tries, and the widths of the wide parts.
TAIL_SHARES, TAIL_WIDTH, WILD_WIDTH = (0.01, 0.2), 4.0, 30.0
# What a factor must gain, in nats. A scatter of another shape gains a little on every row, so there
# is also a price for each wrong row. It is higher for a unit, or for one client alone.
MIN_EVIDENCE, DECIMAL_PRICE, UNIT_PRICE, CLIENT_PRICE = 8.0, 0.3, 1.0, 1.5
# The least scale of the scatter, and the least size of a prediction whose logarithm is taken.
MIN_SCALE, MIN_PREDICTION = 0.02, 0.1
# The share of its distance from the centre by which any prediction may be off.
EXTRAPOLATION_ERROR = 0.05
# A label of the rare sign agrees with a prediction that is within so many such errors of it.
OTHER_SIGN_SCALES = 4
# A kind of label, such as negative ones, is rare below this share.
RARE_SHARE = 0.02
# A centre of more spreads than this is so far from zero that logarithms would add nothing.
MAX_CENTRE_FOR_LOGS = 10.0
# Fewer rows than the first give no quartiles. A client tests no more rows than the second.
MIN_ROWS, MAX_TESTED_ROWS = 30, 2000


class Observed(NamedTuple):
    """Labels beside their predictions. All tensors are [N].

    Args:
        values: The labels, in float64.
        predictions: By a model that was not trained on them, measured from `centre`.
        centre: Where the usual value lies.
        is_small_whole: Whether the label is a small whole number in the user's units.
    """

    values: Tensor
    predictions: Tensor
    centre: float
    is_small_whole: Tensor

    def thinned(self, max_rows: int) -> "Observed":
        """Return at most so many of the rows that are not zero, evenly spaced."""
        kept = self.values.nonzero()[:, 0]
        kept = kept[:: max(1, math.ceil(len(kept) / max_rows))]
        return Observed(
            self.values[kept], self.predictions[kept], self.centre, self.is_small_whole[kept]
        )

    def least_scale(self, sign: int) -> Tensor:
        """Return the error, [N], that a prediction far from the centre may have by itself."""
        error = EXTRAPOLATION_ERROR * self.predictions.abs()
        size = (sign * (self.predictions + self.centre)).clamp(min=MIN_PREDICTION)
        return error / size if sign else error

    def transform(self, values: Tensor, sign: int) -> Tensor:
        """Return the residuals of `values`, [..., N]: of their logarithms, if they have a sign."""
        predicted = self.predictions + self.centre
        if not sign:
            return values - predicted
        ratios = (sign * values).clamp(min=1e-9) / (sign * predicted).clamp(min=MIN_PREDICTION)
        # A value of the other sign has no logarithm, and yet is right if the model predicts it.
        is_predicted = (values - predicted).abs() < OTHER_SIGN_SCALES * self.least_scale(0)
        return ratios.log().masked_fill((sign * values < 0) & is_predicted, 0)


class LabelCounts(NamedTuple):
    """How many labels are positive, negative or small whole numbers, and how many there are."""

    positive: int
    negative: int
    small_whole: int
    total: int


class Diagnosis(NamedTuple):
    """What may be wrong with each label. Both tensors are [N].

    Args:
        suspicion: The probability that the label is wrong.
        factors: The likeliest of `FACTORS`, or NaN where the label is likelier to be wild.
    """

    suspicion: Tensor
    factors: Tensor


def scatter_counts(rows: Observed) -> dict[str, Tensor]:
    """Return the counts from which `Slips.from_counts` follows. Zeros have no logarithm or slip."""
    is_zero = rows.values == 0
    counts = LabelCounts(
        positive=int((rows.values > 0).sum()),
        negative=int((rows.values < 0).sum()),
        small_whole=int(rows.is_small_whole.sum()),
        total=len(rows.values),
    )
    residuals = [
        count_residuals(rows.predictions[~is_zero], rows.transform(rows.values, sign)[~is_zero])
        for sign in (0, 1 if rows.centre >= 0 else -1)
    ]
    return {"label_counts": torch.tensor(counts), "scatter": torch.stack(residuals)}


@dataclass(frozen=True)
class Slips:
    """A model of right and wrong labels, in plain values.

    Args:
        sign: That of nearly all labels, whose logarithms are then compared. Otherwise 0.
        scatter: By cell, the median residual and a logistic scale below and above it, [C, 3].
        has_counts: Whether small whole numbers are common. Those are then taken as right.
        tail_share: One of `TAIL_SHARES`.
        rates: The share of labels that has each of `FACTORS`, beyond the base. None if untested.
    """

    sign: int
    scatter: list[list[float]]
    has_counts: bool
    tail_share: float = TAIL_SHARES[-1]
    rates: list[float] | None = None

    @classmethod
    def unfitted(cls) -> Self:
        """Return a model for want of counts, under which residuals are about a spread in size."""
        return cls(0, [[0.0, 0.5, 0.5]] * len(CELLS), has_counts=False)

    @classmethod
    def from_counts(cls, labels: LabelCounts, scatter: Tensor, centre: float) -> Self:
        """Return the scatter of right labels, from all clients' `scatter_counts`."""
        positive, negative, small_whole, rows = labels
        if positive + negative < MIN_ROWS:
            return cls.unfitted()
        sign, opposite = (1, negative) if centre >= 0 else (-1, positive)
        is_logarithmic = opposite <= RARE_SHARE * rows and abs(centre) <= MAX_CENTRE_FOR_LOGS
        counts = pool_neighbours(scatter[int(is_logarithmic)])
        low, median, high = (
            interpolate_quantile(counts, RESIDUAL_EDGES, share) for share in (0.25, 0.5, 0.75)
        )
        scales = (torch.stack([median - low, high - median]) / math.log(3)).clamp(min=MIN_SCALE)
        by_cell = torch.stack([median, *scales], 1).tolist()
        return cls(sign * is_logarithmic, by_cell, small_whole > RARE_SHARE * rows)

    def log_likelihoods(self, rows: Observed) -> Tensor:
        """Return the rows' total by tail share, factor and rate. The first rate is 0."""
        rates, totals = torch.cat([torch.zeros(1), RATES])[:, None], []
        for tail_share in TAIL_SHARES:
            right, by_factor, wild = replace(self, tail_share=tail_share)._densities(rows)
            mixtures = (1 - rates) * right + rates * by_factor[:, None] + WILD_RATE * wild
            totals.append(mixtures.clamp(min=1e-300).log().sum(-1))
        return torch.stack(totals)

    def fit_rates(self, log_likelihoods: Tensor, rows: int) -> Self:
        """Return the model with the factors that all clients' `log_likelihoods` bear out."""
        prices = torch.where(IS_DECIMAL, DECIMAL_PRICE, UNIT_PRICE)
        tail, rates = _test_factors(log_likelihoods[..., :-1], prices, rows)
        return replace(self, tail_share=TAIL_SHARES[tail], rates=rates.tolist())

    def for_client(self, log_likelihoods: Tensor, rows: int) -> Self:
        """Return the model with the rates that one client's own `log_likelihoods` call for."""
        shared = torch.tensor(self.rates, dtype=torch.float64)
        local = _test_factors(log_likelihoods, torch.tensor(CLIENT_PRICE), rows)[1]
        table = log_likelihoods[TAIL_SHARES.index(self.tail_share)]
        at_shared = table.gather(1, (shared[:, None] >= RATES).sum(1, keepdim=True))[:, 0]
        is_refuted = table[:, 0] - at_shared > MIN_EVIDENCE
        return replace(self, rates=local.maximum(shared * ~is_refuted).tolist())

    def diagnose(self, rows: Observed) -> Diagnosis:
        """Weigh each label's chances of being right, of having each factor, and of being wild."""
        rates = BASE_RATE * IS_DECIMAL + torch.tensor(self.rates or 0.0)
        right, by_factor, wild = self._densities(rows)
        wrong = torch.cat([rates[:, None] * by_factor, WILD_RATE * wild[None]])
        wrong *= ~(rows.is_small_whole & self.has_counts)
        right = right * (1 - rates.sum()).clamp(min=WILD_RATE)
        factors = torch.cat([FACTORS, torch.tensor([math.nan])])[wrong.argmax(0)]
        return Diagnosis(wrong.sum(0) / (right + wrong.sum(0)).clamp(min=1e-300), factors)

    def _densities(self, rows: Observed) -> tuple[Tensor, Tensor, Tensor]:
        """Return each label's density if it is right, [N], has each factor, [F, N], or is wild."""
        factors = torch.cat([torch.ones(1), FACTORS])[:, None]
        scatter = torch.tensor(self.scatter, dtype=torch.float64)
        median, below, above = interpolate_cells(scatter, rows.predictions).T
        least_scale = rows.least_scale(self.sign)
        below, above = below.maximum(least_scale), above.maximum(least_scale)
        deviations = rows.transform(rows.values / factors, self.sign) - median
        scales = torch.where(deviations < 0, below, above)
        densities = (1 - self.tail_share) * _logistic_density(deviations, scales)
        densities += self.tail_share * _logistic_density(deviations, TAIL_WIDTH * scales)
        if not self.sign:
            # Where right labels lie around zero, a small one is no sign of a slip.
            is_near_zero = (rows.predictions + rows.centre).abs() < 2 * (below + above)
            densities = (densities / factors).masked_fill((factors < 1) & is_near_zero, 0)
        wild_scale = WILD_WIDTH * (below + above) / 2
        wild = wild_scale / math.pi / (wild_scale.square() + deviations[0].square())
        is_sure = rows.is_small_whole & self.has_counts
        return densities[0], densities[1:] * ~is_sure, wild


def _logistic_density(deviations: Tensor, scales: Tensor) -> Tensor:
    tail = (-deviations.abs() / scales).sigmoid()
    return tail * (1 - tail) / scales


def _test_factors(log_likelihoods: Tensor, prices: Tensor, rows: int) -> tuple[int, Tensor]:
    """Return the likeliest tail share's position, and each factor's rate, [F].

    At most one factor upwards and one downwards get a rate. `prices` is [F], or one for all.
    """
    without_slips = log_likelihoods[:, 0, 0]
    by_rate, tails = log_likelihoods[..., 1:].max(0)
    with_slips, best_rates = by_rate.max(1)
    gains = with_slips - without_slips.max() - MIN_EVIDENCE * (2 - IS_DECIMAL.double())
    has_passed = gains > prices * RATES[best_rates] * rows
    tail, rates = int(without_slips.argmax()), torch.zeros_like(FACTORS)
    for is_on_side in (FACTORS < 1, FACTORS > 1):
        factor = gains.masked_fill(~is_on_side, -math.inf).argmax()
        if has_passed[factor]:
            tail, rates[factor] = int(tails[factor, best_rates[factor]]), RATES[best_rates[factor]]
    return tail, rates
