"""How a model does at a client that it never saw, by Auto's linear model fitted anew."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.population import Population
from fedbeat.federation.aggregation.sparse_rows import densify
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.learners.learner import Problem
from fedbeat.learners.linear.learner import Linear
from fedbeat.learners.rows import FOLDS, Rows
from fedbeat.reports.evaluation import Breakdown
from fedbeat.reports.metric_names import metric_title
from fedbeat.review.cohort import fold_small_clients
from fedbeat.review.intervals import MAIN_METRICS, interval_cells
from fedbeat.seeding import generator
from fedbeat.targets.class_metrics import MAX_CLASSES_RANKED
from fedbeat.targets.ranking import positive_class

# These keep the two fits shorter than the run's own.
MAX_ROWS, MAX_EVALUATIONS, MAX_PER_PENALTY = 20_000, 36, 4


def score_unseen_clients(
    model: TrainedModel, population: Population, clients: Sequence[str]
) -> Breakdown:
    """Score each client by a linear model that saw other rows of it, and by one that saw none."""
    description, target = model.description, model.target
    if description.has_epsilon:
        return Breakdown("The report cannot tell: fitting again would be outside the run's ε.")
    if len(clients) < 2:
        return Breakdown("The report cannot tell: that takes the rows of at least two clients.")
    if description.kind != "vector" and not (
        description.tokenizer and description.tokenizer.ngrams
    ):
        return Breakdown(
            "The report cannot tell: a network for these inputs takes too long to train again. Fit "
            "without one client's rows, and give those as --data.test."
        )
    parts = [population.clients[name].train for name in clients]
    sizes = torch.tensor(list(map(len, parts)))
    order = torch.randperm(int(sizes.sum()), generator=generator(0, "unseen client"))
    chosen = order[:MAX_ROWS].sort().values
    owners = torch.repeat_interleave(sizes)[chosen]
    ids = torch.cat([part.rows for part in parts])[chosen]
    labels = torch.cat([part.labels for part in parts])[chosen]
    samples = replace(parts[0], rows=ids, targets=(labels,))
    assert population.fold_draws is not None
    rows = Rows(
        replace(description, sizes={"all": len(ids)}),
        [samples],
        labels,
        population.fold_draws[ids],
        population.units(ids),
        torch.ones(len(ids), dtype=torch.bool),
    )
    client_folds = sizes.argsort(descending=True, stable=True).argsort() % FOLDS
    seen = predict_out_of_fold(rows)
    unseen = predict_out_of_fold(replace(rows, draws=(client_folds[owners] + 0.5) / FOLDS))

    is_ranked = target.kind != "classes" or description.num_classes <= MAX_CLASSES_RANKED
    metric = MAIN_METRICS[target.kind][0 if is_ranked else 1]
    names = [metric, "test_accuracy"] if metric == "auroc" else [metric]
    by_client = {name: ids[owners == at].numpy() for at, name in enumerate(clients)}
    positive, lines = positive_class(model.run.arrays), []
    for name, client_ids in [
        ("all", ids.numpy()),
        *fold_small_clients(by_client, population).items(),
    ]:
        at = torch.from_numpy(np.isin(ids, client_ids))
        pair = (
            interval_cells(population, target, ids[at], outputs[at], labels[at], positive, names)
            for outputs in (seen, unseen)
        )
        lines.append([name, *(cell for cells in zip(*pair, strict=True) for cell in cells)])
    titles = [metric_title(name.removeprefix("test_")) for name in names]
    header = [f"{title}, {side}" for title in titles for side in ("seen", "never seen")]
    return Breakdown(
        _describe(len(clients), len(ids), int(sizes.sum())), ["client", *header], lines
    )


def predict_out_of_fold(rows: Rows) -> Tensor:
    """Fit Auto's linear model in one process, and return its out-of-fold outputs, [N, W]."""
    linear = Linear(Problem.of(rows.description), MAX_EVALUATIONS, MAX_PER_PENALTY)
    state = linear.start(0)
    while query := linear.query(state, is_first_of_round=False):
        state = linear.update(state, densify(linear.statistics(rows, query.message), query.like))
    return linear.out_of_fold(rows, linear.model(state))


def _describe(clients: int, rows: int, all_rows: int) -> str:
    which = "the" if rows == all_rows else "a sample of"
    others = (
        "all other clients" if clients <= FOLDS else f"{FOLDS - 1} of {FOLDS} groups of clients"
    )
    return (
        "This is not the run's model, but a linear one with an L2 penalty, fitted for this report "
        f"to {which} {rows:,} training rows with their labels as they are. Seen: a row is "
        "predicted from four fifths of all clients' rows. Never seen: it is predicted from "
        f"{others}, without its own client. The gap shows what a new client may lose, partly since "
        "fewer rows may have trained that model. The first line also compares rows of different "
        "clients. Each fit chose its penalty on these rows. Brackets hold 95% intervals."
    )
