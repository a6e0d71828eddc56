"""The rounds of one stage."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.metrics import Figures
from fedbeat.federation.server import Federation, Server, figures_of
from fedbeat.federation.stage import Stage
from fedbeat.federation.storage.folder import RunFolder
from fedbeat.seeding import seeded

# With more clients than this, their own figures stay out of each round's row.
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
    progress = folder.progress(stage, federation.device)
    if progress is None:
        with seeded(seed, stage.name, 0):
            progress = 0, stage.start(Server(federation, stage.name, 0)), Figures()
    done, state, figures = progress
    notify("on_stage_start", stage=stage.name, rounds=stage.rounds, done=done)

    for number in range(done + 1, stage.rounds + 1):
        began = time.perf_counter()
        server = Server(federation, stage.name, number)
        with seeded(seed, stage.name, number):
            state = stage.round(server, state)
            if number % evaluate_every == 0 or number == stage.rounds:
                stage.evaluate(server, state)
        figures = figures_of(server)
        seconds = time.perf_counter() - began
        own = _by_client(figures) if len(server.clients) <= CLIENTS_IN_ROW else {}
        row = {"stage": stage.name, "round": number, "seconds": seconds, **figures.overall, **own}
        folder.commit_round(row, state, figures)
        notify("on_round_end", row=row)

    server = Server(federation, stage.name, stage.rounds + 1)
    with seeded(seed, stage.name, server.round):
        result = stage.finish(server, state)
        if result is not state:
            stage.evaluate(server, result)
    figures = figures.updated(figures_of(server)).with_median("client_accuracy")
    folder.commit_stage(stage, result, stage.checkpoint(server, result), figures)
    notify("on_stage_end", stage=stage.name, figures=figures)


def score_stages(stages: Sequence[Stage[Any]], federation: Federation) -> Figures:
    """The figures of the last of these finished stages that has a classifier to score."""
    for stage in reversed(stages):
        server = Server(federation, stage.name, stage.rounds + 1)
        stage.evaluate(server, server.result(stage.name))
        if "test_accuracy" in (figures := figures_of(server)).overall:
            return figures.with_median("client_accuracy")
    raise UserError(f"There is no classifier to score in {[stage.name for stage in stages]}.")


def _by_client(figures: Figures) -> dict[str, float]:
    return {
        f"client/{client}/{name}": value
        for client, own in figures.clients.items()
        for name, value in own.items()
    }
