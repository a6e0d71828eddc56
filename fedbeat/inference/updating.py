"""How a new model compares with the one that it replaces, on the same held-out rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from fedbeat.data.population import Population
from fedbeat.data.preparing import as_trained
from fedbeat.data.samples import Samples
from fedbeat.data.source import listed
from fedbeat.data.trained_rows import find_trained_rows, hash_trained_rows, load_trained_rows
from fedbeat.errors import UserError, require
from fedbeat.inference.loading import is_unchanged, own_data
from fedbeat.inference.trained import Trained
from fedbeat.notices import capture_warnings
from fedbeat.settings import differences
from fedbeat.targets.ranking import Estimate

UNKNOWN_ROWS = "it may have trained on rows that are now held out, and which ones is not known."


@dataclass(frozen=True)
class Update:
    """Agreement with the new data's held-out labels. A class that it lacks counts against the old.

    Args:
        rows: The number of held-out rows that both models were scored on.
        left_out: The number of other held-out rows, which the old model had trained on.
    """

    rows: int
    old: float
    new: float
    gain: Estimate
    left_out: int


def compared(new: Trained, old: Trained) -> Update | None:
    """Score both models on rows that neither trained on. Return None if no rows are held out."""
    with capture_warnings():  # `fit` has just given the data's warnings.
        population = own_data(new)
        if not any(own.holdout for own in population.clients.values()):
            return None
        records = population.source.records
        present = {column.name for column in records.columns} if records else None
        lost = [name for name in _names(old)["columns"] if present and name not in present]
        require(not lost, f"it needs the columns {listed(lost, len(lost))}.")
        rows = torch.cat([own.holdout.rows for own in population.clients.values()]).numpy()
        is_unseen = ~_find_seen_rows(old, new, population)[rows]
        require(is_unseen.any(), "it has trained on all the rows that are now held out.")
        before, after = (_hits(trained, population)[is_unseen] for trained in (old, new))
    gain = Estimate.of_mean(after.astype(float) - before)
    left_out = len(rows) - len(after)
    return Update(len(after), float(before.mean()), float(after.mean()), gain, left_out)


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


def _find_seen_rows(old: Trained, new: Trained, population: Population) -> np.ndarray:
    """Return for each row of the new run's source whether the old run trained on it, [N]."""
    hashes = load_trained_rows(old.run)
    if hashes is None:
        hashes = _hash_trained_rows_again(old)
    is_seen = find_trained_rows(population, hashes, old.description)
    # If every row was edited, as by a change of unit, only an equal rule has kept the sides.
    require(is_seen.any() or _split_rule(old) == _split_rule(new), UNKNOWN_ROWS)
    return is_seen


def _hash_trained_rows_again(trained: Trained) -> np.ndarray:
    """Return the hashes for a run that has stored none, if its data is still as it was."""
    with suppress(UserError):
        population = own_data(trained)
        if is_unchanged(trained, population):
            return hash_trained_rows(population)
    raise UserError(UNKNOWN_ROWS)


def _split_rule(trained: Trained) -> tuple[object, ...]:
    rules = trained.description.rules
    key_columns = rules.roles.group_column, rules.roles.id_column
    return trained.run.config["seed_everything"], rules.holdout, key_columns
