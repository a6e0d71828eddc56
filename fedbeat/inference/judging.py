"""What a finished model makes of each client's labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedbeat.data.population import Population
from fedbeat.data.samples import Samples
from fedbeat.inference.trained import Trained
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.noise.compact_logits import expand_logits
from fedbeat.noise.likelihood import (
    apply_checked_labels,
    disputed_share,
    interpolate_columns,
    posterior,
    uniform_log_columns,
)

# Where calibration finds no wrong labels, they are still ranked, as at this doubt.
LEAST_DOUBT = 0.02


@dataclass(frozen=True)
class Judged:
    """One client's samples.

    Args:
        rows: Their rows in the source, [N].
        labels: [N].
        logits: What the model sees, without the label, [N, C].
        log_columns: log P(label | true class), [N, C].
        has_transition: Whether those come from the method's T, and not from a guess.
        is_unseen: Whether that model did not train on the sample, [N].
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

    @property
    def predicted(self) -> Tensor:
        return self.logits.argmax(1)

    @cached_property
    def belief(self) -> Tensor:
        """P(true class | x, label), [N, C]."""
        is_label = one_hot(self.labels, self.logits.shape[1]).double()
        return torch.where(
            self.is_checked[:, None], is_label, posterior(self.logits, self.log_columns)
        )

    @cached_property
    def scores(self) -> Tensor:
        """The probability that each label is wrong."""
        return self.belief.scatter(1, self.labels[:, None], 0).sum(1).clamp(max=1)


def judged(
    trained: Trained, population: Population, is_unchanged: bool
) -> Iterator[tuple[str, Judged]]:
    """Out-of-fold predictions serve where the run has them, and its data is unchanged."""
    models = lru_cache(1)(lambda owner: (trained.network(owner), _estimator(trained, owner)))
    for client, holdings in population.clients.items():
        parts = vars(holdings).values()
        labels = torch.cat([part.labels for part in parts])
        samples = Samples(holdings.train.inputs, torch.cat([p.rows for p in parts]), (labels,))
        network, estimator = models(client if trained.is_personal else None)
        logits = trained.outputs(network, samples.with_targets())
        private = trained.load(trained.stage, client)
        is_unseen = torch.arange(len(labels)) >= len(holdings.train)
        if trained.description.has_epsilon:  # No row has left a mark.
            is_unseen[:] = True
        elif "out_of_fold" in private and is_unchanged:
            logits[~is_unseen] = expand_logits(private["out_of_fold"], logits.shape[1])
            is_unseen[:] = True
        checked = population.is_checked
        is_checked = torch.zeros_like(is_unseen) if checked is None else checked[samples.rows]
        log_columns = _log_columns(trained, private, estimator, samples, logits)
        own = Judged(
            rows=samples.rows,
            labels=labels,
            logits=logits,
            log_columns=apply_checked_labels(log_columns, labels, is_checked),
            has_transition="transition" in private or estimator is not None,
            is_unseen=is_unseen,
            is_checked=is_checked,
            is_outvoted=private.get("outvoted", False),
        )
        yield client, own


def _log_columns(
    trained: Trained,
    private: dict[str, Any],
    estimator: TransitionEstimator | None,
    samples: Samples,
    logits: Tensor,
) -> Tensor:
    """log P(label | true class), [N, C]."""
    if private.get("outvoted"):  # Its label says nothing about a sample.
        return torch.zeros_like(logits)
    if "transition" in private:
        log_columns = private["transition"].log().T[samples.labels]
    elif estimator is not None:
        log_columns = trained.outputs(estimator.log_columns, samples)
    else:
        return uniform_log_columns(
            samples.labels, logits.shape[1], disputed_share(logits, samples.labels)
        )
    if not trained.calibration:
        return log_columns
    doubt = max(trained.calibration["doubt"], LEAST_DOUBT)
    return interpolate_columns(log_columns.exp(), samples.labels, doubt).log()


def _estimator(trained: Trained, client: str | None) -> TransitionEstimator | None:
    if (stage := trained.last_stage_with("estimator")) is None:
        return None
    saved = trained.model(stage, client)
    estimator = TransitionEstimator(**saved["hyper_parameters"])
    estimator.load_state_dict(saved["state_dict"])
    return estimator.eval()
