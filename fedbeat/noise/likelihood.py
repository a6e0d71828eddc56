"""The likelihood of a noisy label: the loss through T, and the posterior of the true class.

All that these need of T is each row's *column*, T[:, label]: the chance of the row's label under
each true class. `log_columns`, [N, C], holds their logarithms. So the same functions serve one T
for all rows, one for each client, and a T(x) that depends on the input.
"""

import math

import torch
from torch import Tensor, nn

# It stands for log 0, and keeps losses finite.
LOG_IMPOSSIBLE = -50.0
# A client's class shares are measured as if it had so many more labels of each class.
PRIOR_LABELS = 5


def select_log_columns(
    transition: Tensor, labels: Tensor, is_checked: Tensor | None = None
) -> Tensor:
    """Return log T[:, label] for each row, [N, C].

    Args:
        transition: T, [C, C].
        labels: [N].
        is_checked: True for the labels that a person has checked, [N].
    """
    log_columns = transition.T[labels].log()
    return (
        log_columns if is_checked is None else apply_checked_labels(log_columns, labels, is_checked)
    )


def apply_checked_labels(log_columns: Tensor, labels: Tensor, is_checked: Tensor) -> Tensor:
    """Return `log_columns` with the identity's column for each label that a person has checked.

    This is how checked labels enter the loss and the posterior: they bypass T.
    """
    certain = identity_log_columns(labels, log_columns.shape[1])
    return torch.where(is_checked[:, None], certain, log_columns)


def identity_log_columns(labels: Tensor, classes: int) -> Tensor:
    """Return the log columns, [N, C], of labels that are never wrong."""
    is_other_class = torch.arange(classes, device=labels.device) != labels[:, None]
    return is_other_class * LOG_IMPOSSIBLE


def log_columns_without_transition(logits: Tensor, labels: Tensor) -> Tensor:
    """Return one client's log columns, [N, C], if all that the model disputes were wrong labels.

    A wrong label is taken to be drawn like any other of the client's, and the model's class shares
    are moved to the client's. So neither a rare class nor a registry of cases looks wrong as such.
    """
    is_label = nn.functional.one_hot(labels, logits.shape[1]).float()
    counts = is_label.sum(0)
    shift = ((counts + PRIOR_LABELS) / (logits.softmax(1).sum(0) + PRIOR_LABELS)).log()
    shares = counts / len(labels)
    disputed = disputed_share(logits + shift, labels)
    redrawn = (disputed / (1 - shares.square().sum()).clamp(min=1e-6)).clamp(0.01, 0.9)
    return is_label.lerp(shares[labels, None], redrawn).log() + shift


def interpolate_columns(columns: Tensor, labels: Tensor, doubt: float) -> Tensor:
    """Interpolate from the identity's columns, at a `doubt` of 0, to `columns`, at 1.

    Both `columns` and the result are probabilities, [N, C], and not their logarithms.
    """
    return nn.functional.one_hot(labels, columns.shape[1]).to(columns).lerp(columns, doubt)


def forward_corrected_losses(logits: Tensor, log_columns: Tensor) -> Tensor:
    """Return each row's loss through T, [N]: −log Σᵢ softmax(logits)ᵢ · T[i, label].

    This is forward correction (Patrini et al., 2017), and equation 7 of the FedBeat paper. Both
    arguments are [N, C], and further leading axes broadcast. The sum is taken in log space and in
    at least float32, so that it stays finite under half precision.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return -(logits.log_softmax(-1, dtype=dtype) + log_columns).logsumexp(-1)


def forward_corrected_gradient(logits: Tensor, log_columns: Tensor) -> Tensor:
    """Return the gradient of each row's loss through T by its logits. All shapes are [N, C]."""
    return logits.softmax(1) - posterior(logits, log_columns).to(logits)


def sharpened_loss(logits: Tensor, log_columns: Tensor, sharpness: float) -> Tensor:
    """Return the batch's mean of −(1/β) · log Σᵢ (pᵢ · T[i, label])^β / (C · mᵢ)^(β − 1).

    Here p is the softmax, and β the `sharpness`. The gradient is that of a cross-entropy towards
    the posterior raised to the power β, so β = 1 gives forward correction. mᵢ is the batch's mean
    of pᵢ, held constant. Without it, the power would also sharpen the classes' shares, until the
    smaller classes vanish.
    """
    return -_sharpened_terms(logits, log_columns, sharpness).logsumexp(1).mean() / sharpness


def sharpened_posterior(logits: Tensor, log_columns: Tensor, sharpness: float) -> Tensor:
    """Return the probabilities, [N, C], towards which `sharpened_loss` moves each row."""
    return _sharpened_terms(logits, log_columns, sharpness).softmax(1)


def _sharpened_terms(logits: Tensor, log_columns: Tensor, sharpness: float) -> Tensor:
    rows, classes = logits.shape
    log_probabilities = logits.log_softmax(1)
    log_shares = log_probabilities.detach().logsumexp(0) + math.log(classes / rows)
    return sharpness * (log_probabilities + log_columns) - (sharpness - 1) * log_shares


def posterior(logits: Tensor, log_columns: Tensor) -> Tensor:
    """Return P(true class | input, label) in float64, by Bayes' rule. All shapes are [N, C]."""
    return (logits.double() + log_columns).softmax(1)


def disputed_share(logits: Tensor, labels: Tensor) -> float:
    """Return the share of the labels, [N], that the logits, [N, C], do not predict."""
    return float((logits.argmax(1) != labels).float().mean())
