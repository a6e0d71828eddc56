"""Choosing the rows on which a model is explained, which are unseen ones if it has any."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedbeat.data.pipeline import load_test
from fedbeat.data.population import Population
from fedbeat.data.row_hashes import group_hashes
from fedbeat.data.samples import Samples
from fedbeat.errors import UserError, require
from fedbeat.inference.explaining.probe import Probe, column_slots
from fedbeat.inference.run_data import stored_data_options
from fedbeat.inference.serving import load_serving_network
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import capture_warnings
from fedbeat.runs.coefficients import Coefficients
from fedbeat.seeding import generator

# A column's shuffles cover a quarter as many rows as were trained on, within these bounds, so that
# they cost less than the fit. On a wide table, all columns' shuffles together cover so many cells.
MIN_SHUFFLED, MAX_SHUFFLED, CELL_BUDGET = 2000, 10_000, 100_000_000
MIN_ROWS, MIN_REPEATS, MAX_REPEATS = 200, 2, 20
REMEDY = "Give labelled rows that the model has not seen, with --data.test."


@dataclass(frozen=True)
class UnseenRows:
    """Rows that a model did not train on.

    Args:
        probes: The rows, with one probe for each network that serves some of them.
        labels: In the order of the probes' rows, [N, ...].
        units: Each row's group, or else the row itself, numbered from 0, [N].
        repeats: How often each column is shuffled.
        name: What these rows are, as in "64 held-out rows".
        are_trained_on: Whether they are training rows after all, since the method holds none out.
    """

    probes: Sequence[Probe]
    labels: Tensor
    units: Tensor
    repeats: int
    name: str
    are_trained_on: bool

    @property
    def unit_count(self) -> int:
        return int(self.units.max()) + 1


def draw_unseen_rows(
    model: TrainedModel, population: Population, client: str | None = None
) -> UnseenRows:
    """Return the held-out and test rows, of one client or of all, within the budget.

    A regression and a run under ε hold none out. Without test rows their training rows serve,
    since few coefficients, or the noise, keep them from learning a row by heart.
    """
    parts, counts = list(_find_parts(model, population, client, False)), Counter[str]()
    holds_none_out = model.description.has_epsilon or Coefficients.of(model.run) is not None
    if are_trained_on := holds_none_out and not any(len(samples) for *_, samples in parts):
        parts = list(_find_parts(model, population, client, True))
    for kind, _, samples in parts:
        counts[kind] += len(samples)
    total = counts.total()
    cells_per_row = len(column_slots(model.description)) * model.description.shape[0]
    shuffled = max(MIN_SHUFFLED, model.description.size // 4)
    shuffled = min(shuffled, MAX_SHUFFLED, CELL_BUDGET // cells_per_row)
    count = min(total, max(MIN_ROWS, shuffled // MIN_REPEATS))
    is_drawn = torch.randperm(total, generator=generator(model.run.summary["seed"], "rows")) < count

    inputs, labels, groups = defaultdict(list), [], [torch.arange(0)]
    for _, owner, samples in parts:
        drawn, is_drawn = samples[is_drawn[: len(samples)]], is_drawn[len(samples) :]
        inputs[owner].append(model.description.prepare(drawn.inputs.take(drawn.rows)))
        labels.append(drawn.labels)
        groups.append(drawn.targets[1])
    distinct, units = torch.cat(groups).unique(return_inverse=True)
    require(
        len(distinct) > 1,
        "Importance needs rows that the model did not train on, and there are too few. " + REMEDY,
    )
    probes = [
        Probe(load_serving_network(model, owner), torch.cat(batches), model.width)
        for owner, batches in inputs.items()
        if any(map(len, batches))
    ]
    name = " and ".join(f"{size:,} {kind}" for kind, size in sorted(counts.items()) if size)
    return UnseenRows(
        probes,
        torch.cat(labels),
        units,
        repeats=min(MAX_REPEATS, max(MIN_REPEATS, shuffled // count)),
        name=f"{name} rows" if count == total else f"a draw of {count:,} from {name} rows",
        are_trained_on=are_trained_on,
    )


def _find_parts(
    model: TrainedModel, population: Population, client: str | None, takes_training: bool
) -> Iterator[tuple[str, str | None, Samples]]:
    """Yield each part's kind, its network's owner, and its rows with labels and group keys."""
    groups = (
        torch.arange(len(population.source)) if population.groups is None else population.groups
    )
    test = population.test
    for name, held in population.clients.items():
        if test and test.inputs is held.test.inputs:  # It may repeat the clients' test rows.
            test = test[~torch.isin(test.rows, held.test.rows)]
        if client in (None, name) and not model.read_checkpoint(model.stage, name).get("outvoted"):
            unseen = {"held-out": held.holdout, "test": held.test}
            for kind, part in ({"training": held.train} if takes_training else unseen).items():
                owner = name if model.is_personal else client
                yield kind, owner, part.with_targets(part.labels, groups[part.rows])
    # Where each client has its own network, no network serves test rows that belong to no client.
    if not test or (model.is_personal and not client and len(model.clients) > 1):
        return
    if not any(test.inputs is held.test.inputs for held in population.clients.values()):
        groups = _group_test_file(model, population, len(test.inputs))
    yield "test", client or model.owner(None), test.with_targets(test.labels, groups[test.rows])


def _group_test_file(model: TrainedModel, population: Population, size: int) -> Tensor:
    """Return a key for each row's group in a test file, [size], or else for the row itself."""
    options, source = stored_data_options(model.run, None), population.test_source
    if column := options.group_column or population.source.found_group:
        with suppress(UserError), capture_warnings():  # The file need not have that column.
            if not options.group_column:  # Only a column that an option names is read from it.
                named = replace(options, group_column=column)
                source = load_test(named, model.description, 0, torch.device("cpu")).source
            return torch.from_numpy(
                group_hashes(population.source if source is None else source, column)
            )
    return -1 - torch.arange(size)
