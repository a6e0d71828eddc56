"""A client's side of the second model: sums over its checked rows, and beliefs for all its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.learners.fisher import MAX_FULL_FISHER
from fedbeat.learners.rows import FOLDS
from fedbeat.methods.stages.checks.rows import ClassifierStage, final_logits, labelled_samples
from fedbeat.noise import beliefs, conditions
from fedbeat.noise.beliefs import FirstModelOutputs
from fedbeat.noise.conditions import Condition
from fedbeat.noise.likelihood import log_columns_without_transition
from fedbeat.noise.saved_state import saved_log_columns


@dataclass(frozen=True)
class SecondModel:
    """A second model for each fold, fitted without that fold, and last one for all checked rows.

    Args:
        weights: [FOLDS + 1, P].
        conditions: Each `Condition`, as a list of its fields.
        trust, spread: See `noise/beliefs.py`.
    """

    weights: Tensor = field(default_factory=lambda: torch.empty(0))
    conditions: list[Any] = field(default_factory=list)
    trust: float = 1.0
    spread: float = 0.0

    @property
    def message(self) -> Message:
        scalars = {name: value for name, value in vars(self).items() if name != "weights"}
        return Message({"weights": self.weights}, scalars)

    @classmethod
    def of(cls, message: Message) -> "SecondModel":
        scalars = (message.scalars[name] for name in ("conditions", "trust", "spread"))
        return cls(message.tensors["weights"].cpu(), *scalars)

    def log_beliefs(self, client: Client, first: FirstModelOutputs, is_outvoted: bool) -> Tensor:
        """Return the beliefs of all of a client's rows, [N, C]. A drawn row's is out of fold.

        An outvoted client's labels go wrong unlike the others'. Only its own checks speak of them.
        """
        samples = labelled_samples(client)
        is_drawn = client.checks(samples).is_drawn
        drawn = DrawnRows.of(client, first, is_outvoted)
        trust, spread = (0, beliefs.SPREADS[-1]) if is_outvoted else (self.trust, self.spread)
        holds = conditions.evaluate(self.conditions, samples, client.description)
        adjustments = trust * first.adjustments(holds, self.weights[-1])
        adjustments[is_drawn] = trust * drawn.out_of_fold(self)
        likelihoods = drawn.first.offset_log_likelihoods(adjustments[is_drawn], drawn.truth)
        return first.log_beliefs(adjustments, beliefs.client_offset(likelihoods, float(spread)))


def first_model_outputs(
    client: Client, stage: ClassifierStage, message: Message
) -> tuple[FirstModelOutputs, bool]:
    """Return a stage's outputs for `labelled_samples`, and whether it outvoted the client."""
    logits, _ = final_logits(client, stage, message)
    checks, saved = client.checks(labelled_samples(client)), client.load(stage.name) or {}
    labels = checks.labels_before_draws
    log_columns = saved_log_columns(saved, labels, logits.shape[1], slice(None))
    if log_columns is None:
        log_columns = log_columns_without_transition(logits, labels)
    return FirstModelOutputs(logits, log_columns, labels), saved.get("outvoted", False)


@dataclass(frozen=True)
class DrawnRows:
    """The drawn and checked rows of one client or, in a simulation, of several end to end.

    Args:
        truth: The verdicts, [N].
        folds: [N].
        clients: The number of each row's client, [N].
        is_counted: False for the rows of an outvoted client, [N].
    """

    description: Description
    samples: Samples
    first: FirstModelOutputs
    truth: Tensor
    folds: Tensor
    clients: Tensor
    is_counted: Tensor

    @classmethod
    def of(cls, client: Client, first: FirstModelOutputs, is_outvoted: bool) -> "DrawnRows":
        samples = labelled_samples(client)
        checks = client.checks(samples)
        drawn, truth = samples[checks.is_drawn], checks.labels[checks.is_drawn]
        by_row = client.folds(FOLDS, drawn), torch.zeros_like(truth)
        is_counted = torch.full(truth.shape, not is_outvoted)
        return cls(client.description, drawn, first[checks.is_drawn], truth, *by_row, is_counted)

    @classmethod
    def join(cls, parts: Sequence["DrawnRows"]) -> "DrawnRows":
        def joined(name: str) -> Tensor:
            return torch.cat([attrgetter(name)(part) for part in parts])

        return cls(
            parts[0].description,
            Samples(parts[0].samples.inputs, joined("samples.rows")),
            FirstModelOutputs(*map(joined, ("first.logits", "first.log_columns", "first.labels"))),
            truth=joined("truth"),
            folds=joined("folds"),
            clients=torch.repeat_interleave(torch.tensor([len(part.truth) for part in parts])),
            is_counted=joined("is_counted"),
        )

    def statistics(self, fold: int, chosen: Sequence[Condition], weights: Tensor) -> Tensors:
        """Return the sums by which one fold's model is fitted."""
        rows = self._training_rows(fold)
        holds, is_full = self._holds(chosen, rows), len(weights) <= MAX_FULL_FISHER
        return self.first[rows].statistics(holds, self.truth[rows], weights, is_full)

    def out_of_fold(self, model: SecondModel) -> Tensor:
        """Return each row's adjustments by the model that never saw the row, [N, C]."""
        adjustments = torch.zeros_like(self.first.log_prior)
        for fold in self.folds.unique().tolist():
            rows = self.folds == fold
            adjustments[rows] = self._adjustments(model, fold, rows)
        return adjustments

    def validation_losses(self, model: SecondModel) -> Tensor:
        """Return the out-of-fold loss of all verdicts, [trusts, spreads]."""
        adjustments, losses = self.out_of_fold(model), []
        present, clients = self.clients.unique(return_inverse=True)
        for trust in beliefs.TRUSTS:
            by_row = self.first.offset_log_likelihoods(trust * adjustments, self.truth)
            by_client = by_row.new_zeros(len(present), len(beliefs.OFFSETS))
            by_client.index_add_(0, clients, by_row * self.is_counted[:, None])
            joint = by_client[:, None] + beliefs.offset_log_prior(beliefs.SPREADS)
            losses.append(-joint.logsumexp(2).sum(0))
        return torch.stack(losses)

    def residual_sums(self, model: SecondModel, candidates: Sequence[Condition]) -> Tensor:
        """Return the sums that `best_condition` takes, [K + 1, 3].

        They count each input's values, so a client with fewer than ten drawn rows adds nothing.
        """
        has_enough = self.clients.bincount()[self.clients] >= MIN_COUNT
        sums = torch.zeros(len(candidates) + 1, 3, dtype=torch.int32)
        for rows in (self.is_counted & has_enough).nonzero()[:, 0].split(conditions.BATCH_SIZE):
            first = self.first[rows]
            log_beliefs = first.log_beliefs(self._adjustments(model, FOLDS, rows), 0)
            chances = log_beliefs.gather(1, first.labels[:, None])[:, 0].exp()
            terms = conditions.score_terms(chances, self.truth[rows] == first.labels).float()
            sums[:-1] += (self._holds(candidates, rows).float().T @ terms).int()
            sums[-1] += terms.sum(0).int()
        return sums

    def _training_rows(self, fold: int) -> Tensor:
        return (self.folds != fold) & self.is_counted

    def _holds(self, tried: Sequence[Condition], rows: Tensor) -> Tensor:
        return conditions.evaluate(tried, self.samples[rows], self.description)

    def _adjustments(self, model: SecondModel, fold: int, rows: Tensor) -> Tensor:
        holds = self._holds(model.conditions, rows)
        return self.first[rows].adjustments(holds, model.weights[fold])
