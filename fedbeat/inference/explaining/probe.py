"""Running a network on rows in which one column has been replaced."""

from collections import defaultdict
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from fedbeat.data.schema import Schema
from fedbeat.errors import require
from fedbeat.inference.explaining.forest import Forest
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.networks.blend import Blend
from fedbeat.targets.ranking import positive_class
from fedbeat.targets.target import resize_outputs

BATCH_SIZE = 512


def spelt_name(schema: Schema, name: str) -> str:
    """Return a column's name as the user's file writes it."""
    return schema.rules.spellings.get(name, name)


def column_slots(schema: Schema) -> dict[str, Tensor]:
    """Return each column's positions in a prepared input. An array's columns are x0, x1, ..."""
    require(
        schema.kind == "vector" and not schema.encoder,
        "Only the columns of a table or an array can be explained, not texts or images.",
    )
    slots = defaultdict(list)
    for slot, key in enumerate(schema.input_names or (f"x{i}" for i in range(schema.shape[0]))):
        slots[spelt_name(schema, key.partition("\0")[0])].append(slot)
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
        self.inputs, self._network, self._width = inputs, network, width
        self._forests: dict[Blend, Forest] = {}
        if any(map(_has_trees, network.modules())):
            # The trees are taken out of a copy of the network, and `_run` adds their logits.
            self._network = deepcopy(network)
            for blend in filter(_has_trees, self._network.modules()):
                self._forests[blend] = Forest(blend, inputs)
                blend.trees = 0
        self.outputs = self._run(torch.arange(len(inputs)), torch.arange(0), inputs[:, :0])

    def outputs_with(self, slots: Tensor, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the outputs, [K, N, W], with a column's S slots at `values`, [K, N or 1, S].

        `rows`, [N], picks the inputs to use. By default all are used.
        """
        rows = torch.arange(len(self.inputs)) if rows is None else rows
        cells = self.inputs[rows[:, None], slots]
        values = values.expand(-1, len(cells), -1)
        is_changed = (values != cells).any(2)
        outputs = self.outputs[rows].repeat(len(values), 1, 1)
        if is_changed.any():
            changed_rows = rows[is_changed.nonzero()[:, 1]]
            outputs[is_changed] = self._run(changed_rows, slots, values[is_changed])
        return outputs

    @torch.no_grad()
    def _run(self, rows: Tensor, slots: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for batch, cells in zip(rows.split(BATCH_SIZE), values.split(BATCH_SIZE), strict=True):
            inputs = self.inputs.index_select(0, batch).index_copy_(1, slots, cells)
            with ExitStack() as hooks:
                for blend, forest in self._forests.items():
                    add_trees = partial(_add_logits, forest.logits_with(batch, slots, cells))
                    hooks.enter_context(blend.register_forward_hook(add_trees))
                outputs.append(self._network(inputs))
        return resize_outputs(torch.cat(outputs), self._width).float()


def _add_logits(added: Tensor, _module: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
    return logits + added


def _has_trees(module: nn.Module) -> TypeGuard[Blend]:
    return type(module) is Blend and module.trees > 0
