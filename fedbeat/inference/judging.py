"""What a finished model makes of each client's labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.population import Population
from fedbeat.data.samples import Samples
from fedbeat.inference.trained import Trained
from fedbeat.modules.beliefs import disputed_share, even_columns, posterior, trusted_columns
from fedbeat.modules.transition_estimator import TransitionEstimator

# Where calibration finds no wrong labels, they are still ranked, as at this doubt.
LEAST_DOUBT = 0.02


@dataclass(frozen=True)
class Judged:
    """One client's samples.

    Args:
        rows: Their rows in the source, [N].
        labels: [N].
        predicted: The class that the model sees, without the label, [N].
        belief: P(true class | x, label), [N, C].
        is_unseen: Whether that model did not train on the sample, [N].
        is_outvoted: Whether the client's labels were left out of training.
    """

    rows: Tensor
    labels: Tensor
    predicted: Tensor
    belief: Tensor
    is_unseen: Tensor
    is_outvoted: bool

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
        network, estimator = models(trained.owner(client))
        logits = trained.outputs(network, samples.with_targets())
        private = trained.load(trained.stage, client)
        is_unseen = torch.arange(len(labels)) >= len(holdings.train)
        if "out_of_fold" in private and is_unchanged:
            logits[~is_unseen] = private["out_of_fold"]
            is_unseen[:] = True
        belief = posterior(logits, _log_columns(trained, private, estimator, samples, logits))
        is_outvoted = private.get("outvoted", False)
        yield client, Judged(samples.rows, labels, logits.argmax(1), belief, is_unseen, is_outvoted)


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
        return even_columns(samples.labels, logits.shape[1], disputed_share(logits, samples.labels))
    if not trained.calibration:
        return log_columns
    doubt = max(trained.calibration["doubt"], LEAST_DOUBT)
    return trusted_columns(log_columns.exp(), samples.labels, doubt).log()


def _estimator(trained: Trained, client: str | None) -> TransitionEstimator | None:
    if (stage := trained.last_stage_with("estimator")) is None:
        return None
    saved = trained.model(stage, client)
    estimator = TransitionEstimator(**saved["hyper_parameters"])
    estimator.load_state_dict(saved["state_dict"])
    return estimator.eval()
