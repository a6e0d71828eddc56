"""How a new model compares with the one that it replaces, on the same held-out rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fedbeat.data.population import Population
from fedbeat.data.preparing import as_trained
from fedbeat.data.samples import Samples
from fedbeat.data.source import Source, listed
from fedbeat.errors import require
from fedbeat.inference.loading import own_data
from fedbeat.inference.trained import Trained
from fedbeat.notices import collected
from fedbeat.settings import differences
from fedbeat.targets.ranking import Estimate


@dataclass(frozen=True)
class Update:
    """Agreement with the new data's held-out labels. A class that it lacks counts against the old.

    Args:
        is_fair: Whether both runs held rows out by one rule, so that neither trained on these.
    """

    rows: int
    old: float
    new: float
    gain: Estimate
    is_fair: bool


def compared(new: Trained, old: Trained) -> Update | None:
    """None if no rows are held out here."""
    with collected():  # `fit` has just given the data's warnings.
        population = own_data(new)
        if not any(own.holdout for own in population.clients.values()):
            return None
        records = population.source.records
        present = {column.name for column in records.columns} if records else None
        lost = [name for name in _names(old)["columns"] if present and name not in present]
        require(not lost, f"it needs the columns {listed(lost, len(lost))}.")
        before, after = (_hits(each, population) for each in (old, new))
    gain = Estimate.of_mean(after.astype(float) - before)
    source = population.source
    is_fair = _holding_out(new, source) == _holding_out(old, source) and population.edition > 1
    return Update(len(after), float(before.mean()), float(after.mean()), gain, is_fair)


def changes(new: Trained, old: Trained) -> Iterator[str]:
    """Yield a sentence for each kind of thing that the old run had, and the new one lacks."""
    names_now = _names(new)
    for kind, names in _names(old).items():
        if lost := [name for name in names if name not in names_now[kind]]:
            yield f"The new run lacks these {kind} of {old.run.path}: {listed(lost, len(lost))}."
    before, now = old.run.config, new.run.config
    options = [
        change
        for part in ("method", "network", "data", "trainer")
        for change in differences(before[part], now[part], part)
    ]
    if options:
        yield "\n  ".join([f"These options differ from those of {old.run.path}:", *options])
    if old.is_personal:
        yield "The weights that stay with each client were trained afresh."


def _names(trained: Trained) -> dict[str, list[str]]:
    return {
        "clients": trained.clients,
        "classes": list(trained.description.classes),
        "columns": [column.name for column in trained.description.columns],
    }


def _hits(trained: Trained, population: Population) -> np.ndarray:
    rows = torch.cat([own.holdout.rows for own in population.clients.values()]).numpy()
    root, hits = trained.run.config["data"]["root"], []
    inputs = as_trained(population.source, trained.description, root, rows).inputs
    shared = None if trained.is_personal else trained.network()
    for client, own in population.clients.items():
        if not own.holdout:
            continue
        network = shared or trained.network(
            client if client in trained.clients else trained.clients[0]
        )
        logits = trained.outputs(network, Samples(inputs, own.holdout.rows))
        predicted = np.array(trained.description.classes)[logits.argmax(1).numpy()]
        hits.append(predicted == np.array(population.classes)[own.holdout.labels.numpy()])
    return np.concatenate(hits)


def _holding_out(trained: Trained, source: Source) -> list[object]:
    """What a row's side depends on. Without ids, that is also its content."""
    config = trained.run.config
    rules = ["holdout", "client_test_share", "group_column", "id_column", "edition"]
    rules += ["find_groups"] if source.found_group else []
    has_ids = source.found_group or source.id_column in source.keys
    columns = None if has_ids else trained.description.columns_read
    return [config["seed_everything"], columns, *(config["data"].get(name) for name in rules)]
