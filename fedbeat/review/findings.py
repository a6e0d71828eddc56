"""Summarising an audit for some of its rows: all, a client's, or those with one label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedbeat.data.population import Population
from fedbeat.data.verdicts.shares import CheckSums, WrongShare, check_terms
from fedbeat.inference.label_scores import ScoredLabels, ScoredRows
from fedbeat.review.votes import Votes

# A client's commonest mistake is named only if its expected count and share reach both of these.
MIN_MISTAKE_COUNT, MIN_MISTAKE_SHARE = 3, 0.01


@dataclass(frozen=True)
class Finding:
    """What is known of some labels. A client's test rows are not among them.

    Args:
        labels: Their number.
        checked: How many a person has checked, and `found` how many of those were wrong.
        disputed: The share that the model does not predict, its own errors included.
        wrong: The share that was wrong as first given.
    """

    labels: int
    checked: int
    found: int
    disputed: float
    wrong: WrongShare


@dataclass(frozen=True)
class Findings:
    """A `Finding` for all labels, for each client, and for each class as it was first given.

    Other outcomes have no `classes`.
    """

    overall: Finding
    clients: dict[str, Finding]
    classes: dict[str, Finding]

    @classmethod
    def of(
        cls, population: Population, scored: Mapping[str, ScoredRows], votes: Votes | None = None
    ) -> "Findings":
        is_calibrated = all(client.is_calibrated for client in scored.values())

        def finding(sums: Tensor, is_part: bool = True) -> Finding:
            disputed, expected, *rest = sums.tolist()
            checks = CheckSums(*rest)
            wrong = WrongShare.of(checks, is_part, expected if is_calibrated and is_part else None)
            labels, checked, found = map(round, (checks.labels, checks.checked, checks.found))
            return Finding(labels, checked, found, disputed / labels, wrong)

        clients, width = {}, 2 + len(CheckSums._fields)
        by_class = torch.zeros(len(population.classes), width, dtype=torch.float64)
        total = by_class.new_zeros(width)
        for name, client in scored.items():
            checks, is_kept = population.checks[client.rows], ~client.is_test
            columns = [client.is_disputed, client.scores, check_terms(checks)]
            terms = torch.column_stack(columns)[is_kept]
            clients[name] = finding(terms.sum(0))
            total += terms.sum(0)
            if isinstance(client, ScoredLabels):
                by_class.index_add_(0, checks.given[is_kept], terms)
        pairs = zip(population.classes, by_class, strict=True)
        classes = {name: finding(sums) for name, sums in pairs if sums.any()}
        overall = finding(total, is_part=False)
        if votes and overall.wrong.estimate is None:  # Votes that disagree cannot all be right.
            low = max(overall.wrong.low, votes.fewest_wrong / overall.labels)
            overall = replace(overall, wrong=replace(overall.wrong, low=low))
        return cls(overall, clients, classes)


def commonest_mistake(
    scored: ScoredLabels, given: Tensor, classes: Sequence[str]
) -> tuple[str, str] | None:
    """Return the likeliest (true class, label) of a client's wrong labels, unless all are rare."""
    # The table has a row only for each label that the client uses, since C×C may be too large.
    used_labels, label_indices = given.unique(return_inverse=True)
    expected_counts = torch.zeros(len(used_labels), len(classes), dtype=torch.float64)
    expected_counts.index_add_(0, label_indices, scored.posterior.scatter(1, given[:, None], 0))
    if expected_counts.max() < max(MIN_MISTAKE_COUNT, MIN_MISTAKE_SHARE * len(given)):
        return None
    label_index, true_class = divmod(int(expected_counts.argmax()), len(classes))
    return classes[true_class], classes[used_labels[label_index]]
