"""An earlier run's classifier, as the start of a new one on data that has changed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.errors import require
from fedbeat.federation.aggregation.options import personal_names
from fedbeat.federation.message import Tensors
from fedbeat.runs import checkpoints
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Earlier:
    run: Run

    def weights_for(self, fresh: Tensors, description: Description) -> dict[str, Tensor]:
        """Its weights in the shapes of `fresh`. Classes and a table's inputs go by their names.

        A new class starts with the fresh weights, and a new input with none.
        """
        then, old = Description.from_plain(self.run.data["description"]), self._weights()
        require(
            _reader(then) == _reader(description),
            f"{self.run.path} read its inputs with another encoder or tokenizer, or they were of "
            "another kind. Give the same options, or leave out --init_from.",
        )
        old = {name: old[name] for name in fresh if name in old}
        for name in personal_names(old, ["head"]):
            if (len(old[name]), len(fresh[name])) == (then.num_classes, description.num_classes):
                old[name] = _by_name(old[name], then.classes, fresh[name], description.classes, 0)
        first = next((name for name, each in old.items() if each.ndim == 2), None)
        if first and description.columns and old[first].shape[1] == then.shape[0]:
            blank = old[first].new_zeros(len(old[first]), description.shape[0])
            old[first] = _by_name(old[first], then.input_names, blank, description.input_names, 1)
        fitting = {name: each for name, each in old.items() if each.shape == fresh[name].shape}
        require(
            2 * len(fitting) > len(fresh),
            f"{self.run.path} has another network. Give the same --method and --network, or leave "
            "out --init_from.",
        )
        if others := [name for name in fresh if name not in fitting]:
            log.warning("These weights no longer fit, and start afresh: %s.", ", ".join(others))
        log.info("Starting from the weights of %s.", self.run.path)
        return {**fresh, **fitting}

    def _weights(self) -> Tensors:
        baselines = self.run.summary["yardsticks"]
        for stage in reversed(self.run.finished):
            if stage not in baselines and self.run.details(stage)["hands_over"] == "classifier":
                checkpoints.verify(path := self.run.checkpoint(stage))
                return checkpoints.load(path).get("state_dict", {})
        return {}


def require_earlier_run(init_from: str | Path | None, run_dir: str | Path | None) -> None:
    """Once the new run has stored a round, the earlier one may be gone."""
    if init_from is None:
        return
    is_same = run_dir and Path(run_dir).resolve() == Path(init_from).resolve()
    require(not is_same, "An update keeps the earlier run as it is. Give it a new --run_dir.")
    if not (run_dir and any(Path(run_dir).glob("*/*.ckpt"))):
        require(Run(init_from).finished, f"{init_from} has finished no stage to start from.")


def _by_name(
    old: Tensor, names: Sequence[str], onto: Tensor, new: Sequence[str], axis: int
) -> Tensor:
    """`onto`, with each slice along an axis replaced by that of the same name in `old`."""
    places = {name: at for at, name in enumerate(names)}
    pairs = [(at, places[name]) for at, name in enumerate(new) if name in places]
    targets, sources = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
    sizes = list(old.shape)
    sizes[axis] = len(new)
    base = onto.cpu() if list(onto.shape) == sizes else old.new_zeros(sizes)
    return base.index_copy(axis, targets, old.index_select(axis, sources))


def _reader(description: Description) -> tuple[object, ...]:
    words, encoder = description.tokenizer, description.encoder
    tokens = words and (words.vocabulary, words.ngrams, words.text.vocabulary_size)
    return description.kind, tokens, encoder and encoder.digest
