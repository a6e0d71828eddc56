"""An earlier run's classifier, as the start of a new one on data that has changed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.errors import require
from fedbeat.federation.aggregation.options import personal_names
from fedbeat.federation.message import Tensors
from fedbeat.runs import checkpoints
from fedbeat.runs.run import Run, begun_runs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    """A stored run whose classifier a new run starts from."""

    run: Run

    def weights_for(self, fresh: Tensors, description: Description) -> dict[str, Tensor]:
        """Return the stored weights in the shapes of `fresh`, matching classes and inputs by name.

        A new class or tag starts with the fresh weights, and a new input of a table with zeros.
        Inputs and a number are scaled by the new data, so the weights outlast a change of unit.
        """
        previous = Description.from_plain(self.run.data["description"])
        old = self._weights()
        require(
            _input_format(previous) == _input_format(description),
            f"{self.run.path} read its inputs with another encoder or tokenizer, or they were of "
            "another kind. Give the same options, or leave out --init_from.",
        )
        old = {name: old[name] for name in fresh if name in old}
        for name in personal_names(old, ["head"]):
            if (len(old[name]), len(fresh[name])) == (
                previous.num_classes,
                description.num_classes,
            ):
                old[name] = _copy_by_name(
                    old[name], previous.classes, fresh[name], description.classes, 0
                )
        input_layer = next((name for name, tensor in old.items() if tensor.ndim == 2), None)
        if input_layer and description.columns and old[input_layer].shape[1] == previous.shape[0]:
            zeros = old[input_layer].new_zeros(len(old[input_layer]), description.shape[0])
            old[input_layer] = _copy_by_name(
                old[input_layer], previous.input_names, zeros, description.input_names, 1
            )
        same_shape = {
            name: tensor for name, tensor in old.items() if tensor.shape == fresh[name].shape
        }
        require(  # If no more than half of the tensors fit, this is another architecture.
            2 * len(same_shape) > len(fresh),
            f"{self.run.path} has another network. Give the same --method and --network, or leave "
            "out --init_from.",
        )
        if unmatched := [name for name in fresh if name not in same_shape]:
            log.warning("These weights no longer fit, and start afresh: %s.", ", ".join(unmatched))
        log.info("Starting from the weights of %s.", self.run.path)
        return {**fresh, **same_shape}

    def _weights(self) -> Tensors:
        """Return the last classifier that saw no drawn checks. They must be able to judge it."""
        yardsticks = self.run.summary["yardsticks"]
        products = {stage: self.run.details(stage)["hands_over"] for stage in self.run.finished}
        for stage in reversed(list(takewhile(lambda name: products[name] != "beliefs", products))):
            if stage not in yardsticks and products[stage] == "classifier":
                path = self.run.checkpoint(stage)
                checkpoints.verify(path)
                return checkpoints.load(path).get("state_dict", {})
        return {}


def require_earlier_run(init_from: str | Path | None, run_dir: str | Path | None) -> None:
    """Refuse an unusable `init_from`. It need not exist once the new run has a checkpoint."""
    if init_from is None:
        return
    is_same = run_dir and Path(run_dir).resolve() == Path(init_from).resolve()
    require(not is_same, "An update keeps the earlier run as it is. Give it a new --run_dir.")
    if not (run_dir and any(Path(run_dir).glob("*/*.ckpt"))):
        require(Run(init_from).finished, f"{init_from} has finished no stage to start from.")


def require_same_target(init_from: str | Path | None, description: Description) -> None:
    """Refuse to update a run that predicts another kind of outcome."""
    for run in begun_runs(init_from):
        earlier = run.target
        require(
            earlier == description.target.kind,
            f"The target of {run.path} is `{earlier}`, and that of this data is "
            f"`{description.target.kind}`. Give --data.target {earlier}, or leave out --init_from.",
        )


def _copy_by_name(
    old: Tensor, old_names: Sequence[str], initial: Tensor, new_names: Sequence[str], axis: int
) -> Tensor:
    """Return `initial` with each slice along an axis replaced by that of the same name in `old`."""
    positions = {name: index for index, name in enumerate(old_names)}
    pairs = [(index, positions[name]) for index, name in enumerate(new_names) if name in positions]
    targets, sources = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
    sizes = list(old.shape)
    sizes[axis] = len(new_names)
    base = initial.cpu() if list(initial.shape) == sizes else old.new_zeros(sizes)
    return base.index_copy(axis, targets, old.index_select(axis, sources))


def _input_format(description: Description) -> tuple[object, ...]:
    """Return what must be equal for two runs' weights to mean the same."""
    tokenizer, encoder = description.tokenizer, description.encoder
    tokens = tokenizer and (tokenizer.vocabulary, tokenizer.ngrams, tokenizer.text.vocabulary_size)
    return description.kind, tokens, encoder and encoder.digest
