"""Starting a trainer's processes, in a simulation or at either end of a real federation."""

import gc
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lightning import Fabric
from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import WandbLogger

from fedbeat.data.inputs.allocator import keep_freed_memory
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.federation.client.speedups import Speedups
from fedbeat.federation.client.visit import Workplace
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.job import Job
from fedbeat.federation.loop import run_stage
from fedbeat.federation.private.coverage import require_every_reply
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.private.simulated import create_guards, run_key
from fedbeat.federation.protocol import Transport
from fedbeat.federation.stage import Stage
from fedbeat.federation.tracking.callbacks import call_hook
from fedbeat.federation.tracking.loggers import Tracker
from fedbeat.federation.tracking.progress import ProgressDisplay
from fedbeat.federation.tracking.weights_and_biases import WandbTracker
from fedbeat.federation.transport.devices import Devices, torch_threads
from fedbeat.federation.transport.forks import fork_workers
from fedbeat.federation.transport.gloo import GlooLink
from fedbeat.federation.transport.ranks import Ranks, serve
from fedbeat.federation.transport.worker import Worker
from fedbeat.federation.warm_start import WarmStart
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.run import Run

Notify = Callable[..., None]


class Trainer(Protocol):
    """The attributes of a `FederatedTrainer` that this module uses."""

    devices: Devices
    fabric: Fabric
    compile: dict[str, Any] | None
    data_on_device: bool
    loggers: list[Any]
    callbacks: list[Any]
    progress: bool
    evaluate_every: int
    min_replies: int


def run_stages(
    trainer: Trainer,
    folder: RunFolder,
    stages: Sequence[Stage[Any]],
    open_federation: Callable[[Notify], AbstractContextManager[Federation]],
) -> None:
    """Run the stages that are not finished yet, and keep callbacks and loggers informed.

    Args:
        open_federation: Takes the function that calls the callbacks, and connects to the clients.
    """
    displays = [ProgressDisplay(stages)] if trainer.progress else []
    callbacks = [*trainer.callbacks, *map(_create_tracker, trainer.loggers)]
    # A callback that is told of a round may count on that round's files being written.
    folder.writer.waits = any(hasattr(callback, "on_round_end") for callback in callbacks)
    notify = partial(call_hook, [*callbacks, *displays])
    with open_federation(notify) as federation, ExitStack() as stack:
        stack.callback(notify, "teardown")
        stack.callback(folder.writer.close)
        notify("on_fit_start", run=folder.run)
        for stage in stages:
            if not folder.is_finished(stage.name):
                run_stage(stage, federation, folder, trainer.evaluate_every, notify)
        notify("on_fit_end", run=folder.run)


@contextmanager
def open_simulation(
    trainer: Trainer, job: Job, folder: RunFolder, notify: Notify
) -> Iterator[Federation]:
    """Start a simulation's workers, and yield its federation. Only the first process calls it."""
    if terms := job.terms:
        require_every_reply(terms.privacy, trainer.min_replies, len(terms.sites))
    worker, _ = launch(trainer, job, folder.path)
    fabric = trainer.fabric
    processes, threads = trainer.devices.layout(len(job.population.clients))
    gloo_links = [GlooLink(rank, fabric.device) for rank in range(1, fabric.world_size)]
    num_forks = processes - 1 if trainer.devices.forks else 0
    with torch_threads(threads), fork_workers(worker, num_forks) as fork_links:
        ranks = Ranks(worker, [*fork_links, *gloo_links])
        transport: Transport = ranks if fork_links or gloo_links else worker
        wants_replies = any(hasattr(callback, "on_message") for callback in trainer.callbacks)
        yield replace(
            create_federation(trainer, job, folder, transport, notify),
            may_batch_clients=not wants_replies,
            vectorized_size=worker.vectorized_size,
        )
        ranks.dismiss()


def serve_simulation(trainer: Trainer, job: Job) -> Path:
    """Answer the server's calls until the run ends, and return the run folder.

    Every process of a simulation but the first calls it.
    """
    worker, run_dir = launch(trainer, job, Path())
    _, threads = trainer.devices.layout(len(job.population.clients))
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server handles Ctrl-C.
    with torch_threads(threads):
        serve(worker, GlooLink(0, trainer.fabric.device))
    signal.signal(signal.SIGINT, handler)
    return run_dir


def launch(
    trainer: Trainer, job: Job, run_dir: Path, guard: Guard | None = None
) -> tuple[Worker, Path]:
    """Start or join Fabric's processes. Return this process's worker, and the first one's folder.

    Args:
        guard: At a real site of a private run, the site's guard.
    """
    keep_freed_memory()
    fabric, population = trainer.fabric, job.population
    fabric.launch()
    run_dir = Path(fabric.broadcast(str(run_dir.absolute())))
    speedups = Speedups(fabric.device, trainer.compile, trainer.data_on_device)
    for samples in population.parts:
        speedups.keep_on_device(samples.inputs)
    products = {stage.name: stage.hands_over for stage in job.stages}
    aggregation = Aggregation.of(trainer)
    workplace = Workplace(
        fabric, speedups, population, job.description, run_dir, job.seed, aggregation, products
    )
    if guard:
        return Worker(workplace, job.stages, lambda _: guard), run_dir
    terms = job.terms
    guards = create_guards(terms, run_dir, run_key(job.config, population)) if terms else None
    return Worker(workplace, job.stages, guards), run_dir


def create_federation(
    trainer: Trainer, job: Job, folder: RunFolder, transport: Transport, notify: Notify
) -> Federation:
    """Return what the server needs to run the job over this transport."""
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
        earlier=WarmStart(Run(job.config["init_from"])) if "init_from" in job.config else None,
        terms=job.terms,
    )


def _create_tracker(logger: Logger) -> Tracker | WandbTracker:
    return WandbTracker(logger) if isinstance(logger, WandbLogger) else Tracker(logger)


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Hide all existing objects from the garbage collector for the length of the context.

    A full collection walks the million objects that torch imports, and in a fork copies them.
    """
    may_freeze = not gc.get_freeze_count()  # The program may have frozen objects of its own.
    if may_freeze:
        gc.freeze()
    try:
        yield
    finally:
        if may_freeze:
            gc.unfreeze()
