"""Reading what a client has saved about its wrong labels. This needs no Lightning."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedbeat.noise.likelihood import select_log_columns

# The stage that learns from checked labels.
CHECKS = "checks"


def saved_log_columns(
    saved: Mapping[str, Any], labels: Tensor, classes: int, rows: slice | None
) -> Tensor | None:
    """Return log P(label | true class), [N, C], from a client's saved state, or None without a T.

    Args:
        labels: [N].
        rows: Which of the training and then the held-out rows the labels belong to. None means
            other rows, for which the saved columns of a T(x) cannot serve.
    """
    if saved.get("outvoted"):  # This client's labels say nothing about the true class.
        return torch.zeros(len(labels), classes)
    if "transition" in saved:
        return select_log_columns(saved["transition"], labels)
    if "holdout_log_columns" in saved and rows is not None:
        return torch.cat([saved["log_columns"], saved["holdout_log_columns"]])[rows]
    return None
