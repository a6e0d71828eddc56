"""Evaluating a finished model where the data is, without a server."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch

from fedbeat.data.description.anomalies import log_anomalies
from fedbeat.data.description.overview import column_table
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load_test
from fedbeat.data.population import Population
from fedbeat.errors import require
from fedbeat.federation.metrics import Tally, as_lists
from fedbeat.inference.explaining.effects import explain_with_effects
from fedbeat.inference.label_scores import ScoredRows, score_labels
from fedbeat.inference.metrics import score_outputs
from fedbeat.inference.run_data import is_unchanged, load_run_data, stored_data_options
from fedbeat.inference.serving import load_serving_network, load_serving_target
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import GapCounts, Serious, capture_warnings
from fedbeat.reports.cohort import read_totals
from fedbeat.reports.evaluation import Evaluation, Scores
from fedbeat.reports.wrong_labels import format_share
from fedbeat.review.cohort import summarize_cohort
from fedbeat.review.findings import Findings
from fedbeat.review.subgroups import score_subgroups
from fedbeat.review.unseen_client import score_unseen_clients
from fedbeat.runs.choices import kept_model
from fedbeat.runs.metrics import Metrics
from fedbeat.targets.ranking import positive_class
from fedbeat.targets.target import MetricSums


def evaluate_run(
    model: TrainedModel, data: FederatedData | None = None, subgroup: str | None = None
) -> Evaluation:
    """Return the report's metrics on unseen rows, overall and by client, and the data's warnings.

    If the data has changed, there are no metrics, since the rows that the run saw are not known.
    """
    data = data or stored_data_options(model.run, None)
    with capture_warnings() as warnings:
        population = load_run_data(model, data)
        log_anomalies(population, model.description)
    # The table of the cohort has the gaps. Their exact counts would give its hidden cells away.
    warnings = [text for text in warnings if not isinstance(text, GapCounts)]
    # A report is passed on, so it should not show local paths. `./` and `/` are left as they are.
    folder = f"{Path(population.source.name).parent}{os.sep}"
    if len(folder) > 2:
        warnings = [type(text)(text.replace(folder, "")) for text in warnings]
    columns = [
        [name, kind, "feature" if kind else role]
        for name, kind, _, role in column_table(population.source)
    ]
    if not is_unchanged(model, population):
        require(not subgroup, "--subgroup needs the data as it was in the run, and it has changed.")
        warnings.insert(0, Serious("The data has changed since the run."))
        return Evaluation(warnings=warnings, columns=columns)

    positive = positive_class(model.run.arrays)
    scored_clients = dict(score_labels(model, population, is_unchanged=True))
    which_rows = _name_rows(model, population, scored_clients.values())

    def score(client_sums: Iterable[MetricSums]) -> Scores:
        tally = Tally(model.target)
        for sums in client_sums:
            tally.add(as_lists(sums))
        metrics = tally.metrics(positive)
        return Scores(which_rows, {**metrics.overall, **metrics.arrays}, positive)

    subgroups = (
        score_subgroups(model, population, scored_clients, data, subgroup) if subgroup else None
    )
    is_site = model.run.data["role"] == "site"
    counted = [client for client, scored in scored_clients.items() if not scored.is_outvoted]
    client_sums, client_scores, client_notes = [], {}, {}
    findings = Findings.of(population, scored_clients)
    for client, scored in scored_clients.items():
        if scored.is_outvoted:
            text = f"Client {client} was outvoted. Its labels are left out of all scores."
            warnings.insert(0, Serious(text))
        elif scored.is_unseen.any():
            outputs, labels = scored.logits[scored.is_unseen], scored.labels[scored.is_unseen]
            client_sums.append(model.target_for(client).metric_sums(outputs, labels, "full"))
            client_scores[client] = score(client_sums[-1:])
            wrong_share = format_share(asdict(findings.clients[client].wrong))
            client_notes[client] = wrong_share, kept_model(model.run, client)
    overall = score(client_sums) if client_sums else None
    wrong_by_class = [
        [name, f"{finding.labels:,}", f"{finding.checked:,}", format_share(asdict(finding.wrong))]
        for name, finding in findings.classes.items()
        if findings.overall.checked
    ]
    return Evaluation(
        overall,
        client_scores,
        client_notes,
        warnings,
        columns,
        wrong_by_class,
        cohort=summarize_cohort(
            population, model.description, read_totals(model.run) if is_site else None
        ),
        subgroups=subgroups,
        explanation=explain_with_effects(model, population),
        unseen_clients=None if is_site else score_unseen_clients(model, population, counted),
    )


def _name_rows(model: TrainedModel, population: Population, scored: Iterable[ScoredRows]) -> str:
    """Return what the report calls the rows that count as unseen."""
    if model.description.has_epsilon:
        return "rows trained on under ε"
    has_rows = {
        "out-of-fold": all(rows.is_unseen.all() for rows in scored),
        "held-out": any(len(holdings.holdout) for holdings in population.clients.values()),
        "clients' own test": model.description.client_tests,
    }
    return f"{' and '.join(kind for kind in has_rows if has_rows[kind])} rows"


def evaluate_at_site(model: TrainedModel, data: FederatedData) -> Metrics:
    """Return metrics on a site's test data, or else on its held-out rows.

    The result's `clients` holds the metrics of each model. The model that `adapt` kept is scored
    on test data only, since the held-out rows helped to choose that model.
    """
    site, seed = model.run.data["site"], model.run.summary["seed"]
    networks = {"joint": (model.network(site), model.target_for(site))}
    if data.test is None:
        holdings = load_run_data(model, data).clients[site]
        samples = holdings.test or holdings.holdout
    else:
        samples = load_test(data, model.description, seed, torch.device("cpu")).test  # type: ignore[assignment]
    require(samples, "There is no test data, and none is held out. Give some with --data.test.")
    kept = kept_model(model.run, site) if data.test is not None else "joint"
    if kept != "joint":
        networks[kept] = load_serving_network(model, site), load_serving_target(model, site)
    positive = positive_class(model.run.arrays)
    metrics = {}
    for name, (network, target) in networks.items():
        outputs = model.apply(network, samples.with_targets())
        metrics[name] = score_outputs(target, [(outputs, samples.labels)], positive)
    by_model = {name: metrics[name].overall for name in metrics}
    return Metrics(metrics[kept].overall, by_model, metrics[kept].arrays)
