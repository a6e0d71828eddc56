"""The sums by which a plain stack, of `weights` and a `bias`, is fitted to any target's loss."""

import torch
from torch import Tensor

from fedbeat.federation.message import Tensors
from fedbeat.learners.fisher import MAX_FULL_FISHER
from fedbeat.targets.target import Target


def stack_outputs(out_of_fold: Tensor, stack: Tensors) -> Tensor:
    """Return the stack's outputs, [N, W], from the learners', [N, learners, W]."""
    return (out_of_fold * stack["weights"][:, None]).sum(1) + stack["bias"]


@torch.enable_grad()
def stack_statistics(
    target: Target, out_of_fold: Tensor, labels: Tensor, stack: Tensors
) -> Tensors:
    """Return the summed loss, with its gradient and Hessian by the weights and then the bias.

    The loss must be a sum over the W outputs. Where it bends downwards, it counts as flat.
    """
    outputs = stack_outputs(out_of_fold, stack).requires_grad_()
    loss = target.losses(outputs, labels.double()).sum()
    (gradients,) = torch.autograd.grad(loss, outputs, create_graph=True)
    curvatures = torch.autograd.grad(gradients.sum(), outputs)[0].clamp(min=0)
    gradients = gradients.detach()

    gradient = torch.cat([torch.einsum("nlw,nw->l", out_of_fold, gradients), gradients.sum(0)])
    weighted = out_of_fold * curvatures[:, None]
    by_weights = torch.einsum("nlw,nkw->lk", weighted, out_of_fold)
    if len(gradient) > MAX_FULL_FISHER:
        hessian = torch.cat([by_weights.diag(), curvatures.sum(0)])
    else:
        mixed, by_bias = weighted.sum(0), curvatures.sum(0).diag()
        hessian = torch.cat([torch.cat([by_weights, mixed], 1), torch.cat([mixed.T, by_bias], 1)])
    return {"loss": loss.detach(), "gradient": gradient, "fisher": hessian}
