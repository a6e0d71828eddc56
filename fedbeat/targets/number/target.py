"""A number for each row, predicted by its mean and a 90% interval."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedbeat.targets.number import intervals
from fedbeat.targets.number.grid import CELLS, count_residuals, interpolate_cells
from fedbeat.targets.number.metrics import error_metrics, error_sums, residual_arrays
from fedbeat.targets.number.slips import (
    MAX_TESTED_ROWS,
    LabelCounts,
    Observed,
    Slips,
    scatter_counts,
)
from fedbeat.targets.number.units import find_other_unit
from fedbeat.targets.target import Derivatives, Detail, MendableTarget, MetricSums, Miscoding

# Huber's threshold for mended labels, in spreads. It is so far out that the fit is a mean.
MENDED_THRESHOLD = 128.0
# A wild label is only replaced if it is more spreads than this from the centre.
MIN_WILD_DISTANCE = 10.0
# Whole numbers up to this may be counts or grades, which have no unit or decimal point.
MAX_SMALL_WHOLE = 5
# From a centre of this many spreads on, float32 would lose a prediction's digits.
MAX_CENTRE_FOR_FLOAT32 = 100


@dataclass(frozen=True)
class Number(MendableTarget):
    """Labels and raw predictions are values less their `centre`, over their `spread`, [N].

    The loss is Huber's. Calibration takes three passes: they find how right labels scatter, which
    wrong factors occur, and the intervals.

    Args:
        threshold: The error, in spreads, beyond which the loss grows linearly.
        slips: The fields of `Slips`, from the first pass on.
        half_widths: Those of the intervals, by cell of `grid`, for an error size of 1. With None
            they are infinite.
        is_never_negative: Whether no label was negative, so that no prediction is.
        exact_inputs: A number is often linear in its inputs, which shrinking them would hide.
    """

    centre: float = 0.0
    spread: float = 1.0
    threshold: float = 1.0
    slips: dict[str, Any] | None = None
    half_widths: list[float] | None = None
    is_never_negative: bool = False
    exact_inputs: float = 5.0

    kind = "number"
    prediction_names = ("value", "low", "high")
    calibration_passes = 3
    has_quadratic_loss = True
    error_outputs = 1

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        values = torch.tensor(list(map(float, outcomes)), dtype=torch.float64)
        return ((values - self.centre) / self.spread).float()

    # Learning

    @property
    def outputs(self) -> int:
        return 1

    @property
    def derivative_bound(self) -> float:
        return self.threshold

    def label_sums(self, labels: Tensor) -> Tensor:
        """Return the number of rows, and the sum of the clipped labels, shifted above zero."""
        shifted = labels.clamp(-self.threshold, self.threshold) + self.threshold + 1
        return torch.stack([torch.tensor(len(labels)), (1000 * shifted).round().long().sum()])

    def baseline(self, label_sums: Tensor) -> Tensor:
        rows, thousandths = label_sums.tolist()
        return torch.tensor([thousandths / 1000 / rows - self.threshold - 1 if rows else 0.0])

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        residuals = raw - labels
        gradient = residuals.clamp(-self.threshold, self.threshold)
        # The loss is capped, since learners sum it in 64-bit integers.
        loss = gradient * (residuals.clamp_(-1e4, 1e4) - gradient / 2)
        return Derivatives(loss[0], gradient, torch.ones_like(raw))

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.huber_loss(outputs[:, 0], labels.to(outputs), "none", self.threshold)

    def dispersion(self, mean_loss: float) -> float:
        """Return the variance of the residuals, which is twice the mean loss."""
        return max(2 * mean_loss, 1e-6)

    # Mending wrong labels

    def for_screening(self) -> "RoughNumber":
        return RoughNumber(self.centre, self.spread)

    def for_mended_labels(self) -> Self:
        return replace(self, threshold=MENDED_THRESHOLD)

    def mend(self, outputs: Tensor, labels: Tensor) -> Tensor:
        rows = self._observe(outputs, labels)
        mended = self._mend_slips(rows, self._client_slips(self._test_sums(rows)))
        is_unchanged = mended == rows.values - rows.centre
        return labels.where(is_unchanged, mended.where(mended.isfinite(), rows.predictions).float())

    def suspicion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._slips.diagnose(self._observe(outputs, labels)).suspicion.float()

    def suggest(self, outputs: Tensor, labels: Tensor) -> list[str]:
        """Undo each label's likeliest factor. A wild label has no suggestion."""
        rows = self._observe(outputs, labels)
        values = self.spread * rows.values / self._slips.diagnose(rows).factors
        # Labels are float32, whose digits beyond the sixth are noise.
        return [
            "" if math.isnan(value) else f"{float(f'{value:.6g}'):.15g}"
            for value in values.tolist()
        ]

    def find_miscoding(self, outputs: Tensor, labels: Tensor) -> Miscoding | None:
        return find_other_unit(self._observe(outputs, labels), self._slips)

    # Calibrating

    def calibration_sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        rows = self._observe(outputs, labels)
        if self.slips is None:
            return scatter_counts(rows)
        sums = self._test_sums(rows)
        if self._slips.rates is None:
            return sums
        mended = self._mend_slips(rows, self._client_slips(sums))
        errors = self.spread * (mended - rows.predictions).abs() / _error_sizes(outputs).cpu()
        edges, is_kept = intervals.error_edges(self.spread), mended.isfinite()
        counts = intervals.count_errors(rows.predictions[is_kept], errors[is_kept], edges)
        return sums | {"errors": counts}

    def calibrated(self, totals: Mapping[str, Tensor]) -> Self:
        if self.slips is None:
            counts = LabelCounts(*totals["label_counts"].tolist())
            slips = Slips.from_counts(counts, totals["scatter"], self._scaled_centre)
            is_never_negative = counts.positive >= intervals.MIN_CLIENT_ROWS and not counts.negative
            return replace(self, slips=vars(slips), is_never_negative=is_never_negative)
        if self._slips.rates is None:
            slips = self._slips.fit_rates(totals["log_likelihoods"], int(totals["tested_rows"]))
            return replace(self, slips=vars(slips))
        widths = intervals.shared_half_widths(totals["errors"], intervals.error_edges(self.spread))
        return replace(self, half_widths=widths.tolist() if widths.isfinite().all() else None)

    def for_client(self, sums: Mapping[str, Tensor]) -> Self:
        if self.half_widths is None:
            return self
        shared = torch.tensor(self.half_widths, dtype=torch.float64)
        edges = intervals.error_edges(self.spread)
        widths = intervals.client_half_widths(sums["errors"], edges, shared)
        return replace(self, slips=vars(self._client_slips(sums)), half_widths=widths.tolist())

    def bounded_terms(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a 1 in the bin of each row's absolute error."""
        bins = torch.bucketize((outputs[:, 0] - labels).abs(), intervals.NOISED_EDGES[1:-1])
        return torch.eye(len(intervals.NOISED_EDGES) - 1)[bins]

    def calibrated_from_noised(self, totals: Tensor, noise: float) -> Self:
        """Give all intervals one width, unless the noise hides it."""
        half_width = self.spread * intervals.noised_half_width(totals, noise)
        is_known = math.isfinite(half_width)
        return replace(self, half_widths=[half_width] * len(CELLS) if is_known else None)

    # Predicting and scoring

    def predict(self, outputs: Tensor) -> Tensor:
        """Return each row's mean and the ends of its interval, [N, 3], in the user's units."""
        is_far = abs(self._scaled_centre) > MAX_CENTRE_FOR_FLOAT32
        scaled = outputs[:, 0].double() if is_far else outputs[:, 0].float()
        value = self.centre + self.spread * scaled
        half_width = self._half_widths_at(scaled) * _error_sizes(outputs).to(scaled)
        columns = torch.stack([value, value - half_width, value + half_width], 1)
        return columns.clamp(min=0) if self.is_never_negative else columns

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        outputs, labels, rows = outputs.cpu(), labels.cpu().double(), len(labels)
        value, low, high = ((self.predict(outputs).double() - self.centre) / self.spread).T
        sums = error_sums(labels - value, labels)
        sums["test_loss"] = self.losses(outputs.double(), labels).sum(), rows
        if self.half_widths is not None:
            is_covered = (low - 1e-6 <= labels) & (labels <= high + 1e-6)
            sums["coverage"] = is_covered.sum(), rows
            sums["scaled_interval_width"] = (high - low).sum(), rows
        if detail == "full":
            sums["scored"] = rows, None
            sums["scaled_residual_counts"] = count_residuals(value, labels - value), None
        return sums

    def summarize(self, values: Mapping[str, Any]) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if "scaled_error" in values:
            metrics |= error_metrics(values, self.spread)
        if "scaled_interval_width" in values:
            metrics["interval_width"] = self.spread * values["scaled_interval_width"]
        if "scaled_residual_counts" in values:
            counts = torch.tensor(values["scaled_residual_counts"])
            metrics |= residual_arrays(counts, self.centre, self.spread)
        return metrics

    @property
    def _scaled_centre(self) -> float:
        return self.centre / self.spread

    @property
    def _slips(self) -> Slips:
        return Slips.unfitted() if self.slips is None else Slips(**self.slips)

    def _half_widths_at(self, scaled: Tensor) -> Tensor:
        if self.half_widths is None:
            return torch.full_like(scaled, math.inf)
        return interpolate_cells(scaled.new_tensor(self.half_widths), scaled)

    def _observe(self, outputs: Tensor, labels: Tensor) -> Observed:
        values = labels.cpu().double() + self._scaled_centre
        as_written = self.spread * values
        tolerance = 1e-6 * (abs(self.centre) + MAX_SMALL_WHOLE)
        nearest = as_written.round().clamp(-MAX_SMALL_WHOLE, MAX_SMALL_WHOLE)
        is_small_whole = (as_written - nearest).abs() < tolerance
        values = values.masked_fill(is_small_whole & (nearest == 0), 0)
        return Observed(values, outputs[:, 0].cpu().double(), self._scaled_centre, is_small_whole)

    def _test_sums(self, rows: Observed) -> dict[str, Tensor]:
        tested = rows.thinned(MAX_TESTED_ROWS)
        return {
            "log_likelihoods": self._slips.log_likelihoods(tested),
            "tested_rows": torch.tensor(len(tested.values)),
        }

    def _client_slips(self, sums: Mapping[str, Tensor]) -> Slips:
        return self._slips.for_client(sums["log_likelihoods"], int(sums["tested_rows"]))

    def _mend_slips(self, rows: Observed, slips: Slips) -> Tensor:
        """Return the labels, [N], with each likely factor undone, and NaN for the far wild ones."""
        suspicion, factors = slips.diagnose(rows)
        is_far = (rows.values - rows.centre).abs() > MIN_WILD_DISTANCE
        is_wrong = (suspicion > 0.5) & (is_far | factors.isfinite())
        return rows.values / factors.where(is_wrong, 1) - rows.centre


@dataclass(frozen=True)
class RoughNumber(Number):
    """The target of the model that labels are screened by. It predicts the asinh of a label.

    So a wrong label pulls little, and yet a few steps reach far into a long tail of right ones.
    """

    calibration_passes = 2

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        return super().derivatives(raw, labels.asinh())

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return super().losses(outputs, labels.asinh())

    def _observe(self, outputs: Tensor, labels: Tensor) -> Observed:
        return super()._observe(outputs.clamp(-10, 10).sinh(), labels)


def _error_sizes(outputs: Tensor) -> Tensor:
    """Return what each row's interval is scaled by, [N], from outputs, [N, 1 or 2]."""
    return outputs[:, 1].exp() if outputs.shape[1] > 1 else torch.ones_like(outputs[:, 0])
