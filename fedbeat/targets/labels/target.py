"""Any number of tags for each row, such as the topics of a text. Some tags may be missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedbeat.targets.classes import sum_over_classes
from fedbeat.targets.labels.calibration import choose_thresholds, fit_platt, given_shares
from fedbeat.targets.labels.metrics import (
    count_by_score,
    decision_counts,
    ranking_counts,
    summarize_tags,
)
from fedbeat.targets.target import Derivatives, Detail, MetricSums, PredictionOptions, Target

# It stands between a row's tags, and alone for a row that has none.
SEPARATOR = "|"
# The audit assumes that at least this share of the true tags is missing, and that this share of
# the rows has a tag too many.
ASSUMED_MISSING, ASSUMED_SPURIOUS = 0.1, 0.02


@dataclass(frozen=True)
class Labels(Target):
    """Labels are a 0 or 1 for each of L tags, [N, L]. Raw predictions are their log-odds.

    Args:
        names: The tags. The other fields come from calibration, with one entry a tag.
        slope: The log-odds of a true tag are an output times this, plus the tag's entry in
            `offsets`.
        thresholds: The probability from which a tag is predicted. By default it is 0.5.
        given_shares: The share of a tag's true rows that have it in the labels. By default it is 1.
    """

    names: Sequence[str] = ()
    slope: float = 1.0
    offsets: Sequence[float] = ()
    thresholds: Sequence[float] = ()
    given_shares: Sequence[float] = ()

    kind = "labels"
    prediction_options = ("probabilities", "threshold")

    # Reading

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        columns = {name: column for column, name in enumerate(self.names)}
        labels = torch.zeros(len(outcomes), self.outputs)
        for row, outcome in zip(labels.numpy(), outcomes, strict=True):
            row[[columns[name] for name in outcome.split(SEPARATOR) if name in columns]] = 1
        return labels

    def _join_names(self, has_tag: Tensor) -> list[str]:
        """Return each row's tags as one text, from [N, L]. A row without tags gets ""."""
        return [SEPARATOR.join(compress(self.names, row)) for row in has_tag.tolist()]

    # Learning

    @property
    def outputs(self) -> int:
        return len(self.names)

    def label_sums(self, labels: Tensor) -> Tensor:
        tagged = labels.count_nonzero(0)
        return torch.stack([len(labels) - tagged, tagged])

    def baseline(self, label_sums: Tensor) -> Tensor:
        return (label_sums + 1.0).log().diff(dim=0)[0]

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        # The last bits of torch's sigmoid and softplus depend on an entry's place in its tensor.
        raw, has_tag = raw.contiguous(), labels.T.contiguous()[:, None]
        lesser_odds = raw.abs().neg_().exp_()
        predicted = lesser_odds.where(raw < 0, 1).div_(1 + lesser_odds)
        losses = (raw.clamp(min=0) - raw * has_tag).add_(lesser_odds.log1p_())
        hessian = predicted * (1 - predicted)
        return Derivatives(sum_over_classes(losses), predicted - has_tag, hessian)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        log_odds = outputs[:, : self.outputs]
        return (nn.functional.softplus(log_odds) - labels * log_odds).sum(1)

    # Calibrating

    def calibration_sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"tag_counts": count_by_score(outputs[:, : self.outputs], labels)}

    def check_sums(self, labels: Tensor, given: Tensor, weights: Tensor) -> dict[str, Tensor]:
        true_tags, missing_tags = labels.double(), (labels > given).double()
        # A check has mended its own row, and stands for others that still lack the tag.
        other_rows = (weights - 1).clamp(min=0)
        return {
            "checked_tags": true_tags[weights > 0].sum(0),
            "true_tags": weights @ true_tags,
            "missing_tags": other_rows @ missing_tags,
        }

    def calibrated(self, totals: Mapping[str, Tensor]) -> Self:
        names = "checked_tags", "true_tags", "missing_tags"
        no_checks = torch.zeros(self.outputs, dtype=torch.float64)
        shares = given_shares(*(totals.get(name, no_checks).numpy() for name in names))
        counts = totals["tag_counts"].numpy()
        slope, offsets = fit_platt(counts, shares)
        return replace(
            self,
            slope=round(slope, 4),
            offsets=offsets.round(4).tolist(),
            thresholds=choose_thresholds(counts.sum(0), slope, offsets).round(4).tolist(),
            given_shares=shares.round(4).tolist(),
        )

    def bounded_terms(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return half of each row's tags, of their probabilities, and of 1, [N, 2L + 1]."""
        return torch.cat([labels, self.predict(outputs), torch.ones(len(labels), 1)], 1) / 2

    def calibrated_from_noised(self, totals: Tensor, noise: float) -> Self:
        """Shift each tag's log-odds, so that it is predicted about as often as it is given."""
        rows = totals[-1].clamp(min=0)
        counts = totals[:-1].view(2, -1).clamp(min=0).minimum(rows)
        given, predicted = (counts + 2 * noise) / (rows + 4 * noise)
        # F1 is best at half its own value: 0.5 for a perfect model, and this for a useless one.
        thresholds = (0.5 + given / (1 + given)) / 2
        offsets = given.logit() - predicted.logit()
        return replace(self, offsets=offsets.tolist(), thresholds=thresholds.tolist())

    # Predicting and scoring

    def predict(self, outputs: Tensor) -> Tensor:
        return self._log_odds(outputs).sigmoid()

    def prediction_columns(
        self, outputs: Tensor, options: PredictionOptions
    ) -> dict[str, list[Any]]:
        columns = {"label": self._join_names(self._choose_tags(outputs, options.threshold))}
        if not options.probabilities:
            return columns
        by_tag = self.predict(outputs).T.double().round(decimals=6).tolist()
        return columns | {
            f"p_{name}": cells for name, cells in zip(self.names, by_tag, strict=True)
        }

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        outputs, labels = outputs.cpu(), labels.cpu()
        log_odds = self._log_odds(outputs)
        return {
            "test_loss": (self.losses(log_odds, labels).sum(), len(labels)),
            "scored": (len(labels), None),
            **ranking_counts(log_odds, labels),
            **decision_counts(self._choose_tags(outputs), labels.bool()),
        }

    def summarize(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return summarize_tags(values) if "raw_tag_counts" in values else {}

    def _log_odds(self, outputs: Tensor) -> Tensor:
        """Return the calibrated log-odds of the true tags, [N, L]."""
        return self.slope * outputs[:, : self.outputs] + outputs.new_tensor(self.offsets or 0)

    def _choose_tags(self, outputs: Tensor, threshold: float | None = None) -> Tensor:
        """Return which tags are predicted, [N, L]: by one given threshold, or each by its own."""
        thresholds = (self.thresholds or 0.5) if threshold is None else threshold
        return self.predict(outputs) >= outputs.new_tensor(thresholds)

    # Auditing

    def suspicion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return 1 - (1 - self._mistake_probabilities(outputs, labels)).prod(1)

    def suggest(self, outputs: Tensor, labels: Tensor) -> list[str]:
        mistakes = self._mistake_probabilities(outputs, labels)
        is_changed = (mistakes > 0.5).scatter_(1, mistakes.argmax(1, keepdim=True), True)
        return [tags or SEPARATOR for tags in self._join_names(labels.bool() ^ is_changed)]

    def _mistake_probabilities(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the probability that each tag is wrongly absent or present, [N, L]."""
        log_odds = self._log_odds(outputs)
        given = outputs.new_tensor(self.given_shares or 1).clamp(max=1 - ASSUMED_MISSING)
        is_missing = log_odds + (1 - given).log()
        is_spurious = (ASSUMED_SPURIOUS / self.outputs / given).log() - log_odds
        return is_spurious.where(labels.bool(), is_missing).sigmoid()
