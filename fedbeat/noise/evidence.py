"""The test for label noise: does a T explain out-of-fold labels better than their being true?

It is a likelihood ratio, less one nat for each free parameter, as in the AIC. Every hypothesis
gives each client class frequencies of its own, so sicker patients at one are no evidence.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

Stack = Mapping[str, Tensor]

# In nats over all rows: what T must gain, besides one for each of its free parameters.
MIN_EVIDENCE = 2.0
# With up to 30 classes, fit every entry of T. With up to 100, do so only if that beats even noise.
MAX_CLASSES_ALWAYS_FULL, MAX_CLASSES_FOR_FULL_T = 30, 100
START_RATE, START_SPREAD = 0.2, 0.5
# Logits that were fitted to noisy labels are too flat. Left so, the search would remove the noise.
START_SHARPNESS = 3.0
# A class whose labels are wrong less often than this keeps that doubt in predictions.
MAX_RARE_RATE = 0.05


def hypotheses(start: Stack) -> dict[str, Stack]:
    """Return the stacks to fit: with true labels, even noise, and every entry of T free."""
    classes = len(start["bias"])
    true = {**start, "label_shift_scale": torch.ones(1)}
    diagonal = torch.tensor([math.log((1 - START_RATE) / START_RATE * (classes - 1))])
    even = {**true, "noise": diagonal, "spread": torch.tensor([START_SPREAD])}
    even["weights"] = START_SHARPNESS * start["weights"]
    if classes > MAX_CLASSES_FOR_FULL_T:
        return {"true": true, "even": even}
    return {"true": true, "even": even, "full": {**even, "noise": diagonal * torch.eye(classes)}}


def weigh_evidence(fits: Mapping[str, tuple[Stack, float]]) -> tuple[Stack, float]:
    """Return the stack with noise to go on from, and the evidence for noise in nats.

    `fits` holds each of the `hypotheses` once it is fitted, with its loss.
    """
    true_loss, (noisy, even_loss) = fits["true"][1], fits["even"]
    classes, evidence = len(noisy["bias"]), true_loss - even_loss - 2
    if "full" in fits:
        full, full_loss = fits["full"]
        full_evidence = true_loss - full_loss - classes * (classes - 1) - 1
        if classes <= MAX_CLASSES_ALWAYS_FULL or full_evidence > evidence:
            noisy = full
        evidence = max(evidence, full_evidence)
    return {name: part for name, part in noisy.items() if name != "label_shift_scale"}, evidence


def rare_mistakes(joint_counts: Tensor) -> Tensor:
    """Return the part of T that predictions keep, [C, C]: the rows that are almost always right.

    A class that has another label now and then looks just like an outcome that is never quite
    certain. Taking that doubt out of a prediction gains little if the labels are wrong, and makes
    it overconfident if they are not.

    Args:
        joint_counts: The expected number of rows by true class and label, [C, C].
    """
    transition = (joint_counts / joint_counts.sum(1, keepdim=True)).float()
    is_rare = transition.diagonal()[:, None] > 1 - MAX_RARE_RATE
    return transition.where(is_rare, torch.eye(len(transition)))
