"""The mean and the variance of inputs that are not a table's."""

import torch

from fedbeat.data.samples import Samples


def moments(samples: Samples) -> tuple[list[float], list[float]]:
    """Return the mean and the variance of each channel or feature. Text has neither."""
    if samples.inputs.kind == "text":
        return [], []
    by_batch = []
    for raw, *_ in samples.batches(256):
        variance, mean = torch.var_mean(raw.flatten(0, -2).double(), dim=0, correction=0)
        by_batch.append((len(raw), mean.tolist(), variance.tolist()))
    counts, means, variances = (
        torch.tensor(column, dtype=torch.float64) for column in zip(*by_batch, strict=True)
    )
    shares = counts[:, None] / counts.sum().clamp(min=1)
    mean = (shares * means).sum(0)
    return mean.tolist(), (shares * (variances + (means - mean) ** 2)).sum(0).tolist()
