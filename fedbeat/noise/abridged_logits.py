"""Logits in little room, so that a run's folder does not grow with rows × classes."""

import math

import torch
from torch import Tensor

MOST_WHOLE, KEPT = 100, 20


def abridged(logits: Tensor, labels: Tensor) -> Tensor | dict[str, Tensor]:
    """With many classes, a row keeps its label's logit, its highest others and the rest's level.

    The kept classes keep their probabilities. The rest share theirs evenly.
    """
    classes = logits.shape[1]
    if classes <= MOST_WHOLE:
        return logits.clone()
    kept = logits.scatter(1, labels[:, None], math.inf).topk(KEPT).indices
    rest = logits.scatter(1, kept, -math.inf).logsumexp(1, keepdim=True) - math.log(classes - KEPT)
    return {"classes": kept.int(), "logits": logits.gather(1, kept), "rest": rest}


def restored(stored: Tensor | dict[str, Tensor], classes: int) -> Tensor:
    if isinstance(stored, torch.Tensor):
        return stored
    return stored["rest"].repeat(1, classes).scatter_(1, stored["classes"].long(), stored["logits"])
