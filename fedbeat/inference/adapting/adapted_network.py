"""The adapted model: a weighted sum of the joint and the local model's outputs, plus a bias.

Its `weights`, [2 + W], are the joint model's factor, the local model's factor, and a bias for each
output. One client fits them on its own rows, with any T held fixed and a prior that favours the
joint model unchanged. In contrast, `learners/stacking.py` fits one stack for all clients from sums,
can fit T with it, and has a prior that favours equal weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedbeat.targets.target import resize_outputs

# From outputs, [N, W], and labels to each row's loss, [N]: `Target.losses`, or the loss through T.
Losses = Callable[[Tensor, Tensor], Tensor]

# The L2 penalties on the distance from the joint model, whose weights are [1, 0, 0, ...].
FACTOR_PENALTY, BIAS_PENALTY = 4.0, 1.0


class AdaptedNetwork(nn.Module):
    weights: Tensor

    def __init__(self, joint: nn.Module, alone: nn.Module, weights: list[float]) -> None:
        super().__init__()
        self.joint, self.alone = joint, alone
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, x: Tensor) -> Tensor:
        width = len(self.weights) - 2
        joint, alone = resize_outputs(self.joint(x), width), resize_outputs(self.alone(x), width)
        return combine_outputs(self.weights, joint, alone)


def combine_outputs(weights: Tensor, joint: Tensor, alone: Tensor) -> Tensor:
    """Return the adapted outputs from those of the joint and the local model. All are [N, W]."""
    return weights[0] * joint + weights[1] * alone + weights[2:]


@torch.enable_grad()
def fit_weights(joint: Tensor, alone: Tensor, labels: Tensor, losses: Losses) -> Tensor:
    """Return the weights, [2 + W], that minimise the penalised loss.

    Args:
        joint: The joint model's outputs on rows that neither model trained on, [N, W].
        alone: The local model's outputs on those rows, [N, W].
        labels: Those rows' labels, in the form that `losses` takes.
    """
    rows, width = joint.shape
    prior_mean = torch.eye(1, 2 + width)[0]
    penalties = torch.tensor([FACTOR_PENALTY] * 2 + [BIAS_PENALTY] * width)
    weights = prior_mean.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = losses(combine_outputs(weights, joint, alone), labels).sum()
        penalty = (penalties * (weights - prior_mean).square()).sum()
        objective = (loss + penalty) / max(rows, 1)
        objective.backward()
        return objective

    optimizer.step(closure)
    return weights.detach()


def out_of_fold_outputs(
    joint: Tensor, alone: Tensor, labels: Tensor, losses: Losses, folds: Tensor
) -> Tensor:
    """Return each row's adapted outputs, [N, W], under weights fitted without the row's fold."""
    outputs = torch.empty_like(joint)
    for fold in folds.unique():
        in_fold = folds == fold
        weights = fit_weights(joint[~in_fold], alone[~in_fold], labels[~in_fold], losses)
        outputs[in_fold] = combine_outputs(weights, joint[in_fold], alone[in_fold])
    return outputs
