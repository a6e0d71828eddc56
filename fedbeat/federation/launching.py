"""Setting a trainer's processes to work, in simulation or at either end of a real federation."""

import gc
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import WandbLogger

from fedbeat.data.inputs.allocator import keep_freed_memory
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.federation.client.fabric import ClientFabric
from fedbeat.federation.client.speedups import Speedups
from fedbeat.federation.client.visit import Workplace
from fedbeat.federation.earlier import Earlier
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.job import Job
from fedbeat.federation.loop import run_stage
from fedbeat.federation.private.coverage import require_every_reply
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.private.simulated import run_key, simulated_guards
from fedbeat.federation.protocol import Transport
from fedbeat.federation.stage import Stage
from fedbeat.federation.tracking.callbacks import call
from fedbeat.federation.tracking.loggers import Tracker
from fedbeat.federation.tracking.progress import ProgressDisplay
from fedbeat.federation.tracking.weights_and_biases import WandbTracker
from fedbeat.federation.transport.devices import Devices, torch_threads
from fedbeat.federation.transport.forks import forked
from fedbeat.federation.transport.gloo import GlooLink
from fedbeat.federation.transport.ranks import Ranks, serve
from fedbeat.federation.transport.worker import Worker
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.run import Run

Notify = Callable[..., None]


class Trainer(Protocol):
    """What is needed here of a `FederatedTrainer`."""

    devices: Devices
    fabric: ClientFabric
    compile: dict[str, Any] | None
    data_on_device: bool
    loggers: list[Any]
    callbacks: list[Any]
    progress: bool
    evaluate_every: int
    min_replies: int


def conduct(
    trainer: Trainer,
    folder: RunFolder,
    stages: Sequence[Stage[Any]],
    leading: Callable[[Notify], AbstractContextManager[Federation]],
) -> None:
    """Run those of the stages that are not finished, and tell callbacks and loggers."""
    displays = [ProgressDisplay()] if trainer.progress else []
    listeners = [*trainer.callbacks, *map(_tracker, trainer.loggers)]
    # Whoever is told of a round may count on its files being written.
    folder.writer.waits = any(hasattr(each, "on_round_end") for each in listeners)
    notify = partial(call, [*listeners, *displays])
    with leading(notify) as federation, ExitStack() as stack:
        stack.callback(notify, "teardown")
        stack.callback(folder.writer.close)
        notify("on_fit_start", run=folder.run)
        for stage in stages:
            if not folder.is_finished(stage.name):
                run_stage(stage, federation, folder, trainer.evaluate_every, notify)
        notify("on_fit_end", run=folder.run)


@contextmanager
def lead(trainer: Trainer, job: Job, folder: RunFolder, notify: Notify) -> Iterator[Federation]:
    """On a simulation's first process: be the server."""
    if terms := job.terms:
        require_every_reply(terms.privacy, trainer.min_replies, len(terms.sites))
    worker, fabric = launch(trainer, job, folder.path)[0], trainer.fabric
    processes, threads = trainer.devices.layout(len(job.population.clients))
    others = [GlooLink(rank, fabric.device) for rank in range(1, fabric.world_size)]
    count = processes - 1 if trainer.devices.forks else 0
    with torch_threads(threads), forked(worker, count) as forks:
        ranks = Ranks(worker, [*forks, *others])
        transport: Transport = ranks if forks or others else worker
        is_watched = any(hasattr(each, "on_message") for each in trainer.callbacks)
        federation = federation_of(trainer, job, folder, transport, notify)
        yield replace(federation, has_cohorts=not is_watched, stack_size=worker.stack_size)
        ranks.dismiss()


def follow(trainer: Trainer, job: Job) -> Path:
    """On every other process: work for the server until it is done. Returns the run folder."""
    worker, run_dir = launch(trainer, job, Path())
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle.
    with torch_threads(trainer.devices.layout(len(job.population.clients))[1]):
        serve(worker, GlooLink(0, trainer.fabric.device))
    signal.signal(signal.SIGINT, handler)
    return run_dir


def launch(
    trainer: Trainer, job: Job, run_dir: Path, guard: Guard | None = None
) -> tuple[Worker, Path]:
    """Start or join any processes that Fabric runs. All use the first one's run folder.

    `guard` is a real site's own.
    """
    keep_freed_memory()
    fabric, population = trainer.fabric, job.population
    fabric.launch()
    shared = Path(fabric.broadcast(str(run_dir.absolute())))
    speedups = Speedups(fabric.device, trainer.compile, trainer.data_on_device)
    for samples in population.parts:
        speedups.keep(samples.inputs)
    products = {stage.name: stage.hands_over for stage in job.stages}
    aggregation = Aggregation.of(trainer)
    workplace = Workplace(
        fabric, speedups, population, job.description, shared, job.seed, aggregation, products
    )
    if guard:
        return Worker(workplace, job.stages, lambda _: guard), shared
    terms = job.terms
    guards = simulated_guards(terms, shared, run_key(job.config, population)) if terms else None
    return Worker(workplace, job.stages, guards), shared


def federation_of(
    trainer: Trainer, job: Job, folder: RunFolder, transport: Transport, notify: Notify
) -> Federation:
    return Federation(
        description=job.description,
        seed=job.seed,
        device=trainer.fabric.device,
        transport=transport,
        availability=job.population.availability,
        test_size=len(job.population.test or ()),
        min_replies=trainer.min_replies,
        finished_state=partial(folder.result, device=trainer.fabric.device),
        on_message=partial(notify, "on_message"),
        aggregation=Aggregation.of(trainer),
        earlier=Earlier(Run(job.config["init_from"])) if "init_from" in job.config else None,
        terms=job.terms,
    )


def _tracker(logger: Logger) -> Tracker | WandbTracker:
    return WandbTracker(logger) if isinstance(logger, WandbLogger) else Tracker(logger)


@contextmanager
def imports_uncollected() -> Iterator[None]:
    """A full collection walks the million objects that torch imports, and in a fork copies them."""
    is_first = not gc.get_freeze_count()  # The program may have frozen objects of its own.
    if is_first:
        gc.freeze()
    try:
        yield
    finally:
        if is_first:
            gc.unfreeze()
