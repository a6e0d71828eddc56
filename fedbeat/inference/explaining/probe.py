"""Running a network on rows in which one column has been replaced."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from fedbeat.data.schema import Schema
from fedbeat.errors import require
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.targets.ranking import positive_class
from fedbeat.targets.target import resize_outputs

CELLS_PER_BATCH = 2**15


def column_slots(schema: Schema) -> dict[str, Tensor]:
    """Return each column's positions in a prepared input. An array's columns are x0, x1, ..."""
    require(
        schema.kind == "vector" and not schema.encoder,
        "Only the columns of a table or an array can be explained, not texts or images.",
    )
    slots = defaultdict(list)
    for slot, key in enumerate(schema.input_names or (f"x{i}" for i in range(schema.shape[0]))):
        slots[key.partition("\0")[0]].append(slot)
    return {name: torch.tensor(positions) for name, positions in slots.items()}


def explained_predictions(model: TrainedModel) -> dict[int, str]:
    """Name the predictions to explain, by position in `Target.predict`. Of two classes, one."""
    if "probabilities" not in model.target.prediction_names:
        return {0: model.target.prediction_names[0]}
    names = {index: f"p_{name}" for index, name in enumerate(model.description.classes)}
    if model.target.outputs == 1 and len(names) == 2:
        positive = positive_class(model.run.arrays)
        return {positive: names[positive]}
    return names


class Probe:
    """A network with prepared `inputs`, [N, D], and its first `width` outputs for them."""

    def __init__(self, network: nn.Module, inputs: Tensor, width: int) -> None:
        self.network, self.inputs, self.width = network, inputs, width
        self.outputs = self._run(torch.arange(len(inputs)), torch.arange(0), inputs[:, :0])

    def outputs_with(self, slots: Tensor, values: Tensor) -> Tensor:
        """Return the outputs, [K, N, W], with S slots set to `values`, [K, N or 1, S]."""
        values = values.expand(-1, len(self.inputs), -1)
        is_changed = (values != self.inputs[:, slots]).any(2)
        outputs = self.outputs.repeat(len(values), 1, 1)
        if is_changed.any():
            outputs[is_changed] = self._run(is_changed.nonzero()[:, 1], slots, values[is_changed])
        return outputs

    @torch.no_grad()
    def _run(self, rows: Tensor, slots: Tensor, values: Tensor) -> Tensor:
        size = max(32, CELLS_PER_BATCH // self.inputs.shape[1])
        outputs = [
            self.network(self.inputs[batch].index_copy_(1, slots, batch_values))
            for batch, batch_values in zip(rows.split(size), values.split(size), strict=True)
        ]
        return resize_outputs(torch.cat(outputs), self.width).float()
