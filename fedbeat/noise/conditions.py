"""Conditions on the input under which labels may go wrong in another way, such as `ward is A`."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.samples import Samples

# Scaled numbers are cut at up to so many points from -2 to 2, within a limit for all inputs.
MAX_CUTS, MAX_CANDIDATES = 33, 10_000
MAX_WORDS = 1000
MIN_Z_SCORE = 3.0
BATCH_SIZE = 256
# Residuals and variances are summed in coarse units. That is exact, and many rows share each value.
RESIDUAL_UNIT, VARIANCE_UNIT = 1 / 8, 1 / 32


class Condition(NamedTuple):
    """That an input is above a cut or, in a text, that a token occurs; or else the opposite."""

    input: int
    cut: float = 0.0
    is_true: bool = True


def vector_conditions(description: Description) -> list[Condition]:
    """Return the candidates for a table or for vectors: each category, gap and rounded cut."""
    width = description.shape[0]
    is_number = [
        not column.categories for column in description.columns for _ in range(column.width)
    ]
    numbers = {slot for slot, flag in enumerate(is_number or [True] * width) if flag}
    cut_count = min(MAX_CUTS, MAX_CANDIDATES // max(len(numbers), 1))
    cuts = (torch.linspace(-2, 2, cut_count) + 1e-3).tolist()  # No common value lies on a cut.
    return [
        Condition(slot, cut)
        for slot in range(width)
        for cut in (cuts if slot in numbers else [0.5])
    ]


def word_conditions(holders: Tensor) -> list[Condition]:
    """Return the commonest tokens, given how many checked texts hold each, [vocabulary]."""
    commonest = holders.argsort(descending=True, stable=True)[:MAX_WORDS]
    return [Condition(token) for token in commonest[holders[commonest] >= MIN_COUNT].tolist()]


def evaluate(conditions: Sequence[Condition], samples: Samples, description: Description) -> Tensor:
    """Return whether each of K conditions holds for each sample, [N, K]."""
    if not (conditions and samples):
        return torch.zeros(len(samples), len(conditions), dtype=torch.bool)
    inputs, cuts, is_true = map(torch.tensor, zip(*conditions, strict=True))

    def parts() -> Iterator[Tensor]:
        for raw, *_ in samples.batches(BATCH_SIZE):
            if description.kind == "text":
                yield torch.stack([torch.isin(inputs, tokens) for tokens in raw])
            else:
                yield description.prepare(raw)[:, inputs] > cuts

    return torch.cat(list(parts())) == is_true


def score_terms(label_chances: Tensor, is_right: Tensor) -> Tensor:
    """Return each checked row's count, residual and variance in whole units, [N, 3].

    Args:
        label_chances: The probability that the label is right, by the model so far, [N].
        is_right: [N].
    """
    residuals = (is_right.double() - label_chances) / RESIDUAL_UNIT
    variances = label_chances * (1 - label_chances) / VARIANCE_UNIT
    return torch.stack([torch.ones_like(residuals), residuals.round(), variances.floor() + 1], 1)


def best_condition(candidates: Sequence[Condition], sums: Tensor) -> Condition | None:
    """Return the condition under which labels are wrong most surprisingly, if beyond chance.

    This is Rao's score test. `sums`, [K + 1, 3], are those of `score_terms` over the rows for which
    each candidate holds, and last over all rows.
    """
    counts, residuals, variances = (sums * torch.tensor([1, RESIDUAL_UNIT, VARIANCE_UNIT])).T
    shares = variances / variances[-1]
    z_scores = (residuals - shares * residuals[-1]) / (variances * (1 - shares)).sqrt()
    z_scores = z_scores.where((counts >= MIN_COUNT) & (counts[-1] - counts >= MIN_COUNT), 0)
    best = int(z_scores[:-1].abs().argmax())
    if abs(z_scores[best]) < max(MIN_Z_SCORE, math.sqrt(2 * math.log(len(candidates)))):
        return None  # The largest of so many z-scores is about that large by chance.
    return candidates[best]._replace(is_true=bool(z_scores[best] < 0))


def describe(condition: Condition, description: Description) -> str:
    """Put a condition into words, such as "'age' is above 60"."""
    slot, cut, is_true = condition
    if description.kind == "text":
        return f"a certain word {'occurs' if is_true else 'is absent'}"
    side, verb = ("above", "is") if is_true else ("at most", "is not")
    if not description.columns:
        value = description.mean[slot] + cut * description.deviation[slot]
        return f"input {slot} is {side} {value:.3g}"
    name, category, *gap = description.input_names[slot].split("\0")
    column, centre, spread = next(scale for scale in description.scales if scale[0].name == name)
    if gap or column.categories:
        return f"'{name}' {verb} {'empty' if gap else repr(category)}"
    if linear_range := description.linear_range:
        cut = linear_range * math.sinh(cut / linear_range)
    digits = 1 - math.floor(math.log10(spread))
    return f"'{name}' is {side} {column.format_value(round(centre + cut * spread, digits))}"
