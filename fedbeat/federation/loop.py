"""The rounds of one stage."""

import time
from collections.abc import Callable
from typing import Any

import torch

from fedbeat.federation.figures import Figures
from fedbeat.federation.folder import RunFolder
from fedbeat.federation.server import Federation, Server, figures_of
from fedbeat.federation.stage import Stage
from fedbeat.seeding import seeded

# With more clients than this, their own figures stay out of each round's row.
CLIENTS_IN_ROW = 32


def run_stage(
    stage: Stage[Any],
    federation: Federation,
    folder: RunFolder,
    device: torch.device,
    evaluate_every: int,
    call: Callable[..., None],
) -> None:
    """Play the rounds that are still to play, commit each, and hand the stage over."""
    seed = federation.seed
    progress = folder.progress(stage, device)
    if progress is None:
        with seeded(seed, stage.name, 0):
            progress = 0, stage.start(Server(federation, stage.name, 0)), Figures()
    done, state, figures = progress
    call("on_stage_start", stage=stage.name, rounds=stage.rounds, done=done)

    for number in range(done + 1, stage.rounds + 1):
        began = time.perf_counter()
        server = Server(federation, stage.name, number)
        with seeded(seed, stage.name, number):
            state = stage.round(server, state)
            if number % evaluate_every == 0 or number == stage.rounds:
                stage.evaluate(server, state)
        figures = figures_of(server)
        row = {"stage": stage.name, "round": number, "seconds": time.perf_counter() - began}
        row |= figures.overall | (_by_client(figures) if len(server.clients) <= CLIENTS_IN_ROW else {})
        folder.commit_round(row, state, figures)
        call("on_round_end", row=row)

    server = Server(federation, stage.name, stage.rounds + 1)
    with seeded(seed, stage.name, server.round):
        result = stage.finish(server, state)
        if result is not state:
            stage.evaluate(server, result)
    figures = figures.updated(figures_of(server))
    figures = figures.updated(Figures(figures.medians("client_accuracy")))
    folder.commit_stage(stage, result, stage.checkpoint(server, result), figures)
    call("on_stage_end", stage=stage.name, figures=figures)


def _by_client(figures: Figures) -> dict[str, float]:
    return {
        f"client/{client}/{name}": value
        for client, own in figures.clients.items()
        for name, value in own.items()
    }
