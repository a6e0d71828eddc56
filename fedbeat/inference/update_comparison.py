"""Comparing an updated model with the model that it replaces, on the same held-out rows."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.population import Population
from fedbeat.data.preparing import prepare_samples
from fedbeat.data.samples import Samples
from fedbeat.data.trained_rows import find_trained_rows, hash_trained_rows, load_trained_rows
from fedbeat.errors import UserError, require
from fedbeat.inference.metrics import score_headline
from fedbeat.inference.run_data import is_unchanged, load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.listing import format_list
from fedbeat.notices import capture_warnings
from fedbeat.reports.metric_names import direction
from fedbeat.runs.metrics import HEADLINES
from fedbeat.settings import differences
from fedbeat.targets.ranking import Z_95, Estimate
from fedbeat.targets.target import Target

UNKNOWN_ROWS = "it may have trained on rows that are now held out, and which ones is not known."
JACKKNIFE_GROUPS = 20


@dataclass(frozen=True)
class Update:
    """Both models' main metric on the new data's held-out labels.

    A label of a class that the old model lacks counts as that model's error.

    Args:
        rows: The number of held-out rows that both models were scored on.
        gain: The new value of the metric minus the old, paired by row.
        left_out: The number of other held-out rows, which the old model had trained on.
        metric: `accuracy`, or the main metric of another target, such as `rmse`.
    """

    rows: int
    old: float
    new: float
    gain: Estimate
    left_out: int = 0
    metric: str = "accuracy"

    @property
    def verdict(self) -> str:
        """What the interval of the gain says about the new model."""
        if self.gain.low <= 0 <= self.gain.high:
            return "not clearly different"
        return "better" if direction(self.metric) * self.gain.value > 0 else "worse"


def compare_models(new: TrainedModel, old: TrainedModel) -> Update | None:
    """Score both models on rows that neither trained on. Return None if no rows are held out."""
    with capture_warnings():  # `fit` has just shown the data's warnings.
        population = load_run_data(new)
        if not any(holdings.holdout for holdings in population.clients.values()):
            return None
        if records := population.source.records:
            present = {column.name for column in records.columns}
            missing = [name for name in _names(old)["columns"] if present and name not in present]
            require(not missing, f"it needs the columns {format_list(missing)}.")
        rows = torch.cat(
            [holdings.holdout.rows for holdings in population.clients.values()]
        ).numpy()
        is_unseen = ~_find_seen_rows(old, new, population)[rows]
        require(is_unseen.any(), "it has trained on all the rows that are now held out.")
        old_outputs = _predict_held_out(old, population, rows)[is_unseen]
        new_outputs = _predict_held_out(new, population, rows)[is_unseen]
    compare = _compare_accuracy if new.description.predicts_classes else _compare_headlines
    # Labels are compared as texts, since the two runs may encode them differently.
    update = compare(old, old_outputs, new, new_outputs, _held_out_labels(population)[is_unseen])
    return replace(update, left_out=len(rows) - update.rows)


def _compare_accuracy(
    old: TrainedModel, old_logits: Tensor, new: TrainedModel, new_logits: Tensor, labels: np.ndarray
) -> Update:
    old_correct = np.array(old.description.classes)[old_logits.argmax(1).numpy()] == labels
    new_correct = np.array(new.description.classes)[new_logits.argmax(1).numpy()] == labels
    gain = Estimate.of_mean(new_correct.astype(float) - old_correct)
    return Update(len(labels), float(old_correct.mean()), float(new_correct.mean()), gain)


def _compare_headlines(
    old: TrainedModel,
    old_outputs: Tensor,
    new: TrainedModel,
    new_outputs: Tensor,
    outcomes: np.ndarray,
) -> Update:
    """Compare by a metric that is no mean over rows, with the jackknife's standard error."""
    old_scores = _jackknife_scores(old.target, old_outputs, outcomes)
    new_scores = _jackknife_scores(new.target, new_outputs, outcomes)
    gains = new_scores - old_scores
    gain, error = float(gains[0]), float(gains[1:].std() * math.sqrt(len(gains[1:]) - 1))
    estimate = Estimate(gain, error, gain - Z_95 * error, gain + Z_95 * error)
    metric = HEADLINES[new.target.kind][0]
    return Update(len(outcomes), float(old_scores[0]), float(new_scores[0]), estimate, 0, metric)


def _jackknife_scores(target: Target, outputs: Tensor, outcomes: np.ndarray) -> np.ndarray:
    """Return the main metric on all rows, and then without each group of rows in turn."""
    labels, groups = target.encode(outcomes.tolist()), torch.arange(len(outputs)) % JACKKNIFE_GROUPS
    subsets = [groups != left_out for left_out in (-1, *groups.unique().tolist())]
    scores = [score_headline(target, outputs[kept], labels[kept]) for kept in subsets]
    require(None not in scores, "too few rows, events or tags are held out.")
    return np.array(scores)


def describe_changes(new: TrainedModel, old: TrainedModel) -> Iterator[str]:
    """Yield a sentence for each difference between the runs: clients, classes, columns, options."""
    new_names = _names(new)
    for kind, names in _names(old).items():
        if lost := [name for name in names if name not in new_names[kind]]:
            listing = format_list(lost)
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
    kind = "classes" if model.description.predicts_classes else "tags"
    return {
        "clients": model.clients,
        kind: list(model.description.classes),
        "columns": [column.name for column in model.description.columns],
    }


def _held_out_labels(population: Population) -> np.ndarray:
    """Return each held-out row's class or outcome as text, client by client."""
    holdouts = [holdings.holdout for holdings in population.clients.values()]
    if population.source.target == "classes":
        return np.array(population.classes)[torch.cat([part.labels for part in holdouts]).numpy()]
    positions = population.checks.labels[torch.cat([part.rows for part in holdouts])]
    return np.array(population.source.classes)[positions.numpy()]


def _predict_held_out(
    model: TrainedModel, population: Population, held_out_rows: np.ndarray
) -> Tensor:
    """Return the model's outputs on the held-out rows, client by client, [N, W]."""
    root = model.run.config["data"]["root"]
    inputs = prepare_samples(population.source, model.description, root, held_out_rows).inputs
    shared_network = None if model.is_personal else model.network()
    outputs = []
    for client, holdings in population.clients.items():
        if not holdings.holdout:
            continue
        owner = client if client in model.clients else model.clients[0]
        network = shared_network or model.network(owner)
        outputs.append(model.apply(network, Samples(inputs, holdings.holdout.rows)))
    return torch.cat(outputs)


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
