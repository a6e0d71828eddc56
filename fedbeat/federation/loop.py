"""The rounds of one stage."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.metrics import Metrics
from fedbeat.federation.private_server import server_of
from fedbeat.federation.server import metrics_of
from fedbeat.federation.stage import Stage
from fedbeat.federation.storage.folder import Progress, RunFolder
from fedbeat.seeding import seeded

# With more clients than this, their own metrics stay out of each round's row.
CLIENTS_IN_ROW = 32


def run_stage(
    stage: Stage[Any],
    federation: Federation,
    folder: RunFolder,
    evaluate_every: int,
    notify: Callable[..., None],
) -> None:
    """Play the rounds that are still to play, commit each, and hand the stage over."""
    seed = federation.seed
    opening = server_of(federation, stage.name, 0)
    progress = folder.progress(stage, federation.device)
    if progress is None:
        with seeded(seed, stage.name, 0):
            progress = Progress(0, stage.start(opening), metrics_of(opening), {})
    done, state, metrics, memory = progress
    notify("on_stage_start", stage=stage.name, rounds=stage.rounds, done=done)

    for number in range(done + 1, stage.rounds + 1):
        if stage.is_done(state):
            break
        began = time.perf_counter()
        server = server_of(federation, stage.name, number, memory)
        with seeded(seed, stage.name, number):
            state = stage.round(server, state)
            if number % evaluate_every == 0 or number == stage.rounds:
                stage.evaluate(server, state)
        metrics = metrics_of(server)
        if number == 1:
            metrics = metrics.with_traffic_of(metrics_of(opening))
        seconds = time.perf_counter() - began
        own = _by_client(metrics) if len(server.clients) <= CLIENTS_IN_ROW else {}
        row = {"stage": stage.name, "round": number, "seconds": seconds, **metrics.overall, **own}
        folder.commit_round(row, Progress(number, state, metrics, memory))
        notify("on_round_end", row=row)

    server = server_of(federation, stage.name, stage.rounds + 1, memory)
    with seeded(seed, stage.name, server.round):
        result = stage.finish(server, state)
        if result is not state:
            stage.evaluate(server, result)
    metrics = metrics.updated(metrics_of(server)).with_median("client_accuracy")
    folder.commit_stage(stage, result, stage.checkpoint(server, result), metrics)
    notify("on_stage_end", stage=stage.name, figures=metrics)


def score_stages(stages: Sequence[Stage[Any]], federation: Federation) -> Metrics:
    """The metrics of the last of these finished stages that has a classifier to score."""
    for stage in reversed(stages):
        server = server_of(federation, stage.name, stage.rounds + 1)
        stage.evaluate(server, server.result(stage.name))
        if "test_accuracy" in (metrics := metrics_of(server)).overall:
            return metrics.with_median("client_accuracy")
    raise UserError(f"There is no classifier to score in {[stage.name for stage in stages]}.")


def _by_client(metrics: Metrics) -> dict[str, float]:
    return {
        f"client/{client}/{name}": value
        for client, own in metrics.clients.items()
        for name, value in own.items()
    }
