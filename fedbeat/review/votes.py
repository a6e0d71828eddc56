"""Joining the votes on each item into one belief about its class, for the audit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fedbeat.data.items import find_items
from fedbeat.data.population import Population
from fedbeat.inference.label_scores import ScoredLabels
from fedbeat.noise.votes import fewest_wrong, infer_classes, sum_by

# With this many votes on items that others have voted on too, an annotator's reliability is known.
MIN_COMPARED_VOTES = 10


class Annotator(NamedTuple):
    """An annotator's number of votes, and the expected share of them that was wrong as cast."""

    votes: int
    wrong_share: float


@dataclass(frozen=True)
class Votes:
    """What the votes and the model together say about M rows.

    Args:
        rows: The row numbers in the source, [M]. Items with one vote are included only if most
            rows come from annotators whose reliability is known.
        posterior: P(true class | the item's votes and input), in float64, [M, C].
        is_contested: Whether the row's item has several votes, [M].
        fewest_wrong: The least number of labels that must be wrong because they disagree, after
            any corrections, and without the clients' test rows.
        annotators: Those that the annotator column names.
    """

    rows: Tensor
    posterior: Tensor
    is_contested: Tensor
    fewest_wrong: int
    annotators: dict[str, Annotator]

    def applied_to(self, scored: Mapping[str, ScoredLabels]) -> dict[str, ScoredLabels]:
        """Return the clients' scored labels with this posterior for the rows that have one."""
        sorted_rows, order = self.rows.sort()
        applied = {}
        for name, client in scored.items():
            positions = torch.searchsorted(sorted_rows, client.rows).clamp(max=len(order) - 1)
            has_votes = (sorted_rows[positions] == client.rows) & ~client.is_checked
            if client.is_calibrated:  # Checks say more of a single vote than its annotator does.
                has_votes &= self.is_contested[order[positions]]
            posterior = self.posterior[order[positions]].where(has_votes[:, None], client.posterior)
            applied[name] = replace(client, posterior=posterior)
        return applied


def join_votes(population: Population, scored: Mapping[str, ScoredLabels]) -> Votes | None:
    """Join the votes in these clients' rows. Return None if no item has several votes."""
    if not scored:
        return None
    rows, labels, is_checked, is_test = (
        torch.cat([getattr(client, name) for client in scored.values()])
        for name in ("rows", "labels", "is_checked", "is_test")
    )
    votes = population.checks.given[rows].where(is_checked, labels)
    found = find_items(population, rows.numpy(), votes.numpy())
    if found is None:
        return None
    items, voters = torch.from_numpy(found.items), torch.from_numpy(found.voters)
    weights = torch.from_numpy(found.weights).float()
    logits = torch.cat([client.logits for client in scored.values()])
    checks = torch.where(is_checked, labels, -1)
    posterior = infer_classes(items, voters, votes, weights, logits, checks).double()[items]
    posterior /= posterior.sum(1, keepdim=True)

    counts = voters.bincount()
    wrong_shares = sum_by(voters, 1 - posterior.gather(1, votes[:, None])[:, 0]) / counts
    annotators = {
        name: Annotator(int(counts[voter]), float(wrong_shares[voter]))
        for name, voter in found.annotators.items()
    }
    is_contested = items.bincount()[items] > 1
    is_known = sum_by(voters, is_contested.long())[voters] >= MIN_COMPARED_VOTES
    kept = is_contested | (is_known.float().mean() > 0.5)
    lower_bound = round(float(fewest_wrong(items[~is_test], labels[~is_test]).sum()))
    return Votes(rows[kept], posterior[kept], is_contested[kept], lower_bound, annotators)
