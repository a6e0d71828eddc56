"""The small classifier by whose doubts some noise models choose the labels to flip."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from fedbeat.data.inputs.batches import flat_features
from fedbeat.data.simulation.noise import CHUNK_ROWS, CleanData
from fedbeat.seeding import generator

# It takes few steps, so that it keeps doubts about the samples that are hard.
BATCH_SIZE, EPOCHS, MIN_STEPS = 128, 3, 200
# Adam moves every weight by about its rate, so the rate is this over the root of their number.
STEP_LENGTH = 0.028


@torch.enable_grad()
def fit_linear_classifier(clean: CleanData, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit these rows' true labels, and return a function from any rows to their logits, [N, C].

    It works in float64, so that processes with other numbers of threads flip the same labels.
    """
    random = generator(clean.seed, "linear classifier")

    def shuffled() -> Tensor:
        return rows[torch.randperm(len(rows), generator=random)]

    sample = flat_features(clean.inputs, shuffled()[:CHUNK_ROWS]).double()
    variance, mean = torch.var_mean(sample, 0, correction=0)
    if clean.inputs.kind != "vector":  # Pixels and words share a unit, and some hardly vary.
        variance = variance.mean()
    deviation = variance.sqrt().where(variance > 0, 1)
    weights = torch.zeros(len(mean) + 1, clean.num_classes, dtype=torch.float64, requires_grad=True)

    def logits(batch: Tensor) -> Tensor:
        standardised = (flat_features(clean.inputs, batch) - mean) / deviation
        return pad(standardised, (0, 1), value=1) @ weights

    optimizer = torch.optim.Adam([weights], STEP_LENGTH / len(mean) ** 0.5)
    for _ in range(max(EPOCHS, MIN_STEPS * BATCH_SIZE // max(len(rows), BATCH_SIZE))):
        for batch in shuffled().split(BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(logits(batch), clean.labels[batch]).backward()
            optimizer.step()
    weights.requires_grad_(False)
    return lambda asked: torch.cat([logits(chunk) for chunk in asked.split(CHUNK_ROWS)])
