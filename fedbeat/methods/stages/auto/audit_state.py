"""What clients keep at the end of Auto for the audit, and the counts of noise that they send."""

from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor

from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.message import Tensors
from fedbeat.learners.stacking import Predictions
from fedbeat.methods.stages.diagnostics import report_shared_transition
from fedbeat.methods.stages.scoring import report_out_of_fold
from fedbeat.noise.compact_logits import compress_logits
from fedbeat.noise.evidence import MAX_CLASSES_FOR_FULL_T
from fedbeat.noise.likelihood import posterior, select_log_columns


def zero_noise_counts(stack: Tensors) -> dict[str, Tensor]:
    """Return zeros for the number of `labels`, and for the `expected_wrong` among them.

    If the stack has noise and few enough classes, `joint` counts true classes by labels, [C, C].
    """
    shapes: dict[str, tuple[int, ...]] = {"labels": (), "expected_wrong": ()}
    classes = len(stack["bias"])
    if "noise" in stack and classes <= MAX_CLASSES_FOR_FULL_T:
        shapes["joint"] = classes, classes
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}


def save_for_audit(
    batch: ClientBatch, predictions: Predictions, stack: Tensors, outvoted: Sequence[bool]
) -> dict[str, Tensor]:
    """Have each client save its out-of-fold logits and any T, and return their counts of noise."""
    transitions = predictions.transitions(stack) if "noise" in stack else repeat(None)
    by_client = predictions.logits(stack).float().split(batch.sizes)
    counts = zero_noise_counts(stack)
    for client, logits, transition, is_outvoted in zip(
        batch.members, by_client, transitions, outvoted, strict=False
    ):
        labels = client.train.labels
        state = {"out_of_fold": compress_logits(logits, labels), "outvoted": is_outvoted}
        if is_outvoted:
            client.report("outvoted", 1)
        else:
            client.report("disputed", (logits.argmax(1) != labels).sum(), len(labels))
            report_out_of_fold(client, logits, client.description.target)
            # This serves the figures by client. Over all clients, the class shares replace it.
            client.report("out_of_fold_guess_accuracy", labels.bincount().max(), len(labels))
        if transition is not None and not is_outvoted:
            is_unchecked = ~client.trusted
            belief = posterior(logits, select_log_columns(transition, labels))[is_unchecked]
            counts["expected_wrong"] += belief.scatter(1, labels[is_unchecked, None], 0).sum()
            counts["labels"] += len(labels)
            if "joint" in counts:
                counts["joint"].index_add_(1, labels[is_unchecked], belief.T)
            report_shared_transition(client, transition)
            state["transition"] = transition
        client.save(state)
    return counts
