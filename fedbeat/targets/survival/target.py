"""A time to an event, which for some rows had not happened when they were last seen.

Risks are trained under proportional odds: the odds of an event by any time are those of all rows
together, times exp(risk). So a risk is a log odds ratio, and no log hazard ratio. The likelihood is
a sum over rows, and its derivatives are bounded, so that no single outcome pulls hard. Events in
one interval of the grid are tied, and enter by their exact probability of falling in that interval.
Calibration then refits the survival curves, anywhere from proportional hazards to proportional odds
and beyond.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn

from fedbeat.errors import require
from fedbeat.notices import Serious
from fedbeat.targets.survival.calibration import (
    RISK_EDGES,
    cumulative_hazards,
    fit_curves,
    risk_quantiles,
)
from fedbeat.targets.survival.checks import (
    describe_swapped_events,
    find_absurd_times,
    find_other_unit,
)
from fedbeat.targets.survival.grid import LifeTable, choose_grid, place_on_grid
from fedbeat.targets.survival.metrics import concordance, count_pairs, curve_metrics
from fedbeat.targets.target import (
    Derivatives,
    Detail,
    MetricSums,
    Miscoding,
    PredictionOptions,
    Target,
)

log = logging.getLogger(__name__)

# It follows the time of a row whose event was not seen, as in "245+".
CENSORED = "+"
RISK_BINS = 32
# The shares of rows below the middle of the first bin of risk, its end, the next middle, and so on.
RISK_SHARES = np.arange(1, 2 * RISK_BINS) / (2 * RISK_BINS)
# Made-up events and survivors in each interval, which keep its hazard between 0 and 1.
PRIOR_ROWS = 0.05
MAX_RISK, MAX_ODDS = 30.0, 1e12
# The model disputes an outcome that it gives less than this chance.
RARE = 1e-3
# After the end of follow-up, a time's chance falls with this power of the time.
TAIL_EXPONENT = 4.0
# Under ε, the baseline is calibrated by trying these shifts of all risks.
RISK_SHIFTS = (-1.5, 0.0, 1.5, 3.0)
# For concordance, a client compares up to this many of its rows one by one.
MAX_COMPARED_ROWS = 2000


@dataclass(frozen=True)
class Survival(Target):
    """Labels are a time and whether the event happened then, [N, 2]. The raw prediction is a risk.

    Args:
        times: The shared grid, [K]. Its last time is the end of follow-up.
        hazards: The cumulative hazard of all rows together at those times. Training starts there.
        event_share: The share of all rows that have an event.
        rows_so_far: The number of rows with a time up to each of the grid's, and then of all rows.
        calibrated_hazards: Once calibrated, the cumulative hazard at a risk of 0, [K]. Other risks'
            follow by `cumulative_hazards`, from the `frailty` and the risk times the `slope`.
        risks: Once calibrated, the risks at `RISK_SHARES` of the rows.
    """

    times: list[float] = field(default_factory=lambda: [1.0])
    hazards: list[float] = field(default_factory=lambda: [1.0])
    event_share: float = 0.5
    rows_so_far: list[int] = field(default_factory=list)
    calibrated_hazards: list[float] = field(default_factory=list)
    slope: float = 1.0
    frailty: float = 1.0
    risks: list[float] = field(default_factory=list)

    kind = "survival"
    prediction_names = ("risk",)
    prediction_options = ("times",)

    # Reading

    @classmethod
    def from_counts(
        cls, events: Mapping[float, float], censored: Mapping[float, float], min_count: float
    ) -> Self:
        """Return the target for all clients' numbers of events and censored rows by rounded time.

        Each interval of its grid holds at least `min_count` rows.
        """
        events, censored = (
            {time: count for time, count in side.items() if count > 0}
            for side in (events, censored)
        )
        grid = choose_grid(events, censored, min_count)
        outcomes = [(time, 1) for time in events] + [(time, 0) for time in censored]
        survived, is_event = place_on_grid(grid, torch.tensor(outcomes).float().view(-1, 2))
        counts = np.zeros((2, len(grid) + 1))
        cells = is_event.numpy(), survived.numpy()
        np.add.at(counts, cells, [*events.values(), *censored.values()])
        table = LifeTable(counts)
        hazards = np.log1p((table.events + PRIOR_ROWS) / (table.survivors + PRIOR_ROWS)).cumsum()
        event_share = sum(events.values()) / max(counts.sum(), 1)
        rows = Counter(events) + Counter(censored)
        rows_so_far = [
            round(sum(rows[time] for time in rows if time <= end)) for end in [*grid, math.inf]
        ]
        return cls(grid, hazards.tolist(), round(float(event_share), 2), rows_so_far)

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        pairs = [(float(text.removesuffix(CENSORED)), text[-1] != CENSORED) for text in outcomes]
        return torch.tensor(pairs, dtype=torch.float32).view(-1, 2)

    # Learning

    @property
    def outputs(self) -> int:
        return 1

    def label_sums(self, labels: Tensor) -> Tensor:
        """Return the numbers of rows and of events."""
        return torch.tensor([len(labels), int(labels[:, 1].sum())])

    def baseline(self, label_sums: Tensor) -> Tensor:
        return torch.zeros(1)

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        start_odds, end_odds, is_event = self._odds_around(labels, raw)
        odds_ratio = raw.clamp(-MAX_RISK, MAX_RISK).exp_()
        # The chances of reaching the row's last interval and, for an event, of surviving it.
        reached = (odds_ratio * start_odds).add_(1).reciprocal_()
        passed = (odds_ratio * end_odds).add_(1).reciprocal_().mul_(is_event)
        loss = (is_event / (odds_ratio * end_odds)).add_(1).div_(reached).log_()
        hessian = reached * (1 - reached) + passed * (1 - passed)
        return Derivatives(loss[0], 1 - reached - passed, hessian)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, less a term that no risk changes."""
        start_odds, end_odds, is_event = self._odds_around(labels, outputs)
        risks, softplus = outputs[:, 0], nn.functional.softplus
        return softplus(risks + start_odds.log()) + is_event * softplus(-risks - end_odds.log())

    # Calibrating

    def calibration_sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Count one client's outcomes by risk, unless they all seem coded in another way."""
        bins = RISK_EDGES[1:-1].searchsorted(_risks(outputs))
        counts = torch.from_numpy(self._count(bins, len(RISK_EDGES) - 1, labels))
        is_miscoded = self.find_miscoding(outputs, labels) is not None
        return {
            "outcomes": counts * (not is_miscoded),
            "miscoded": torch.tensor([int(is_miscoded)]),
        }

    def calibrated(self, totals: Mapping[str, Tensor]) -> Self:
        if miscoded := int(totals["miscoded"]):
            log.warning(
                Serious(
                    "At %d of the clients, the event seems coded the other way round, or the times "
                    "seem to be in another unit. Those rows are left out of the survival curves, "
                    "but did train the risks. `fedbeat audit` names the clients and the remedy."
                ),
                miscoded,
            )
        counts = totals["outcomes"].numpy(force=True)
        if not counts.any():
            return self
        hazards, slope, frailty = fit_curves(counts, np.array(self.hazards))
        risks = risk_quantiles(counts, RISK_SHARES).round(5).tolist()
        return replace(
            self, calibrated_hazards=hazards.tolist(), slope=slope, frailty=frailty, risks=risks
        )

    def bounded_terms(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each row's gradient at each of the `RISK_SHIFTS`, with a norm of at most 1."""
        raw = outputs[:, 0] + outputs.new_tensor(RISK_SHIFTS)[None, :, None]
        return self.derivatives(raw, labels).gradient[0].T / len(RISK_SHIFTS) ** 0.5

    def calibrated_from_noised(self, totals: Tensor, noise: float) -> Self:
        """Scale the baseline's odds by the likeliest shift, under a standard normal prior."""
        shifts = np.linspace(RISK_SHIFTS[0], RISK_SHIFTS[-1], 201)
        gradients = np.interp(shifts, RISK_SHIFTS, totals.numpy())
        shift = shifts[((gradients / noise) ** 2 + shifts**2).argmin()]
        hazards = self._hazards_at(np.array([shift]), self.times)
        return replace(self, calibrated_hazards=hazards.tolist())

    # Predicting and scoring

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, :1]

    def prediction_columns(
        self, outputs: Tensor, options: PredictionOptions
    ) -> dict[str, list[Any]]:
        columns = super().prediction_columns(outputs, options)
        survival = self.survival_at(_risks(outputs), options.times)
        for time, chances in zip(options.times, survival.T, strict=True):
            columns[f"survival_{time:.12g}"] = chances.round(6).tolist()
        return columns

    def survival_at(self, risks: np.ndarray, times: Sequence[float]) -> np.ndarray:
        """Return the chance of no event up to each time, [N, T]. No time may be after the grid."""
        end = self.times[-1]
        require(
            max(times, default=0) <= end,
            f"The time {max(times, default=0):.12g} is after the end of follow-up, so the data "
            f"cannot tell survival then. Give --times of at most {end:.12g}, in the unit of the "
            "training data's times.",
        )
        return np.exp(-self._hazards_at(risks[:, None], times))

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        risks = _risks(outputs)
        quantiles = np.array(self.risks) if self.risks else logit(RISK_SHARES)
        bins = quantiles[1::2].searchsorted(risks)
        counts = self._count(bins, RISK_BINS, labels)
        pair_counts = self._count_pairs(risks, bins, labels)
        # `summarize` replaces this concordance within the client by that over all clients' rows.
        index = concordance(counts, pair_counts)
        events = int(labels[:, 1].sum())
        weight = 0 if index is None else events
        sums: MetricSums = {
            "test_loss": (self.losses(outputs, labels).sum(), len(labels)),
            "concordance": (weight * (index or 0.0), weight),
        }
        if detail != "brief":
            sums["raw_outcome_counts"] = torch.from_numpy(counts), None
            sums["raw_pair_counts"] = torch.from_numpy(pair_counts), None
        if detail == "full":
            # A row is scored at the middle of its bin, so that these sums show no row's own risk.
            survivors = counts.sum((1, 2))[:, None] * self.survival_at(quantiles[::2], self.times)
            sums["raw_survivors"] = torch.from_numpy(survivors.round(4)), None
            sums |= {"scored": (len(labels), None), "events": (events, None)}
        return sums

    def summarize(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if "raw_outcome_counts" not in values:
            return {}
        counts = np.array(values["raw_outcome_counts"]).round().astype(int)
        index = concordance(counts, np.array(values["raw_pair_counts"]))
        metrics = {} if index is None else {"concordance": index}
        if "raw_survivors" not in values:
            return metrics
        predicted = np.array(values["raw_survivors"]) / counts.sum((1, 2)).clip(1)[:, None]
        return metrics | curve_metrics(counts, predicted, np.array(self.times))

    # Auditing

    def suspicion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Score how unlikely an event so early, or survival so long, is. Absurd times get 1."""
        scores = RARE / (RARE + np.minimum(*self._tail_chances(outputs, labels)))
        scores[list(self.explain_impossible(labels))] = 1
        return torch.from_numpy(scores).float()

    def suggest(self, outputs: Tensor, labels: Tensor) -> list[str]:
        """Suggest that a row with an early event was censored then. A time cannot be guessed."""
        so_early, so_late = self._tail_chances(outputs, labels)
        return [
            np.format_float_positional(time, trim="-") + CENSORED if is_early else ""
            for time, is_early in zip(_outcomes(labels)[0], so_early < so_late, strict=True)
        ]

    def explain_impossible(self, labels: Tensor) -> dict[int, str]:
        return find_absurd_times(_outcomes(labels)[0], self.times)

    def find_miscoding(self, outputs: Tensor, labels: Tensor) -> Miscoding | None:
        risks, (times, is_event) = _risks(outputs), _outcomes(labels)
        if found := find_other_unit(
            times, is_event, self.times, self.rows_so_far, self.event_share
        ):
            return found
        expected = self._hazards_at(risks, times).sum() / max(len(times), 1)
        finding = describe_swapped_events(risks, times, is_event, expected, self.event_share)
        return Miscoding(finding) if finding else None

    def _tail_chances(self, outputs: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the chances of an event as early as each row's, and of surviving as long, [N]."""
        risks, (times, is_event) = _risks(outputs), _outcomes(labels)
        # An event counts with all others of its interval, which may be at the very same time.
        grid = np.array([0, *self.times])
        survived = place_on_grid(self.times, labels.cpu())[0].numpy()
        ends = grid[(survived + 1).clip(max=len(self.times))]
        so_early = np.where(is_event, -np.expm1(-self._hazards_at(risks, ends)), 1)
        so_early[times > grid[-1]] = 1
        so_late = np.exp(-self._hazards_at(risks, grid[survived]) * (survived > 0))
        overshoot = times.astype(float).clip(grid[-1]) / grid[-1] if grid[-1] else 1
        return so_early, so_late * overshoot**-TAIL_EXPONENT

    # On the grids

    def _odds_around(self, labels: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the odds of an event by the start and the end of each row's last interval, [N].

        They hold at a risk of 0. The third result is 1 for the rows with an event in that interval.
        """
        survived, is_event = place_on_grid(self.times, labels)
        dtype = torch.promote_types(like.dtype, torch.float32)
        hazards = torch.tensor([0, *self.hazards], dtype=dtype, device=like.device)
        odds = hazards.expm1().clamp(1 / MAX_ODDS, MAX_ODDS)
        return odds[survived], odds[survived + is_event], is_event.to(odds)

    def _hazards_at(self, risks: np.ndarray, times: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the cumulative hazards for risks and times whose shapes broadcast.

        The baseline is linear between the times of the grid, and flat after them.
        """
        known = [0, *self.times], [0, *(self.calibrated_hazards or self.hazards)]
        baseline, scaled = torch.tensor(np.interp(times, *known)), torch.tensor(self.slope * risks)
        return cumulative_hazards(baseline, scaled, self.frailty).numpy()

    def _count(self, bins: np.ndarray, bin_count: int, labels: Tensor) -> np.ndarray:
        """Return a `LifeTable` for each bin of risk, [bins, 2, K + 1]."""
        survived, is_event = map(Tensor.numpy, place_on_grid(self.times, labels.cpu()))
        counts = np.zeros((bin_count, 2, len(self.times) + 1), np.int64)
        np.add.at(counts, (bins, is_event, survived), 1)
        return counts

    def _count_pairs(self, risks: np.ndarray, bins: np.ndarray, labels: Tensor) -> np.ndarray:
        """Return `count_pairs` of the rows as they are, and as they are on the grids, [2, 2]."""
        compared = slice(None, None, math.ceil(len(risks) / MAX_COMPARED_ROWS) or 1)
        labels = labels[compared].cpu()
        survived, is_event = map(Tensor.numpy, place_on_grid(self.times, labels))
        exact = count_pairs(*_outcomes(labels), risks[compared])
        coarse = count_pairs(survived + is_event, is_event > 0, bins[compared])
        return np.stack([exact, coarse])


def _risks(outputs: Tensor) -> np.ndarray:
    return outputs[:, 0].double().numpy(force=True)


def _outcomes(labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' times, [N], and whether each is that of an event."""
    times, events = labels.numpy(force=True).T
    return times, events > 0
