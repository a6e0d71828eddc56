"""The joint model adapted to a client: weighed against its own model, with its own class shares."""

import torch
from torch import Tensor

from fedbeat.inference.serving import stacked

# How strongly the two factors, and the bias, are pulled towards the joint model as it is.
FACTOR_PULL, BIAS_PULL = 4.0, 1.0


def losses_of(logits: Tensor, log_columns: Tensor) -> Tensor:
    """Each label's loss, through T[:, label] for each sample, [N, C]."""
    return -(logits.log_softmax(1) + log_columns).logsumexp(1)


@torch.enable_grad()
def fitted_weights(joint: Tensor, alone: Tensor, log_columns: Tensor) -> Tensor:
    """Those of `Stacked`, from the two models' logits for samples that neither has trained on."""
    start = torch.eye(1, 2 + joint.shape[1])[0]
    pull = torch.tensor([FACTOR_PULL] * 2 + [BIAS_PULL] * joint.shape[1])
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = losses_of(stacked(weights, joint, alone), log_columns).sum()
        total = (total + (pull * (weights - start).square()).sum()) / max(len(joint), 1)
        total.backward()
        return total

    optimizer.step(loss)
    return weights.detach()


def cross_validated(joint: Tensor, alone: Tensor, log_columns: Tensor, folds: Tensor) -> Tensor:
    """Each sample's logits, under weights that were fitted without its fold."""
    logits = torch.empty_like(joint)
    for fold in folds.unique():
        own, rest = folds == fold, folds != fold
        weights = fitted_weights(joint[rest], alone[rest], log_columns[rest])
        logits[own] = stacked(weights, joint[own], alone[own])
    return logits
