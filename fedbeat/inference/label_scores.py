"""Scoring each client's labels with a finished model, for the audit, the report and `adapt`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedbeat.data.population import Population
from fedbeat.data.samples import Samples
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.noise.compact_logits import expand_logits
from fedbeat.noise.likelihood import (
    apply_checked_labels,
    disputed_share,
    interpolate_columns,
    posterior,
    select_log_columns,
    uniform_log_columns,
)

# If calibration finds no wrong labels, the audit still ranks labels, as if this were the doubt.
MIN_DOUBT = 0.02


@dataclass(frozen=True)
class ScoredLabels:
    """One client's labels, with a model's predictions for their rows.

    Args:
        rows: The row numbers in the source, [N].
        labels: [N].
        logits: The model's prediction from the input alone, [N, C].
        log_columns: log P(label | true class), [N, C].
        has_transition: True if `log_columns` come from a T that the method estimated, and False
            if they assume uniform noise.
        is_unseen: Whether the logits come from a model that did not train on the row, [N].
        is_checked: Whether a person has confirmed or corrected the label, [N].
        is_outvoted: Whether the client's labels were left out of training.
    """

    rows: Tensor
    labels: Tensor
    logits: Tensor
    log_columns: Tensor
    has_transition: bool
    is_unseen: Tensor
    is_checked: Tensor
    is_outvoted: bool

    @cached_property
    def posterior(self) -> Tensor:
        """P(true class | input, label), [N, C]."""
        probabilities = posterior(self.logits, self.log_columns)
        # `log_columns` leave a checked label a trace of doubt, but its score must be exactly 0.
        certain = one_hot(self.labels, self.logits.shape[1]).double()
        return torch.where(self.is_checked[:, None], certain, probabilities)

    @property
    def mistake_probabilities(self) -> Tensor:
        """The posterior with 0 for each row's label, [N, C]."""
        return self.posterior.scatter(1, self.labels[:, None], 0)

    @cached_property
    def scores(self) -> Tensor:
        """The probability that each label is wrong, [N]."""
        return self.mistake_probabilities.sum(1).clamp(max=1)

    @property
    def alternatives(self) -> Tensor:
        """Each row's likeliest class other than its label, [N]."""
        return self.posterior.scatter(1, self.labels[:, None], -1).argmax(1)


def score_labels(
    model: TrainedModel, population: Population, is_unchanged: bool
) -> Iterator[tuple[str, ScoredLabels]]:
    """Yield each client's name and scored labels: training rows, then held-out and test rows.

    Training rows get the run's out-of-fold predictions, if it has some and its data `is_unchanged`.
    """

    @lru_cache(1)
    def load_networks(owner: str | None) -> tuple[nn.Module, TransitionEstimator | None]:
        return model.network(owner), _load_estimator(model, owner)

    for client, holdings in population.clients.items():
        splits = holdings.train, holdings.holdout, holdings.test
        rows = torch.cat([split.rows for split in splits])
        labels = torch.cat([split.labels for split in splits])
        samples = Samples(holdings.train.inputs, rows, (labels,))
        network, estimator = load_networks(client if model.is_personal else None)
        logits = model.apply(network, samples.with_targets())
        client_state = model.read_checkpoint(model.stage, client)
        is_unseen = torch.arange(len(labels)) >= len(holdings.train)
        if model.description.has_epsilon:  # Differential privacy keeps it from memorising a row.
            is_unseen[:] = True
        elif "out_of_fold" in client_state and is_unchanged:
            logits[~is_unseen] = expand_logits(client_state["out_of_fold"], logits.shape[1])
            is_unseen[:] = True
        is_checked = torch.zeros_like(is_unseen)
        if population.is_checked is not None:
            is_checked = population.is_checked[rows]
        log_columns = _log_columns(model, client_state, estimator, samples, logits)
        scored = ScoredLabels(
            rows=rows,
            labels=labels,
            logits=logits,
            log_columns=apply_checked_labels(log_columns, labels, is_checked),
            has_transition="transition" in client_state or estimator is not None,
            is_unseen=is_unseen,
            is_checked=is_checked,
            is_outvoted=client_state.get("outvoted", False),
        )
        yield client, scored


def _log_columns(
    model: TrainedModel,
    client_state: dict[str, Any],
    estimator: TransitionEstimator | None,
    samples: Samples,
    logits: Tensor,
) -> Tensor:
    """Return log P(label | true class), [N, C]: by the client's T, by T(x), or by uniform noise."""
    labels = samples.labels
    if client_state.get("outvoted"):  # This client's labels say nothing about the true class.
        return torch.zeros_like(logits)
    if "transition" in client_state:
        log_columns = select_log_columns(client_state["transition"], labels)
    elif estimator is not None:
        log_columns = model.apply(estimator.log_columns, samples)
    else:
        return uniform_log_columns(labels, logits.shape[1], disputed_share(logits, labels))
    if not model.calibration:
        return log_columns
    doubt = max(model.calibration["doubt"], MIN_DOUBT)
    return interpolate_columns(log_columns.exp(), labels, doubt).log()


def _load_estimator(model: TrainedModel, client: str | None) -> TransitionEstimator | None:
    """Return the network that estimates T(x), or None if the run has trained none."""
    if (stage := model.last_stage_with("estimator")) is None:
        return None
    checkpoint = model.module_checkpoint(stage, client)
    estimator = TransitionEstimator(**checkpoint["hyper_parameters"])
    estimator.load_state_dict(checkpoint["state_dict"])
    return estimator.eval()
