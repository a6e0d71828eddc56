"""The columns that moved a row's prediction most, against what a typical value would give."""

from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.data.description import Description
from fedbeat.data.description.cohort import MAX_LEVELS, count_of_level
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.samples import Samples
from fedbeat.inference.explaining.probe import (
    Probe,
    column_slots,
    explained_predictions,
    spelt_name,
)
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.targets.target import Target

ROWS_PER_PROBE = 2048
# A smaller change of a network's outputs is rounding.
TOLERANCE = 1e-6


def reason_names(count: int) -> list[str]:
    """Return the names of the columns that `find_reasons` fills."""
    ranks = range(1, count + 1)
    return ["effect_on", *(f"{kind}_{rank}" for rank in ranks for kind in ("reason", "effect"))]


def find_reasons(
    model: TrainedModel, network: nn.Module, target: Target, samples: Samples, count: int
) -> list[list[Any]]:
    """Return for each row the prediction that is explained, then `count` columns and effects.

    An effect is the prediction less what it would be with the column at its median, or less its
    mean over the categories, by their shares. A column without any effect is given as None.
    """
    schema, names = model.description, explained_predictions(model)
    slots, positions = column_slots(schema), torch.tensor(list(names))
    # Preparing centres the numbers, so their typical value is 0, with no flag for a gap.
    typical = {name: (torch.zeros(1, 1, len(slots[name])), torch.ones(1)) for name in slots}
    for column in schema.columns:
        if column.categories:
            name = spelt_name(schema, column.name)
            counts, codes = _count_categories(schema, column).sort(descending=True, stable=True)
            commonest = slots[name][codes[:MAX_LEVELS]]
            one_hot = nn.functional.one_hot(commonest, schema.raw_shape[0])
            typical[name] = schema.prepare(one_hot)[:, None, slots[name]], counts[:MAX_LEVELS]
    columns, reasons = list(slots), []
    for raw, *_ in samples.batches(ROWS_PER_PROBE):
        probe = Probe(network, schema.prepare(raw), model.width)
        explained = positions[target.predict(probe.outputs)[:, positions].argmax(1)]
        effects = [_effects(target, probe, explained, slots[c], *typical[c]) for c in columns]
        by_column = torch.stack(effects, 1)
        leading = by_column.abs().argsort(dim=1, descending=True, stable=True)[:, :count]
        sizes = by_column.gather(1, leading).tolist()
        for index, row_columns, row_sizes in zip(
            explained.tolist(), leading.tolist(), sizes, strict=True
        ):
            cells: list[Any] = [names[index]]
            for column_index, size in zip(row_columns, row_sizes, strict=True):
                cells += [columns[column_index], float(f"{size:.4g}")] if size else []
            reasons.append(cells + [None] * (1 + 2 * count - len(cells)))
    return reasons


def _count_categories(schema: Description, column: Column) -> Tensor:
    """Return the training rows of each category that the cohort names, or else 1 for all."""
    counts_by_column = {variable["name"]: variable["counts"] for variable in schema.cohort}
    pooled = counts_by_column.get(column.name, {})
    counts = torch.tensor([count_of_level(pooled, name) for name in column.categories or ()])
    return counts if counts.any() else torch.ones_like(counts)


def _effects(
    target: Target, probe: Probe, explained: Tensor, slots: Tensor, typical: Tensor, counts: Tensor
) -> Tensor:
    """Return one column's effect on each row's `explained` prediction, [N].

    The column's K `typical` values, [K, 1, S], are weighted by their `counts`, [K].
    """

    def predict(outputs: Tensor) -> Tensor:
        # In float32, a probability near 1 would not move.
        return target.predict(outputs.double()).gather(1, explained[:, None])[:, 0].double()

    outputs = probe.outputs_with(slots, typical)
    changes = predict(probe.outputs) - torch.stack([predict(other) for other in outputs])
    effects = (counts / counts.sum()).double() @ changes
    return effects.where((outputs - probe.outputs).abs().amax((0, 2)) > TOLERANCE, 0)
