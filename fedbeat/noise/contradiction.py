"""Tests of one client's labels against a model that never saw them, on NumPy arrays.

The model is linear discriminant analysis. It needs only each class's sum of inputs, so a client
gets the others' model exactly, by subtracting its own sums from the totals.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array, issparse
from scipy.special import ndtri_exp

# A client's inputs: matrices of rows by inputs, one after the other.
Parts = Sequence[np.ndarray | csr_array]

# The others teach a class with this many rows of it. As many rows of one label are no accident.
ENOUGH_ROWS = 20
# A label is compared with others if the client gives it to this many rows. Among more than two
# labels it also needs this share of the rows of the median one.
MIN_LABEL_ROWS, MIN_LABEL_SHARE = 3, 0.2
# The z-score that a finding needs at least, and the chance that luck gives any client one.
MIN_Z_SCORE, FALSE_ALARM_RATE = 3.0, 0.01
# Exchanged labels must lie this many standard deviations the wrong way: an AUROC below 0.42.
MIN_EFFECT = 0.3
# A label with this share of a client's rows is its usual one, unless the other rows speak for
# it: they must resemble its class more than its own rows do, by this z-score.
USUAL_LABEL_RULES = (0.9, 0.0), (2 / 3, 2.0)
# The resemblance that a usual label needs, where sound clients differ much and where they do not.
RESEMBLANCE_LIMITS = 0.5, 2 / 3


@dataclass(frozen=True)
class ClassSums:
    """Each class's sum of inputs, [C, D], and its number of rows, [C]."""

    inputs: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, parts: Parts, labels: np.ndarray, num_classes: int) -> "ClassSums":
        total, start = np.zeros((num_classes, parts[0].shape[1])), 0
        for part in parts:
            sums = _by_label(labels[start : start + part.shape[0]], num_classes) @ part
            total += sums.toarray() if issparse(sums) else sums
            start += part.shape[0]
        return cls(total, np.bincount(labels, minlength=num_classes))

    def __sub__(self, other: "ClassSums") -> "ClassSums":
        return ClassSums(self.inputs - other.inputs, self.counts - other.counts)

    @property
    def mean(self) -> np.ndarray:
        return self.inputs.sum(0) / max(self.counts.sum(), 1)


@dataclass(frozen=True)
class Geometry:
    """How all clients' inputs are spread, whatever their labels.

    Args:
        precision: The shrunken inverse of their covariance, [D, D]. If it is empty, as for inputs
            that are too wide, it stands for the identity, and the model is the nearest mean.
        variance: A row's mean squared distance from the `mean`, [D], under that precision.
    """

    precision: np.ndarray
    mean: np.ndarray
    variance: float
    rows: int

    @classmethod
    def of(cls, sums: ClassSums, squares: float, products: np.ndarray | None) -> "Geometry":
        """Take the rows' sum of squared lengths, and XᵀX, [D, D], if it is known."""
        mean, rows = sums.mean, max(int(sums.counts.sum()), 1)
        if products is None:
            return cls(np.empty(0), mean, max(squares / rows - float(mean @ mean), 0), rows)
        covariance, width = products / rows - np.outer(mean, mean), len(mean)
        ridge = (0.5 + 2 * width / rows) * max(np.trace(covariance) / width, 1e-6)
        precision = np.linalg.inv(covariance + ridge * np.eye(width))
        return cls(precision, mean, float((precision * covariance).sum()), rows)

    def whiten(self, directions: np.ndarray, own: ClassSums) -> np.ndarray:
        """Multiply directions, [C, D], by the precision without this client's offset from the rest.

        With the offset in it, any client with inputs of its own, such as gaps, would look average.
        """
        if not self.precision.size:
            return directions
        offset, own_rows = own.mean - self.mean, own.counts.sum()
        share, along = own_rows / max(self.rows - own_rows, 1), self.precision @ offset
        gain = share / max(1 - share * float(offset @ along), 1e-3)  # Sherman and Morrison
        return directions @ self.precision + gain * np.outer(directions @ along, along)


@dataclass(frozen=True)
class Swap:
    """Labels that are exchanged.

    Args:
        looks_like: By label, the class that its rows resemble elsewhere.
        weight: How hard those labels pull against the others'. A large client with swapped labels
            makes sound ones look swapped too, but it has the most weight.
    """

    looks_like: dict[int, int]
    weight: float


@dataclass(frozen=True)
class UsualLabel:
    """A label that most of a client's rows have, and that its other rows do not bear out.

    Args:
        share: Of the client's rows.
        resemblance: Their mean score for that class. It is 1 if they score as the class does
            elsewhere, and 0 if as the other classes do. `error` is its standard error.
        weight: As for a `Swap`, and on the same scale.
    """

    label: int
    share: float
    resemblance: float
    error: float
    weight: float


@dataclass(frozen=True)
class Assessment:
    """What the others' model makes of a client's labels.

    Args:
        shortfalls: The sum over labels of the squared amount by which their resemblance falls short
            of 1, beyond sampling error, and the number of those labels, [2].
    """

    swap: Swap | None
    usual_label: UsualLabel | None
    shortfalls: np.ndarray

    def finding(self, shortfalls_elsewhere: np.ndarray) -> Swap | UsualLabel | None:
        """Return what speaks against the labels, given the sum of the others' `shortfalls`."""
        if self.swap or not self.usual_label:
            return self.swap
        squares, count = shortfalls_elsewhere
        spread = math.sqrt(2 * max(squares, 0) / count) if count > 0.5 else 1
        limit = np.clip(1 - MIN_Z_SCORE * spread, *RESEMBLANCE_LIMITS)
        usual = self.usual_label
        return usual if usual.resemblance + 2 * usual.error < limit else None


def assess(
    parts: Parts,
    labels: np.ndarray,
    own: ClassSums,
    others: ClassSums,
    geometry: Geometry,
    num_clients: int,
    design_effect: float = 1.0,
) -> Assessment:
    """Score a client's rows by the others' model, and test its labels against the scores.

    Args:
        own: The `ClassSums` of these `parts` and `labels`.
        num_clients: How many are tested. With more of them, a finding needs more evidence.
        design_effect: How many rows count as one, since they are of the same person.
    """
    is_taught = others.counts >= ENOUGH_ROWS
    if is_taught.sum() < 2 or not len(labels):
        return Assessment(None, None, np.zeros(2))
    class_rows, all_rows = others.counts.clip(1), others.counts.sum()
    others_share = all_rows / geometry.rows
    directions = others.inputs / class_rows[:, None] - others.mean
    weights = geometry.whiten(directions, own)
    table = np.ascontiguousarray(weights.T, np.float32)
    scores = np.concatenate([part @ table for part in parts])
    scores -= (weights @ others.mean).astype(np.float32)

    swap = _find_swap(scores, labels, is_taught, num_clients, design_effect)
    if swap:
        swap = Swap(swap.looks_like, swap.weight * others_share)

    # A class's own rows made its direction, so new rows of the class score lower by this much.
    optimism = design_effect * geometry.variance * (1 / class_rows - 1 / all_rows)
    class_score = (weights * directions).sum(1) - optimism
    is_measured = is_taught & (class_score > optimism) & (own.counts >= ENOUGH_ROWS)
    usual_label, shortfalls = None, np.zeros(2)
    for label in map(int, np.flatnonzero(is_measured)):
        # The average row elsewhere scores 0, and a share of those rows is of this class.
        share, has_label, rows = class_rows[label] / all_rows, labels == label, own.counts[label]
        values = share + (1 - share) * scores[:, label].astype(float) / class_score[label]
        resemblance, variance = values[has_label].mean(), values[has_label].var(ddof=1)
        error = math.sqrt(design_effect * variance * (1 / rows + 1 / class_rows[label]))
        shortfalls += min(max(1 - resemblance, 0) ** 2, 1) - min(error**2, 1) / 2, 1
        is_short = 1 - resemblance > _needed_z_score(math.log(num_clients)) * error
        if is_short and _is_usual(values, has_label, design_effect):
            squared_distance = class_score[label] / (1 - share) ** 2  # From the other classes.
            weight = rows * (1 - resemblance) * squared_distance / 2 * others_share
            usual_label = UsualLabel(label, rows / len(labels), resemblance, error, weight)
    return Assessment(swap, usual_label, shortfalls)


def _find_swap(
    scores: np.ndarray,
    labels: np.ndarray,
    is_taught: np.ndarray,
    num_clients: int,
    design_effect: float,
) -> Swap | None:
    """Return the weightiest exchange of labels that fits the scores, [N, C], beyond chance."""
    counts = np.bincount(labels, minlength=len(is_taught))
    in_use = counts[counts > 0]
    enough = MIN_LABEL_SHARE * float(np.median(in_use)) if len(in_use) > 2 else 0
    compared = np.flatnonzero(is_taught & (counts >= max(MIN_LABEL_ROWS, enough)))
    swaps = []
    for looks_like in _better_codings(scores, labels, compared):
        moved = len(looks_like)
        gain, error, deviation = recoding_gain(scores, labels, looks_like)
        log_tests = math.log(num_clients * math.perm(len(compared), moved) // moved)
        is_significant = gain > _needed_z_score(log_tests) * error * design_effect**0.5
        if is_significant and gain > MIN_EFFECT * deviation * moved / 2:
            swaps.append(Swap(looks_like, gain / float((1 / counts[list(looks_like)]).mean())))
    return max(swaps, key=lambda swap: swap.weight, default=None)


def recoding_gain(
    scores: np.ndarray, labels: np.ndarray, looks_like: dict[int, int]
) -> tuple[float, float, float]:
    """Return how much the labels' mean scores gain in all, if each is read as another class.

    Also return the gain's standard error under shuffled labels, and a row's standard deviation.
    Each label counts alike, however many rows it has, so a shift of all rows' scores cancels.
    """
    old, new = list(looks_like), list(looks_like.values())
    is_moved = np.isin(labels, old)
    gains = scores[np.ix_(is_moved, new)] - scores[np.ix_(is_moved, old)]
    has_label = labels[is_moved, None] == old
    counts, variances = has_label.sum(0), gains.var(0, np.float64, ddof=1)
    gain = ((gains * has_label).sum(0, np.float64) / counts).sum()
    return float(gain), math.sqrt((variances / counts).sum()), math.sqrt(variances.mean())


def _better_codings(
    scores: np.ndarray, labels: np.ndarray, compared: np.ndarray
) -> Iterator[dict[int, int]]:
    """Yield the permutation of the compared labels that fits best, and each of its cycles."""
    by_label = _by_label(labels, scores.shape[1])
    means = (by_label @ scores)[np.ix_(compared, compared)] / by_label.sum(1)[compared, None]
    best = compared[linear_sum_assignment(np.nan_to_num(means), maximize=True)[1]]
    moves = {int(old): int(new) for old, new in zip(compared, best, strict=True) if old != new}
    if moves:
        yield dict(moves)
    while moves:
        label, cycle = next(iter(moves)), {}
        while label in moves:
            cycle[label] = moves.pop(label)
            label = cycle[label]
        yield cycle


def _is_usual(values: np.ndarray, has_label: np.ndarray, design_effect: float) -> bool:
    """Return whether a label meets one of the `USUAL_LABEL_RULES`, by each row's resemblance."""
    share = has_label.mean()
    if share == 1:
        return True
    lead = values[~has_label].mean() - values[has_label].mean()
    error = math.sqrt(design_effect * values.var() / (len(values) * share * (1 - share)))
    return any(share >= least and lead > z_score * error for least, z_score in USUAL_LABEL_RULES)


def _needed_z_score(log_tests: float) -> float:
    """Return the threshold of Bonferroni's correction for so many tests."""
    return max(MIN_Z_SCORE, -float(ndtri_exp(math.log(FALSE_ALARM_RATE) - log_tests)))


def _by_label(labels: np.ndarray, num_classes: int) -> csr_array:
    """Return the sparse matrix, [C, N], that sums rows by their label."""
    entries = np.ones(len(labels), np.float32), (labels, np.arange(len(labels)))
    return csr_array(entries, (num_classes, len(labels)))
