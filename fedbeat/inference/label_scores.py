"""Scoring each client's labels with a finished model, for the audit, the report and `adapt`.

Before checks, P(true class i | x, label) is proportional to f(x)[i] · T[i, label], for the model f.
T is the client's own, or FedBeat's T(x). Without either, mistakes are taken to be as frequent as
the model's disputes, and to be drawn like the client's other labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedbeat.data.population import Population
from fedbeat.data.samples import Samples
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.noise.beliefs import apply_verdicts
from fedbeat.noise.compact_logits import expand_logits
from fedbeat.noise.likelihood import (
    apply_checked_labels,
    identity_log_columns,
    interpolate_columns,
    log_columns_without_transition,
    posterior,
)
from fedbeat.noise.saved_state import CHECKS, saved_log_columns
from fedbeat.targets.target import Target, resize_outputs

if TYPE_CHECKING:
    from fedbeat.modules.transition_estimator import TransitionEstimator

# If calibration finds no wrong labels, the audit still ranks labels, as if this were the doubt.
MIN_DOUBT = 0.02
# Until labels are checked, what looks like a wrong label may be the model's own error. So the
# posterior gets only this weight, and the label the rest. The second weight is for a method that
# has looked for wrong labels, and could not tell.
CREDENCE, CREDENCE_WITHOUT_EVIDENCE = 0.9, 0.5
DISPUTED_SCORE = 0.5


@dataclass(frozen=True)
class PredictedRows:
    """One client's labels, with a model's predictions for their rows.

    Args:
        rows: The row numbers in the source, [N].
        labels: After any corrections, as the target encodes them, [N, ...].
        logits: The network's outputs, from the input alone, [N, W].
        is_unseen: Whether the logits come from a model that did not train on the row, [N].
        is_test: Whether the row is one of the client's test rows, [N].
        is_checked: Whether a person has confirmed or corrected the label, [N].
        is_outvoted: Whether the client's labels were left out of training.
    """

    rows: Tensor
    labels: Tensor
    logits: Tensor
    is_unseen: Tensor
    is_test: Tensor
    is_checked: Tensor
    is_outvoted: bool


@dataclass(frozen=True)
class ScoredRows(PredictedRows, ABC):
    """Predicted rows, with what the model makes of their labels.

    Args:
        is_calibrated: Whether the scores have been learnt from checks.
    """

    is_calibrated: bool

    @property
    @abstractmethod
    def scores(self) -> Tensor:
        """How likely each label is to be wrong, from 0 to 1, [N]."""

    @property
    @abstractmethod
    def is_disputed(self) -> Tensor:
        """Whether the model disagrees with each label, [N]."""

    @abstractmethod
    def name_outcomes(self) -> tuple[list[str], list[str], list[str]]:
        """Return as text each row's label, its likeliest outcome, and its likeliest other one."""

    @abstractmethod
    def unjudged(self) -> Self:
        """Return the same rows with every label taken as right."""


@dataclass(frozen=True)
class ScoredLabels(ScoredRows):
    """Rows whose labels are `classes`.

    Args:
        posterior: P(true class | input, label), in float64, [N, C].
        log_columns: log P(label | true class), [N, C], by the T that the method has estimated.
            After checks, they allow only the likeliest class. None if labels were taken as true.
    """

    classes: Sequence[str]
    posterior: Tensor
    log_columns: Tensor | None

    @cached_property
    def scores(self) -> Tensor:
        """The probability that each label is wrong, [N]."""
        return self.posterior.scatter(1, self.labels[:, None], 0).sum(1).clamp(max=1)

    @property
    def is_disputed(self) -> Tensor:
        return self.logits.argmax(1) != self.labels

    def name_outcomes(self) -> tuple[list[str], list[str], list[str]]:
        alternatives = self.posterior.scatter(1, self.labels[:, None], -1).argmax(1)
        labels, likeliest, others = (
            [self.classes[index] for index in indices.tolist()]
            for indices in (self.labels, self.posterior.argmax(1), alternatives)
        )
        return labels, likeliest, others

    def unjudged(self) -> Self:
        return replace(self, posterior=one_hot(self.labels, len(self.classes)).double())


@dataclass(frozen=True)
class ScoredOutcomes(ScoredRows):
    """Rows whose labels are numbers, times to an event, or tags.

    Args:
        target: As calibrated for this client.
        outcomes: The labels as text.
        is_judged: False for a label that is taken as right, [N].
    """

    target: Target
    outcomes: list[str]
    is_judged: Tensor

    @cached_property
    def impossible(self) -> dict[int, str]:
        """By row number, why a label cannot be true."""
        reasons = self.target.explain_impossible(self.labels)
        return {int(self.rows[at]): text for at, text in reasons.items() if self.is_judged[at]}

    @cached_property
    def scores(self) -> Tensor:
        return self.target.suspicion(self.logits, self.labels).double().where(self.is_judged, 0)

    @property
    def is_disputed(self) -> Tensor:
        return self.scores > DISPUTED_SCORE

    def name_outcomes(self) -> tuple[list[str], list[str], list[str]]:
        others = self.target.suggest(self.logits, self.labels)
        rows = zip(self.outcomes, others, self.is_disputed.tolist(), strict=True)
        likeliest = [other if is_disputed else label for label, other, is_disputed in rows]
        return self.outcomes, likeliest, others

    def unjudged(self) -> Self:
        return replace(self, is_judged=torch.zeros_like(self.is_judged))


def score_labels(
    model: TrainedModel, population: Population, is_unchanged: bool
) -> Iterator[tuple[str, ScoredRows]]:
    """Yield each client's name and scored labels: training rows, then held-out and test rows.

    If the run's data `is_unchanged`, its out-of-fold predictions and its beliefs are used.
    """

    @lru_cache(1)
    def load_networks(owner: str | None) -> tuple[nn.Module, "TransitionEstimator | None"]:
        return model.network(owner), _load_estimator(model, owner)

    for client, holdings in population.clients.items():
        splits = holdings.train, holdings.holdout, holdings.test
        rows = torch.cat([split.rows for split in splits])
        labels = torch.cat([split.labels for split in splits])
        samples = Samples(holdings.train.inputs, rows, (labels,))
        network, estimator = load_networks(client if model.is_personal else None)
        state = model.read_checkpoint(CHECKS, client) | model.read_checkpoint(model.stage, client)
        is_unseen = torch.arange(len(rows)) >= len(holdings.train)
        is_test = torch.arange(len(rows)) >= len(holdings.train) + len(holdings.holdout)
        if "out_of_fold" in state and is_unchanged and not model.description.has_epsilon:
            expand = expand_logits if model.description.predicts_classes else resize_outputs
            logits = torch.empty(len(rows), model.width)
            logits[~is_unseen] = expand(state["out_of_fold"], model.width)
            if is_unseen.any():
                logits[is_unseen] = model.apply(network, samples[is_unseen].with_targets())
            is_unseen[:] = True
        else:
            logits = model.apply(network, samples.with_targets())
            # Differential privacy keeps the model from memorising a row.
            is_unseen |= model.description.has_epsilon

        is_checked, is_outvoted = population.checks.is_checked[rows], state.get("outvoted", False)
        predicted = PredictedRows(rows, labels, logits, is_unseen, is_test, is_checked, is_outvoted)
        # Without an input, nothing speaks against a label.
        is_right = is_checked | torch.isin(rows, torch.from_numpy(population.source.empty_rows))
        if not model.description.predicts_classes:
            texts = [
                population.source.classes[at] for at in population.checks.labels[rows].tolist()
            ]
            yield (
                client,
                ScoredOutcomes(
                    **vars(predicted),
                    is_calibrated=False,
                    target=model.target_for(client),
                    outcomes=texts,
                    is_judged=~is_right,
                ),
            )
        else:
            log_columns = _log_columns(model, state, estimator, samples, logits)
            yield (
                client,
                _score_classes(model, predicted, state, log_columns, is_right, is_unchanged),
            )


def _score_classes(
    model: TrainedModel,
    predicted: PredictedRows,
    state: dict[str, Any],
    log_columns: Tensor | None,
    is_right: Tensor,
    is_unchanged: bool,
) -> ScoredLabels:
    """Add each row's posterior, from the client's stored `state` and the method's `log_columns`."""
    labels, classes = predicted.labels, model.description.classes
    could_not_tell = "out_of_fold" in state or model.description.has_epsilon
    beliefs = _hedged_posterior(predicted.logits, labels, log_columns, could_not_tell)
    if is_calibrated := "beliefs" in state and is_unchanged:
        learnt = expand_logits(state["beliefs"], len(classes))
        beliefs[~predicted.is_test] = learnt.double().softmax(1)
    beliefs = apply_verdicts(beliefs, labels, is_right)
    if is_calibrated:
        log_columns = identity_log_columns(beliefs.argmax(1), len(classes))
    elif log_columns is not None:
        log_columns = apply_checked_labels(log_columns, labels, predicted.is_checked)
    return ScoredLabels(
        **vars(predicted),
        is_calibrated=is_calibrated,
        classes=classes,
        posterior=beliefs,
        log_columns=log_columns,
    )


def _hedged_posterior(
    logits: Tensor, labels: Tensor, log_columns: Tensor | None, could_not_tell: bool
) -> Tensor:
    """Return the posterior, [N, C], with some weight kept for every label being right."""
    credence = CREDENCE_WITHOUT_EVIDENCE if log_columns is None and could_not_tell else CREDENCE
    if log_columns is None:
        log_columns = log_columns_without_transition(logits, labels)
    return one_hot(labels, logits.shape[1]).double().lerp(posterior(logits, log_columns), credence)


def _log_columns(
    model: TrainedModel,
    state: dict[str, Any],
    estimator: "TransitionEstimator | None",
    samples: Samples,
    logits: Tensor,
) -> Tensor | None:
    """Return log P(label | true class), [N, C], by the client's T or by T(x), if there is one."""
    labels = samples.labels
    log_columns = saved_log_columns(state, labels, logits.shape[1], rows=None)
    if log_columns is None and estimator is not None:
        log_columns = model.apply(estimator.log_columns, samples)
    if log_columns is None or state.get("outvoted") or not model.calibration:
        return log_columns
    doubt = max(model.calibration["doubt"], MIN_DOUBT)
    return interpolate_columns(log_columns.exp(), labels, doubt).log()


def _load_estimator(model: TrainedModel, client: str | None) -> "TransitionEstimator | None":
    """Return the network that estimates T(x), or None if the run has trained none."""
    if (stage := model.last_stage_with("estimator")) is None:
        return None
    # This import is late because Lightning is slow to load, and most runs need none here.
    from fedbeat.modules.transition_estimator import TransitionEstimator

    checkpoint = model.module_checkpoint(stage, client)
    checkpoint["hyper_parameters"].pop("optimizer", None)  # Its class need not be installed here.
    estimator = TransitionEstimator(**checkpoint["hyper_parameters"])
    estimator.load_state_dict(checkpoint["state_dict"])
    return estimator.eval()
