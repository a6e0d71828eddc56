"""Tests of one client's labels against a model that never saw them, on NumPy arrays.

The model is linear discriminant analysis. It needs only each class's sum of inputs, so a client
gets the others' model exactly, by subtracting its own sums from the totals.

A `Swap` is a permutation of the client's labels that fits its rows' scores far better than shuffled
labels would. A `UsualLabel` is on most of its rows, although those score like the other classes.
Wide inputs go by the nearest mean, which cannot tell a site's own traits from a class's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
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
# Labels agree with the others' model if shifting them would lose by this z-score.
AGREEMENT_Z_SCORE = 1.5
# Exchanged labels must lie this many standard deviations the wrong way: an AUROC below 0.42.
MIN_EFFECT = 0.3
# A label with this share of a client's rows is its usual one, unless the other rows speak for
# it: they must resemble its class more than its own rows do, by this z-score.
USUAL_LABEL_RULES = (0.9, 0.0), (2 / 3, 2.0)
# The resemblance that a usual label needs. A sound site's rows can be shifted far, but they are not
# also spread like a mix of classes. Rows that are need more.
MIN_RESEMBLANCE, MIN_RESEMBLANCE_IF_MIXED = 0.5, 2 / 3


@dataclass(frozen=True)
class ClassSums:
    """Each class's sum of inputs, [C, D], and its number of rows, [C]."""

    inputs: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, parts: Parts, labels: np.ndarray, num_classes: int) -> "ClassSums":
        total, start = np.zeros((num_classes, parts[0].shape[1])), 0
        for part in parts:
            part_labels = labels[start : start + part.shape[0]]
            if isinstance(part, csr_array):
                np.add.at(
                    total,
                    (part_labels.repeat(np.diff(part.indptr)), part.indices),
                    part.data.astype(float),
                )
            else:
                total += _by_label(part_labels, num_classes) @ part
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
        ridge: What was added to the covariance's diagonal.
        variance: A row's mean squared distance from the `mean`, [D], under that precision.
    """

    precision: np.ndarray
    mean: np.ndarray
    ridge: float
    variance: float
    rows: int

    @classmethod
    def of(cls, sums: ClassSums, squares: float, products: np.ndarray | None) -> "Geometry":
        """Take the rows' sum of squared lengths, and XᵀX, [D, D], if it is known."""
        mean, rows = sums.mean, max(int(sums.counts.sum()), 1)
        if products is None:
            return cls(np.empty(0), mean, 0, max(squares / rows - float(mean @ mean), 0), rows)
        covariance, width = products / rows - np.outer(mean, mean), len(mean)
        ridge = (0.5 + 2 * width / rows) * max(np.trace(covariance) / width, 1e-6)
        precision = np.linalg.inv(covariance + ridge * np.eye(width))
        return cls(precision, mean, float(ridge), float((precision * covariance).sum()), rows)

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

    def variance_elsewhere(
        self, direction: np.ndarray, weights: np.ndarray, own_scores: np.ndarray
    ) -> float:
        """Return the variance of the others' scores under `weights`, a whitened direction, [D]."""
        if not self.precision.size:
            return math.inf
        scatter = self.rows * float(weights @ direction - self.ridge * weights @ weights)
        return (scatter - len(own_scores) * own_scores.var()) / (self.rows - len(own_scores))


@dataclass(frozen=True)
class ClassElsewhere:
    """One class at the other clients, whose average row has a score of 0 for it.

    Args:
        rows: Those with its label, which are a `share` of all.
        score: The mean score that new rows of the class get.
        variance: That of the scores of all their rows. It is infinite if it is not known.
    """

    rows: int
    share: float
    score: float
    variance: float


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
    """A label that most of a client's rows have, although they do not resemble its class.

    Args:
        share: Of the client's rows.
        resemblance: Their mean score for that class. It is 1 if they score as the class does
            elsewhere, and 0 if as the other classes do.
        weight: As for a `Swap`, and on the same scale.
    """

    label: int
    share: float
    resemblance: float
    weight: float


@dataclass(frozen=True)
class Agreement:
    """Labels that the others' model bears out, beyond chance."""


Contradiction = Swap | UsualLabel


def squared_length(part: np.ndarray | csr_array) -> float:
    """Return the sum of the squares of all entries."""
    return float(np.square(part.data if isinstance(part, csr_array) else part).sum(dtype=float))


def find_contradiction(
    parts: Parts,
    labels: np.ndarray,
    own: ClassSums,
    others: ClassSums,
    geometry: Geometry,
    num_clients: int,
    design_effect: float = 1.0,
) -> Contradiction | Agreement | None:
    """Score a client's rows by the others' model, and return what that says of its labels.

    Args:
        own: The `ClassSums` of these `parts` and `labels`.
        num_clients: How many are tested. With more of them, a finding needs more evidence.
        design_effect: How many rows count as one, since they are of the same person.
    """
    is_taught = others.counts >= ENOUGH_ROWS
    if is_taught.sum() < 2 or not len(labels):
        return None
    class_rows, others_rows = others.counts.clip(1), others.counts.sum()
    directions = others.inputs / class_rows[:, None] - others.mean
    weights = geometry.whiten(directions, own)
    table = np.ascontiguousarray(weights.T, np.float32)
    scores = np.concatenate([part @ table for part in parts])
    scores -= (weights @ others.mean).astype(np.float32)

    def others_error(looks_like: dict[int, int]) -> float:
        """Return the standard error that a recoding's gain has from the others' class means."""
        old, new = list(looks_like), list(looks_like.values())
        means = own.inputs / own.counts.clip(1)[:, None]
        contrasts = geometry.whiten(means[old] - means[new], own).T.astype(np.float32)
        variances = np.concatenate([part @ contrasts for part in parts]).var(0, np.float64)
        return math.sqrt((variances / class_rows[new]).sum())

    finding: Contradiction | None = _find_swap(
        scores, labels, is_taught, num_clients, design_effect, others_error
    )
    label = int(own.counts.argmax())
    if not finding and is_taught[label] and own.counts[label] >= ENOUGH_ROWS:
        # A class's own rows made its direction, so new rows of the class score lower by this much.
        optimism = design_effect * geometry.variance * (1 / class_rows[label] - 1 / others_rows)
        own_scores = scores[:, label].astype(float)
        elsewhere = ClassElsewhere(
            rows=class_rows[label],
            share=class_rows[label] / others_rows,
            score=float(weights[label] @ directions[label]) - optimism,
            variance=geometry.variance_elsewhere(directions[label], weights[label], own_scores),
        )
        if elsewhere.score > optimism:
            finding = _test_label(label, own_scores, labels, elsewhere, num_clients, design_effect)
    if finding:
        return replace(finding, weight=finding.weight * others_rows / geometry.rows)
    compared = _compared_labels(labels, is_taught).tolist()
    if len(compared) < 2:
        return None
    shifted = dict(zip(compared, [*compared[1:], compared[0]], strict=True))
    gain, error, _ = recoding_gain(scores, labels, shifted)
    needed = AGREEMENT_Z_SCORE * max(error, others_error(shifted)) * design_effect**0.5
    return Agreement() if -gain > needed else None


def _test_label(
    label: int,
    scores: np.ndarray,
    labels: np.ndarray,
    elsewhere: ClassElsewhere,
    num_clients: int,
    design_effect: float,
) -> UsualLabel | None:
    """Compare the rows of a label with its class elsewhere, by their scores for that class, [N]."""
    gap = elsewhere.score / (1 - elsewhere.share)  # From the other classes' mean score.
    resemblances, has_label = elsewhere.share + scores / gap, labels == label
    rows = int(has_label.sum())
    resemblance, variance = resemblances[has_label].mean(), resemblances[has_label].var(ddof=1)
    error = math.sqrt(design_effect * variance * (1 / rows + 1 / elsewhere.rows))

    within_class = elsewhere.variance / gap**2 - elsewhere.share * (1 - elsewhere.share)
    is_mixed = variance > within_class * (1 + MIN_Z_SCORE * math.sqrt(2 * design_effect / rows))
    is_low = resemblance + 2 * error < (MIN_RESEMBLANCE_IF_MIXED if is_mixed else MIN_RESEMBLANCE)
    is_significant = 1 - resemblance > _needed_z_score(math.log(num_clients)) * error
    if not (is_low and is_significant and _is_usual(resemblances, has_label, design_effect)):
        return None
    weight = rows * (1 - resemblance) * gap / (1 - elsewhere.share) / 2
    return UsualLabel(label, rows / len(labels), float(resemblance), float(weight))


def _find_swap(
    scores: np.ndarray,
    labels: np.ndarray,
    is_taught: np.ndarray,
    num_clients: int,
    design_effect: float,
    others_error: Callable[[dict[int, int]], float],
) -> Swap | None:
    """Return the weightiest exchange of labels that fits the scores, [N, C], beyond chance.

    Chance acts on the others too. If their labels say nothing, their model points anywhere.
    """
    counts, compared = np.bincount(labels), _compared_labels(labels, is_taught)
    swaps = []
    for looks_like in _better_codings(scores, labels, compared):
        moved = len(looks_like)
        gain, error, deviation = recoding_gain(scores, labels, looks_like)
        log_tests = math.log(num_clients * math.perm(len(compared), moved) // moved)
        max_error = gain / _needed_z_score(log_tests) / design_effect**0.5
        is_large = gain > MIN_EFFECT * deviation * moved / 2
        if is_large and error < max_error and others_error(looks_like) < max_error:
            swaps.append(Swap(looks_like, gain / float((1 / counts[list(looks_like)]).mean())))
    return max(swaps, key=lambda swap: swap.weight, default=None)


def _compared_labels(labels: np.ndarray, is_taught: np.ndarray) -> np.ndarray:
    """Return the labels of which both this client and the others have enough rows."""
    counts = np.bincount(labels, minlength=len(is_taught))
    in_use = counts[counts > 0]
    enough = MIN_LABEL_SHARE * float(np.median(in_use)) if len(in_use) > 2 else 0
    return np.flatnonzero(is_taught & (counts >= max(MIN_LABEL_ROWS, enough)))


def recoding_gain(
    scores: np.ndarray, labels: np.ndarray, looks_like: dict[int, int]
) -> tuple[float, float, float]:
    """Return how much the labels' mean scores gain in all, if each is read as another class.

    Also return the gain's standard error under shuffled labels, and a row's standard deviation.
    Each label counts alike, however many rows it has, so a shift of all rows' scores cancels.
    """
    old, new = list(looks_like), list(looks_like.values())
    is_moved = np.isin(labels, old)
    gains = scores[:, new][is_moved] - scores[:, old][is_moved]
    has_label = labels[is_moved, None] == old
    counts, variances = has_label.sum(0), gains.var(0, np.float64, ddof=1)
    gain = ((gains * has_label).sum(0, np.float64) / counts).sum()
    return float(gain), math.sqrt((variances / counts).sum()), math.sqrt(variances.mean())


def _better_codings(
    scores: np.ndarray, labels: np.ndarray, compared: np.ndarray
) -> Iterator[dict[int, int]]:
    """Yield the permutation of the compared labels that fits best, and each of its cycles."""
    sums = ClassSums.of([scores], labels, scores.shape[1])
    means = sums.inputs[np.ix_(compared, compared)] / sums.counts[compared, None]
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
    starts = np.pad(np.bincount(labels, minlength=num_classes).cumsum(), (1, 0))
    entries = np.ones(len(labels), np.float32), labels.argsort(kind="stable"), starts
    return csr_array(entries, (num_classes, len(labels)))
