"""The adapted model: a weighted sum of the joint and the local model's logits, plus a bias.

Its `weights`, [2 + C], are the joint model's factor, the local model's factor, and a bias for each
class. One client fits them on its own rows, with T held fixed and a prior that favours the joint
model unchanged. In contrast, `learners/stacking.py` fits one stack for all clients from sums, can
fit T with it, and has a prior that favours equal weights.
"""

import torch
from torch import Tensor, nn

from fedbeat.noise.likelihood import forward_corrected_losses

# The L2 penalties on the distance from the joint model, whose weights are [1, 0, 0, ...].
FACTOR_PENALTY, BIAS_PENALTY = 4.0, 1.0


class AdaptedNetwork(nn.Module):
    weights: Tensor

    def __init__(self, joint: nn.Module, alone: nn.Module, weights: list[float]) -> None:
        super().__init__()
        self.joint, self.alone = joint, alone
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, x: Tensor) -> Tensor:
        classes = len(self.weights) - 2
        return combine_logits(self.weights, self.joint(x)[:, :classes], self.alone(x)[:, :classes])


def combine_logits(weights: Tensor, joint: Tensor, alone: Tensor) -> Tensor:
    """Return the adapted logits from those of the joint and the local model. All are [N, C]."""
    return weights[0] * joint + weights[1] * alone + weights[2:]


@torch.enable_grad()
def fit_weights(joint: Tensor, alone: Tensor, log_columns: Tensor) -> Tensor:
    """Return the weights, [2 + C], that minimise the penalised loss through T.

    Args:
        joint: The joint model's logits on rows that neither model trained on, [N, C].
        alone: The local model's logits on those rows, [N, C].
        log_columns: log T[:, label] for those rows, [N, C].
    """
    rows, classes = joint.shape
    prior_mean = torch.eye(1, 2 + classes)[0]
    penalties = torch.tensor([FACTOR_PENALTY] * 2 + [BIAS_PENALTY] * classes)
    weights = prior_mean.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = forward_corrected_losses(combine_logits(weights, joint, alone), log_columns).sum()
        penalty = (penalties * (weights - prior_mean).square()).sum()
        objective = (loss + penalty) / max(rows, 1)
        objective.backward()
        return objective

    optimizer.step(closure)
    return weights.detach()


def out_of_fold_logits(joint: Tensor, alone: Tensor, log_columns: Tensor, folds: Tensor) -> Tensor:
    """Return each row's adapted logits, [N, C], under weights fitted without the row's fold."""
    logits = torch.empty_like(joint)
    for fold in folds.unique():
        in_fold = folds == fold
        weights = fit_weights(joint[~in_fold], alone[~in_fold], log_columns[~in_fold])
        logits[in_fold] = combine_logits(weights, joint[in_fold], alone[in_fold])
    return logits
