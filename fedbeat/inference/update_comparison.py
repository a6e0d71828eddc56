"""Comparing an updated model with the model that it replaces, on the same held-out rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from fedbeat.data.population import Population
from fedbeat.data.preparing import prepare_samples
from fedbeat.data.samples import Samples
from fedbeat.data.source import format_list
from fedbeat.data.trained_rows import find_trained_rows, hash_trained_rows, load_trained_rows
from fedbeat.errors import UserError, require
from fedbeat.inference.run_data import is_unchanged, load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import capture_warnings
from fedbeat.settings import differences
from fedbeat.targets.ranking import Estimate

UNKNOWN_ROWS = "it may have trained on rows that are now held out, and which ones is not known."


@dataclass(frozen=True)
class Update:
    """Both models' accuracy on the new data's held-out labels.

    A label of a class that the old model lacks counts as that model's error.

    Args:
        rows: The number of held-out rows that both models were scored on.
        gain: The new accuracy minus the old, paired by row.
        left_out: The number of other held-out rows, which the old model had trained on.
    """

    rows: int
    old: float
    new: float
    gain: Estimate
    left_out: int


def compare_models(new: TrainedModel, old: TrainedModel) -> Update | None:
    """Score both models on rows that neither trained on. Return None if no rows are held out."""
    with capture_warnings():  # `fit` has just shown the data's warnings.
        population = load_run_data(new)
        if not any(holdings.holdout for holdings in population.clients.values()):
            return None
        if records := population.source.records:
            present = {column.name for column in records.columns}
            missing = [name for name in _names(old)["columns"] if present and name not in present]
            require(not missing, f"it needs the columns {format_list(missing, len(missing))}.")
        rows = torch.cat(
            [holdings.holdout.rows for holdings in population.clients.values()]
        ).numpy()
        is_unseen = ~_find_seen_rows(old, new, population)[rows]
        require(is_unseen.any(), "it has trained on all the rows that are now held out.")
        old_correct = _is_correct(old, population, rows)[is_unseen]
        new_correct = _is_correct(new, population, rows)[is_unseen]
    return Update(
        rows=len(new_correct),
        old=float(old_correct.mean()),
        new=float(new_correct.mean()),
        gain=Estimate.of_mean(new_correct.astype(float) - old_correct),
        left_out=len(rows) - len(new_correct),
    )


def describe_changes(new: TrainedModel, old: TrainedModel) -> Iterator[str]:
    """Yield a sentence for each difference between the runs: clients, classes, columns, options."""
    new_names = _names(new)
    for kind, names in _names(old).items():
        if lost := [name for name in names if name not in new_names[kind]]:
            listing = format_list(lost, len(lost))
            yield f"The new run lacks these {kind} of {old.run.path}: {listing}."
    options = [
        change
        for part in ("method", "network", "data", "trainer")
        for change in differences(old.run.config[part], new.run.config[part], part)
    ]
    if options:
        yield "\n  ".join([f"These options differ from those of {old.run.path}:", *options])
    if old.is_personal:
        yield "The weights that stay with each client were trained afresh."


def _names(model: TrainedModel) -> dict[str, list[str]]:
    return {
        "clients": model.clients,
        "classes": list(model.description.classes),
        "columns": [column.name for column in model.description.columns],
    }


def _is_correct(
    model: TrainedModel, population: Population, held_out_rows: np.ndarray
) -> np.ndarray:
    """Return for each held-out row, client by client, whether the model predicts its label."""
    root = model.run.config["data"]["root"]
    inputs = prepare_samples(population.source, model.description, root, held_out_rows).inputs
    shared_network = None if model.is_personal else model.network()
    is_correct = []
    for client, holdings in population.clients.items():
        if not holdings.holdout:
            continue
        owner = client if client in model.clients else model.clients[0]
        network = shared_network or model.network(owner)
        logits = model.apply(network, Samples(inputs, holdings.holdout.rows))
        # Compare names, since the two runs may number their classes differently.
        predicted = np.array(model.description.classes)[logits.argmax(1).numpy()]
        labels = np.array(population.classes)[holdings.holdout.labels.numpy()]
        is_correct.append(predicted == labels)
    return np.concatenate(is_correct)


def _find_seen_rows(old: TrainedModel, new: TrainedModel, population: Population) -> np.ndarray:
    """Return for each row of the new run's source whether the old run trained on it, [N]."""
    hashes = load_trained_rows(old.run)
    if hashes is None:
        hashes = _hash_trained_rows_again(old)
    is_seen = find_trained_rows(population, hashes, old.description)
    # If every row was edited, as by a change of unit, no hash matches. The same rows are then held
    # out only if both runs split by the same rule.
    require(is_seen.any() or _split_rule(old) == _split_rule(new), UNKNOWN_ROWS)
    return is_seen


def _hash_trained_rows_again(model: TrainedModel) -> np.ndarray:
    """Return the hashes for a run that has stored none, if its data is still as it was."""
    with suppress(UserError):
        population = load_run_data(model)
        if is_unchanged(model, population):
            return hash_trained_rows(population)
    raise UserError(UNKNOWN_ROWS)


def _split_rule(model: TrainedModel) -> tuple[object, ...]:
    rules = model.description.rules
    key_columns = rules.roles.group_column, rules.roles.id_column, rules.roles.item_column
    return model.run.config["seed_everything"], rules.holdout, key_columns
