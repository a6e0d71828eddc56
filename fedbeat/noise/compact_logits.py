"""A compact form of logits, so that a run's folder does not grow with rows × classes."""

import math

import torch
from torch import Tensor

from fedbeat.noise.evidence import MAX_CLASSES_FOR_FULL_T

KEPT_CLASSES = 20


def compress_logits(logits: Tensor, labels: Tensor) -> Tensor | dict[str, Tensor]:
    """Return the logits, [N, C], in the form in which they are stored.

    With too many classes for a full T, a row keeps the logits of its label and of its likeliest
    other classes. Those keep their probabilities, and the remaining classes share theirs evenly.
    """
    classes = logits.shape[1]
    if classes <= MAX_CLASSES_FOR_FULL_T:
        return logits.clone()
    kept = logits.scatter(1, labels[:, None], math.inf).topk(KEPT_CLASSES).indices
    rest_total = logits.scatter(1, kept, -math.inf).logsumexp(1, keepdim=True)
    rest_logit = rest_total - math.log(classes - KEPT_CLASSES)
    return {"classes": kept.int(), "logits": logits.gather(1, kept), "rest": rest_logit}


def expand_logits(stored: Tensor | dict[str, Tensor], classes: int) -> Tensor:
    """Return the logits, [N, C], from their stored form."""
    if isinstance(stored, torch.Tensor):
        return stored
    logits = stored["rest"].repeat(1, classes)
    return logits.scatter_(1, stored["classes"].long(), stored["logits"])
