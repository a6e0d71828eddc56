"""The rounds of one stage."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.metrics import Metrics
from fedbeat.federation.private_server import server_of
from fedbeat.federation.protocol import AWAY, TooFewReplies
from fedbeat.federation.server import Server, faults_of, metrics_of
from fedbeat.federation.stage import Stage
from fedbeat.files import append_csv
from fedbeat.runs.folder import Progress, RunFolder
from fedbeat.seeding import seeded

log = logging.getLogger(__name__)

# With more clients than this, their own metrics stay out of each round's row.
CLIENTS_IN_ROW = 32
# A client that drops out of one round this often will keep doing so, as when it is too slow.
MAX_ATTEMPTS = 5
ABSENCES = "absences.csv"


def run_stage(
    stage: Stage[Any],
    federation: Federation,
    folder: RunFolder,
    evaluate_every: int,
    notify: Callable[..., None],
) -> None:
    """Play the rounds that are still to play, commit each, and hand the stage over.

    A round that fails for want of a client is played again from the checkpoint, once the client
    is back. So nothing of the failed attempt is left in the state.
    """
    is_strict = stage.needs_every_client or federation.terms is not None
    federation = replace(federation, needs_every_client=is_strict)
    progress = folder.progress(stage, federation.device)
    done = progress.round if progress else 0
    notify("on_stage_start", stage=stage.name, rounds=stage.rounds, done=done)
    dropouts = Counter[tuple[str, int]]()
    while True:
        try:
            return _play_stage(stage, federation, folder, progress, evaluate_every, notify)
        except TooFewReplies as error:
            if not (absent := federation.attendance.absent_clients()):
                raise
            folder.writer.wait()
            progress = folder.progress(stage, federation.device)
            dropouts.update((name, progress.round if progress else 0) for name in absent)
            _wait_for_clients(federation, absent, max(dropouts.values()), error)


def _play_stage(
    stage: Stage[Any],
    federation: Federation,
    folder: RunFolder,
    progress: Progress | None,
    evaluate_every: int,
    notify: Callable[..., None],
) -> None:
    open_round = partial(_open_round, federation, folder, stage.name)
    if progress is None:
        with open_round(0, {}) as server:
            progress = Progress(0, stage.start(server), metrics_of(server), {})
    done, state, metrics, memory = progress

    for number in range(done + 1, stage.rounds + 1):
        if stage.is_done(state):
            break
        began = time.perf_counter()
        with open_round(number, memory) as server:
            state = stage.round(server, state)
            if number % evaluate_every == 0 or number == stage.rounds:
                stage.evaluate(server, state)
            metrics = metrics_of(server)
        if number == 1:
            metrics = metrics.with_traffic_of(progress.metrics)
        seconds = time.perf_counter() - began
        own = _by_client(metrics) if len(server.clients) <= CLIENTS_IN_ROW else {}
        row = {"stage": stage.name, "round": number, "seconds": seconds, **metrics.overall, **own}
        folder.commit_round(row, Progress(number, state, metrics, memory))
        notify("on_round_end", row=row)

    with open_round(stage.rounds + 1, memory) as server:
        result = stage.finish(server, state)
        if result is not state:
            stage.evaluate(server, result)
        metrics = metrics.updated(metrics_of(server)).with_median("client_accuracy")
    folder.commit_stage(stage, result, stage.checkpoint(server, result), metrics)
    notify("on_stage_end", stage=stage.name, figures=metrics)


@contextmanager
def _open_round(
    federation: Federation, folder: RunFolder, stage: str, number: int, memory: dict[str, Any]
) -> Iterator[Server]:
    """Yield the round's server, with its randomness seeded, and then record who was missing."""
    federation.attendance.begin_round()
    server, has_counted = server_of(federation, stage, number, memory), False
    try:
        with seeded(federation.seed, stage, number):
            yield server
        has_counted = True
    finally:
        reasons = dict.fromkeys(server.absent_clients, AWAY) | faults_of(server)
        _record_absences(folder, stage, number, reasons, has_counted)


def _record_absences(
    folder: RunFolder, stage: str, number: int, reasons: Mapping[str, str], has_counted: bool
) -> None:
    rows = [
        {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "stage": stage,
            "round": number,
            "client": client,
            "reason": reason.partition("\n")[0],
            "round_counted": has_counted,
        }
        for client, reason in reasons.items()
    ]
    append_csv(folder.path / ABSENCES, rows)


def _wait_for_clients(
    federation: Federation, absent: Sequence[str], attempts: int, error: TooFewReplies
) -> None:
    """Return once the round that failed with this error can be played again, or else raise."""
    attendance = federation.attendance
    needed = len(absent) if federation.needs_every_client else 1
    names = (" and " if federation.needs_every_client else " or ").join(absent)
    if attempts >= MAX_ATTEMPTS:
        raise TooFewReplies(
            f"{error}\nThis round has failed {attempts} times for want of {names}. See that "
            "site's output. If it is only slow, run the same command with a longer --timeout."
        )
    log.warning(
        "%s\nThe round does not count. Waiting up to %g s for %s to come back.",
        *(error, attendance.seconds, names),
    )
    if not attendance.wait_for(absent, needed):
        raise TooFewReplies(
            f"{error}\nWaited {attendance.seconds:g} s for {names} in vain. Every finished round "
            "is kept, so the same command resumes the run. To go on without a site, start a new "
            "run in new folders."
        )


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
