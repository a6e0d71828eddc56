"""Scoring a finished model on the side that holds the data, with no server."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fedbeat.data.description.oddities import announce_oddities
from fedbeat.data.description.overview import column_table
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load_test
from fedbeat.errors import require
from fedbeat.inference.judging import judged
from fedbeat.inference.loading import is_unchanged, own_data
from fedbeat.inference.metrics import score_outputs
from fedbeat.inference.serving import serving
from fedbeat.inference.trained import Trained
from fedbeat.notices import capture_warnings
from fedbeat.reports.evaluation import Evaluation, Scores
from fedbeat.review.findings import ClientFinding
from fedbeat.runs.choices import kept_model
from fedbeat.runs.metrics import Metrics
from fedbeat.targets.ranking import positive_class

UNSEEN = "rows that were left out of training"
UNDER_EPSILON = "rows that it trained on under differential privacy, which may flatter it a little"


def standing_of(trained: Trained, data: FederatedData | None = None) -> Evaluation:
    """Rows are scored only if the data is unchanged, so that it is known which the run saw."""
    with capture_warnings() as warnings:
        population = own_data(trained, data)
        announce_oddities(population, trained.description)
    folder = f"{Path(population.source.name).parent}{os.sep}"  # It is no reader's concern.
    warnings = [each.replace(folder, "") if len(folder) > 2 else each for each in warnings]
    columns = [
        [name, kind, gaps, "feature" if kind else role]
        for name, kind, gaps, role in column_table(population.source)
    ]
    if not is_unchanged(trained, population):
        return Evaluation(
            warnings=["The data has changed since the run.", *warnings], columns=columns
        )
    parts, clients, notes = [], {}, {}
    positive = positive_class(trained.run.arrays)
    rows = UNDER_EPSILON if trained.description.has_epsilon else UNSEEN
    for client, own in judged(trained, population, is_unchanged=True):
        if own.is_outvoted:
            warnings.append(f"Client {client} was outvoted. Its labels are left out of all scores.")
        elif own.is_unseen.any():
            parts.append((own.logits[own.is_unseen], own.labels[own.is_unseen]))
            clients[client], noise = (
                _scores(trained, parts[-1:], rows, positive),
                ClientFinding.of(own, population.classes),
            )
            kept = kept_model(trained.run, client)
            notes[client] = f"{noise.low:.0%} to {noise.high:.0%}", kept
    overall = _scores(trained, parts, rows, positive) if parts else None
    return Evaluation(overall, clients, notes, warnings, columns)


def scored_at_site(trained: Trained, data: FederatedData) -> Metrics:
    """On the site's test data, else on its held-out rows. `clients` is by model.

    Only test data can judge what `adapt` has kept, since held-out rows helped to choose that.
    """
    site, seed = trained.run.data["site"], trained.run.summary["seed"]
    networks = {"joint": trained.network(site)}
    if data.test is None:
        holdings = own_data(trained, data).clients[site]
        samples = holdings.test or holdings.holdout
    else:
        samples = load_test(data, trained.description, seed, torch.device("cpu")).test  # type: ignore[assignment]
    require(samples, "There is no test data, and none is held out. Give some with --data.test.")
    if (kept := kept_model(trained.run, site)) != "joint" and data.test is not None:
        networks[kept] = serving(trained, site)
    inputs, positive = samples.with_targets(), positive_class(trained.run.arrays)
    found = {
        n: score_outputs(trained.target, [(trained.outputs(net, inputs), samples.labels)], positive)
        for n, net in networks.items()
    }
    last = found[list(found)[-1]]
    return Metrics(last.overall, {name: own.overall for name, own in found.items()}, last.arrays)


def _scores(
    trained: Trained, parts: Iterable[tuple[Tensor, Tensor]], rows: str, positive: int
) -> Scores:
    metrics = score_outputs(trained.target, parts, positive)
    return Scores(rows, {**metrics.overall, **metrics.arrays}, positive)
