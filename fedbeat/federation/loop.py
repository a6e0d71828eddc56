"""The federated loop: start a stage, play its rounds, and finish it. Every method runs on it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.absences import Absences, record_absences
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.private_server import create_server
from fedbeat.federation.protocol import AWAY, TooFewReplies
from fedbeat.federation.server import TRAFFIC_MEMORY, Server, collect_faults, collect_metrics
from fedbeat.federation.stage import Stage
from fedbeat.runs.folder import Progress, RunFolder
from fedbeat.runs.metrics import Metrics
from fedbeat.seeding import seeded

# With more clients than this, the log of each round leaves out the metrics of single clients.
MAX_CLIENTS_LOGGED = 32


def run_stage(
    stage: Stage[Any],
    federation: Federation,
    folder: RunFolder,
    evaluate_every: int,
    notify: Callable[..., None],
) -> None:
    """Run a stage from its last checkpoint to its end.

    A round that fails because a site is absent is played again from the checkpoint, once the site
    is back. So nothing of the failed attempt is left in the state.

    Args:
        evaluate_every: The number of rounds from one evaluation to the next.
        notify: Takes the name of a hook and its arguments, and calls the callbacks.
    """
    is_private = federation.terms is not None
    federation = replace(federation, needs_every_client=stage.needs_every_client or is_private)
    progress = folder.progress(stage, federation.device)
    rounds_done = progress.round if progress else 0
    notify("on_stage_start", stage=stage.name, rounds=stage.rounds, done=rounds_done)
    absences = Absences(federation)
    while True:
        try:
            return _play_stage(stage, federation, folder, progress, evaluate_every, notify)
        except TooFewReplies as error:
            absent = federation.attendance.absent_clients()
            if not absent:
                raise
            folder.writer.wait()
            progress = folder.progress(stage, federation.device)
            absences.wait_for_return(absent, progress.round if progress else 0, error)


def _play_stage(
    stage: Stage[Any],
    federation: Federation,
    folder: RunFolder,
    progress: Progress | None,
    evaluate_every: int,
    notify: Callable[..., None],
) -> None:
    """Play and commit the rounds that follow `progress`, and then commit the stage's result."""
    open_round = partial(_open_round, federation, folder, stage.name)
    if progress is None:
        # Clients keep their weights from stage to stage.
        memory = {TRAFFIC_MEMORY: folder.left_before(stage.name, TRAFFIC_MEMORY)}
        with open_round(0, memory) as server:
            progress = Progress(0, stage.start(server), collect_metrics(server), memory)
    rounds_done, state, metrics, memory = progress

    for round in range(rounds_done + 1, stage.rounds + 1):
        if stage.is_done(state):
            break
        start_time = time.perf_counter()
        with open_round(round, memory) as server:
            state = stage.round(server, state)
            if round % evaluate_every == 0 or round == stage.rounds:
                stage.evaluate(server, state)
            metrics = collect_metrics(server)
        if round == 1:  # The start has no row of its own in the log.
            metrics = metrics.with_traffic_of(progress.metrics)
        seconds = time.perf_counter() - start_time
        row = {"stage": stage.name, "round": round, "seconds": seconds, **metrics.overall}
        if len(server.clients) <= MAX_CLIENTS_LOGGED:
            row |= _flatten_client_metrics(metrics)
        folder.commit_round(row, Progress(round, state, metrics, memory))
        notify("on_round_end", row=row)

    with open_round(stage.rounds + 1, memory) as server:
        result = stage.finish(server, state)
        if result is not state:
            stage.evaluate(server, result)
        metrics = metrics.merge(collect_metrics(server)).with_median("client_accuracy")
    checkpoint = {**stage.checkpoint(server, result), TRAFFIC_MEMORY: memory[TRAFFIC_MEMORY]}
    folder.commit_stage(stage, result, checkpoint, metrics)
    notify("on_stage_end", stage=stage.name, figures=metrics)


@contextmanager
def _open_round(
    federation: Federation, folder: RunFolder, stage: str, round: int, memory: dict[str, Any]
) -> Iterator[Server]:
    """Yield the round's server, with torch's randomness seeded. Then record who was missing."""
    federation.attendance.begin_round()
    server = create_server(federation, stage, round, memory)
    is_complete = False
    try:
        with seeded(federation.seed, stage, round):
            yield server
        is_complete = True
    finally:
        reasons = dict.fromkeys(server.absent_clients, AWAY) | collect_faults(server)
        record_absences(folder.path, stage, round, reasons, is_complete)


def score_stages(stages: Sequence[Stage[Any]], federation: Federation) -> Metrics:
    """Return the test metrics of the last of these finished stages that has a classifier."""
    for stage in reversed(stages):
        server = create_server(federation, stage.name, stage.rounds + 1)
        stage.evaluate(server, server.result(stage.name))
        metrics = collect_metrics(server)
        if metrics.overall.keys() & {"test_accuracy", "test_loss"}:
            return metrics.with_median("client_accuracy")
    raise UserError(f"There is no model to score in {[stage.name for stage in stages]}.")


def _flatten_client_metrics(metrics: Metrics) -> dict[str, float]:
    return {
        f"client/{client}/{name}": value
        for client, client_metrics in metrics.clients.items()
        for name, value in client_metrics.items()
    }
