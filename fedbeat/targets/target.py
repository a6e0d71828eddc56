"""What every kind of outcome provides: its encoding, its loss, its prediction and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import Tensor, nn

TargetKind = Literal["classes", "number", "survival", "labels"]
# By the name of a metric: a total, and the count to divide it by, or None for a plain sum.
MetricSums = dict[str, tuple[Any, Any]]
# brief: the loss and the main metric. standard: those of every round. full: those of a report.
Detail = Literal["brief", "standard", "full"]
# Sums whose names start so only feed `summarize`. They may show single rows, and are not stored.
RAW_SUM_PREFIXES = ("raw_", "scaled_")


class Derivatives(NamedTuple):
    """The loss of M models on N rows, and its derivatives by their O raw predictions.

    The derivatives must keep to these ranges, since trees sum them as 32-bit integers. A target
    may widen the ranges by its `derivative_bound`.

    Args:
        loss: [M, N].
        gradient: [O, M, N], from -1 to 1.
        hessian: The Hessian's diagonal, [O, M, N], from 0 to 1.
    """

    loss: Tensor
    gradient: Tensor
    hessian: Tensor


class PredictionOptions(NamedTuple):
    """What a user asks `predict` for.

    Args:
        classes: The names of the classes, or of the labels.
        probabilities: Whether to give `p_<name>` for each of those.
        threshold: The probability from which a class or a label is chosen.
        times: The times at which to give the probability of no event so far.
    """

    classes: Sequence[str] = ()
    probabilities: bool = False
    threshold: float | None = None
    times: Sequence[float] = ()


class Miscoding(NamedTuple):
    """A sign that all outcomes of one client are written in another way than the other clients'.

    Args:
        finding: What was measured, as whole sentences.
        scale: The factor that would mend the outcomes, or None if events must be swapped.
    """

    finding: str
    scale: float | None = None


class Target(ABC):
    """A kind of outcome. Subclass it as a frozen dataclass of plain values, which a run stores.

    Its `labels` are a tensor whose first axis is the rows. A *raw prediction* is what a linear
    model or a tree adds to, such as the log-odds. Raw predictions have their outputs on the first
    axis, since sums over a short last axis are slow.

    Attributes:
        kind: Its name in `--data.target`.
        prediction_names: The name of each column of `predict`, or `probabilities` for them all.
        prediction_options: The `PredictionOptions` that it heeds. The others are refused.
        calibration_passes: How often `calibration_sums` and `calibrated` are called in turn.
        has_quadratic_loss: Whether the loss is the squared error, at least for all usual errors.
        error_outputs: How many outputs a finished model may add after its W, for the logarithm of
            its error's size. Where a model has none, they count as 0.
        exact_inputs: A table's numbers are not shrunk within this many deviations of their centre.
    """

    kind: ClassVar[TargetKind]
    prediction_names: ClassVar[tuple[str, ...]] = ("probabilities",)
    prediction_options: ClassVar[tuple[str, ...]] = ()
    calibration_passes: ClassVar[int] = 1
    has_quadratic_loss: ClassVar[bool] = False
    error_outputs: ClassVar[int] = 0
    exact_inputs: float = 0.0

    # Reading

    @abstractmethod
    def encode(self, outcomes: Sequence[str]) -> Tensor:
        """Return the labels for outcomes in the form in which the readers hand them over."""

    # Learning

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of raw predictions for a row, O."""

    @property
    def width(self) -> int:
        """The number of a network's outputs for a row, W."""
        return self.outputs

    @abstractmethod
    def label_sums(self, labels: Tensor) -> Tensor:
        """Return the whole numbers, summed over rows, from which `baseline` follows.

        The smallest is the number of rows with the rarest outcome, such as a class or an event.
        """

    @abstractmethod
    def baseline(self, label_sums: Tensor) -> Tensor:
        """Return the best raw prediction that ignores the inputs, [O]."""

    @abstractmethod
    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        """Return the loss and its derivatives at `raw`, [O, M, N], row by row."""

    def network_outputs(self, raw: Tensor) -> Tensor:
        """Map raw predictions, [..., O], linearly to what a network gives, [..., W]."""
        return raw

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each row's loss, [N], at a network's outputs, [N, W], for autograd."""

    @property
    def derivative_bound(self) -> float:
        """The largest size of a gradient. Trees choose their fixed-point unit by it."""
        return 1.0

    def dispersion(self, mean_loss: float) -> float:
        """Return the loss that is worth one nat of likelihood, for a model with this mean loss."""
        return 1.0

    # Calibrating

    def calibration_sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return what `calibrated` needs of rows that the model was not trained on."""
        return {}

    def check_sums(self, labels: Tensor, given: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Return what `calibrated` needs of the rows that a person has checked, if there are any.

        Args:
            labels: Those after the verdicts, and `given` those before.
            weights: The number of rows that each check stands for, [N], in float64.
        """
        return {}

    def calibrated(self, totals: Mapping[str, Tensor]) -> Self:
        """Return the target with what all clients' `calibration_sums` and `check_sums` say."""
        return self

    def bounded_terms(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return what each row adds to the calibration under ε, [N, K].

        Their sums get noise, so they are few and coarse. A row's terms depend on no other row, and
        are scaled down if their norm is above 1.
        """
        return outputs[:, :0]

    def calibrated_from_noised(self, totals: Tensor, noise: float) -> Self:
        """Return the target calibrated by summed `bounded_terms`, [K], with noise of this size."""
        return self

    def calibrated_on(
        self, outputs: Tensor, labels: Tensor, check_sums: Mapping[str, Tensor] | None = None
    ) -> Self:
        """Return the target after all passes of calibration, on these rows alone."""
        target = self
        for _ in range(self.calibration_passes):
            target = target.calibrated(
                {**target.calibration_sums(outputs, labels), **(check_sums or {})}
            )
        return target

    def for_client(self, sums: Mapping[str, Tensor]) -> Self:
        """Return a calibrated target as it suits the client with these `calibration_sums`."""
        return self

    # Predicting and scoring

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Turn a network's outputs into what a user is told, such as probabilities, [N, K]."""

    def prediction_columns(
        self, outputs: Tensor, options: PredictionOptions
    ) -> dict[str, list[Any]]:
        """Return the columns that `fedbeat predict` writes, each with N plain texts or numbers."""
        columns = zip(self.prediction_names, self.predict(outputs).numpy().T, strict=True)
        # By way of its text, a float32 gets no more digits than it holds.
        return {name: column.astype(str).astype(float).tolist() for name, column in columns}

    @abstractmethod
    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        """Return the sums from which the metrics of a network's outputs, [N, W], follow."""

    def summarize(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metrics that follow from summed `metric_sums`, each over its count.

        Arrays are nested lists. Any of the sums may be absent, and one client's have no arrays.
        """
        return {}

    # Auditing. Classes are audited through their noise model, and need none of these.

    def suspicion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Score each row's outcome from 0 to 1, [N]: the higher, the likelier it is wrong.

        The outputs, [N, W], are out of fold where possible. A row's score does not depend on the
        other rows, and is above 0.5 if the model disputes the outcome.
        """
        raise NotImplementedError

    def suggest(self, outputs: Tensor, labels: Tensor) -> list[str]:
        """Return each row's likeliest other outcome, in the form that `encode` takes, or ""."""
        raise NotImplementedError

    def explain_impossible(self, labels: Tensor) -> dict[int, str]:
        """Return, by their positions, the rows whose outcome cannot be true, with the reason."""
        return {}

    def find_miscoding(self, outputs: Tensor, labels: Tensor) -> Miscoding | None:
        """Test whether all outcomes of one client, among several, are coded in another way."""
        return None


class MendableTarget(Target):
    """A target whose wrong labels Auto replaces before its learners see them."""

    @abstractmethod
    def for_screening(self) -> "MendableTarget":
        """Return the target of a rough model, which can `mend` once it is calibrated."""

    @abstractmethod
    def mend(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return one client's labels, with a likelier one for each that is probably wrong."""

    @abstractmethod
    def for_mended_labels(self) -> Self:
        """Return the target to fit to labels that can be trusted."""


def resize_outputs(outputs: Tensor, width: int) -> Tensor:
    """Return the first so many outputs of each row, [N, width], with 0 for any that it lacks."""
    missing = width - outputs.shape[1]
    return nn.functional.pad(outputs, (0, missing)) if missing > 0 else outputs[:, :width]
