"""The one loop that runs every method."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.loggers import Logger
from lightning.pytorch.callbacks import Callback as TrainerCallback
from lightning.pytorch.loggers import WandbLogger

from fedbeat.blueprint import Blueprint, Buildable
from fedbeat.data.description import Description
from fedbeat.data.federated import FederatedData
from fedbeat.data.loading import load
from fedbeat.data.population import Population
from fedbeat.errors import require, require_at_least
from fedbeat.federation import ranks
from fedbeat.federation.client import Workplace
from fedbeat.federation.describing import agree, describe_own
from fedbeat.federation.devices import PRECISIONS, default_threads, make_fabric
from fedbeat.federation.figures import Figures
from fedbeat.federation.folder import RunFolder, locked
from fedbeat.federation.loop import run_stage
from fedbeat.federation.progress import ProgressDisplay
from fedbeat.federation.server import Federation, Server, figures_of
from fedbeat.federation.stage import Method, Stage
from fedbeat.federation.tracking import tracker
from fedbeat.federation.worker import Worker
from fedbeat.results.run import FORMAT_VERSION, Run
from fedbeat.settings import plain


class FederatedTrainer:
    """Runs a method's stages over clients, on one device or many.

    Args:
        accelerator: As in Lightning: auto, cpu, gpu, mps.
        devices: As in Lightning. Each device gets a process, which takes a share of the clients.
        num_nodes: The number of machines. They must share the run folder.
        precision: 32-true, bf16-mixed or 16-mixed.
        logger: Lightning loggers, such as WandbLogger. True means W&B. metrics.csv is always kept.
        callbacks: Objects with any of the hooks on_fit_start, on_stage_start, on_message,
            on_round_end, on_stage_end, on_fit_end and teardown.
        threads: Torch's threads in each process. By default the processes share the cores.
        evaluate_every: Score the model after every so many rounds, and after a stage's last.
        min_replies: An exchange with fewer good replies than this stops the run.
        progress: Show progress.
    """

    def __init__(
        self,
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        num_nodes: int = 1,
        precision: str | int = "32-true",
        logger: Logger | list[Logger] | bool | None = None,
        callbacks: list[Any] | Any | None = None,
        threads: int | None = None,
        evaluate_every: int = 1,
        min_replies: int = 1,
        progress: bool = True,
    ) -> None:
        require_at_least("trainer.threads", threads, 1)
        require_at_least("trainer.evaluate_every", evaluate_every, 1)
        require_at_least("trainer.min_replies", min_replies, 1)
        self.fabric = make_fabric(accelerator, devices, num_nodes, precision)
        self.precision = PRECISIONS[str(precision)]
        self.loggers = [WandbLogger()] if logger is True else _as_list(logger)
        self.callbacks = _as_list(callbacks)
        for callback in self.callbacks:
            require(
                not isinstance(callback, TrainerCallback | dict | str),
                f"The callback {type(callback).__name__} needs a lightning.Trainer. Use a Fabric "
                "callback: any class with hooks such as on_round_end(self, row).",
            )
        self.threads, self.progress = threads, progress
        self.evaluate_every, self.min_replies = evaluate_every, min_replies

    def fit(
        self,
        method: Method,
        data: FederatedData,
        network: Buildable | None = None,
        *,
        seed: int | None = None,
        run_dir: str | Path | None = None,
        from_run: str | Path | None = None,
        stage: str | None = None,
    ) -> Run:
        """Run every stage that is not finished yet, or the one that is named.

        Args:
            method: For instance `FedBeat()`.
            data: The data and its clients.
            network: A class, its name or a `functools.partial`. By default it suits the data.
            seed: By default that of `lightning.seed_everything`, or else 0.
            run_dir: Where the run lives. If it holds this run already, the run resumes.
            from_run: Another run, whose finished stages are taken over.
            stage: The one stage to run.
        """
        path = Path(run_dir) if run_dir else new_run_dir(method)
        with self._threads():
            job = self._prepare(method, data, network, seed)
            folder = RunFolder(path, job.config, job.facts(), job.stages)
            donor = Run(from_run) if from_run else None
            with ExitStack() as stack:
                if self._is_first_process():
                    taken = folder.reusable(donor, stage) if donor else []
                    todo = _to_run(folder, stage, taken)
                    stack.enter_context(locked(path))
                    folder.check()
                    folder.open(donor, taken)
                callbacks = [*self.callbacks, *map(tracker, self.loggers)]
                call = partial(_call, callbacks + [ProgressDisplay()] * self.progress)
                federation = stack.enter_context(self._federation(job, folder, call))
                if federation is not None:
                    stack.callback(call, "teardown")
                    call("on_fit_start", run=Run(path))
                    for each in todo:
                        if not folder.is_finished(each.name):
                            device = self.fabric.device
                            run_stage(each, federation, folder, device, self.evaluate_every, call)
                    call("on_fit_end", run=Run(path))
        return Run(folder.path)

    def test(
        self,
        method: Method,
        data: FederatedData,
        network: Buildable | None = None,
        *,
        run_dir: str | Path,
        stage: str | None = None,
    ) -> Figures:
        """Score the model that a run handed over, or that of one stage. Nothing is written.

        The arguments are those of `fit`, but `data` may have other test data.
        """
        run = Run(run_dir)
        scored = [name for name in run.finished if stage in (None, name)]
        require(scored, f"{run_dir} has not finished {stage or 'any stage'}. Run `fit` first.")
        with self._threads():
            described = Description.from_plain(run.data["description"])
            job = self._prepare(method, data, network, run.summary["seed"], described)
            require(job.population.test, "There is no test data. Give some with --data.test.")
            folder = RunFolder(run.path, job.config, {}, job.stages)
            folder.verify()
            figures = Figures()
            with self._federation(job, folder, partial(_call, [])) as federation:
                for each in reversed(job.stages if federation else []):
                    if each.name in scored and (stage or not each.is_yardstick):
                        assert federation is not None
                        server = Server(federation, each.name, each.rounds + 2)
                        each.evaluate(server, server.result(each.name))
                        figures = figures_of(server)
                    if "test_accuracy" in figures.overall:
                        break
        return figures

    def _prepare(
        self,
        method: Method,
        data: FederatedData,
        network: Buildable | None,
        seed: int | None,
        description: Description | None = None,
    ) -> "_Job":
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
        blueprint = None if network is None else Blueprint.of(network)
        config = {
            "format_version": FORMAT_VERSION,
            "seed_everything": seed,
            **plain({"method": method, "network": blueprint, "data": data}),
            "trainer": {"precision": self.precision, "evaluate_every": self.evaluate_every},
        }
        population = load(data, seed)
        if description is None:
            accounts = {name: describe_own(population, name) for name in population.clients}
            description = agree(accounts, population)
        return _Job(config, population, description, method.stages(description, blueprint))

    def _is_first_process(self) -> bool:
        """Whether this will be rank 0. Mistakes are best found before the others are started."""
        cluster = getattr(self.fabric.strategy, "cluster_environment", None)
        return cluster is None or cluster.node_rank() == cluster.local_rank() == 0

    @contextmanager
    def _federation(
        self, job: "_Job", folder: RunFolder, call: Callable[..., None]
    ) -> Iterator[Federation | None]:
        """Start the processes. On all but the first, serve until the end, then yield None."""
        fabric, population, seed = self.fabric, job.population, job.config["seed_everything"]
        fabric.launch()
        folder.path = Path(fabric.broadcast(str(folder.path.absolute())))
        worker = Worker(Workplace(fabric, population, job.description, folder.path, seed), job.stages)
        if not fabric.is_global_zero:
            ranks.serve(worker, fabric.device)
            yield None
            return
        several = fabric.world_size > 1
        yield Federation(
            description=job.description,
            seed=seed,
            transport=ranks.Ranks(worker, fabric.device) if several else worker,
            availability=population.availability,
            test_size=len(population.test or ()),
            min_replies=self.min_replies,
            finished_state=partial(folder.result, device=fabric.device),
            on_message=partial(call, "on_message"),
        )
        if several:
            ranks.dismiss()

    @contextmanager
    def _threads(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads or default_threads(self.fabric))
        try:
            yield
        finally:
            torch.set_num_threads(before)


@dataclass(frozen=True)
class _Job:
    config: dict[str, Any]
    population: Population
    description: Description
    stages: Sequence[Stage[Any]]

    def facts(self) -> dict[str, Any]:
        """The content of `data.json`."""
        return {
            "fingerprint": self.population.fingerprint(),
            "description": plain(self.description),
            **self.population.profile(),
        }


def new_run_dir(method: Method) -> Path:
    """A name under `runs/` that no other run has."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return Path("runs") / f"{type(method).__name__.lower()}-{stamp}-{os.urandom(2).hex()}"


def _to_run(folder: RunFolder, name: str | None, taken: Sequence[str]) -> list[Stage[Any]]:
    if name is None:
        return [stage for stage in folder.stages.values() if stage.is_wanted]
    require(
        name in folder.stages,
        f"This method has no stage '{name}'. Its stages: {', '.join(folder.stages)}.",
    )
    needs = folder.needs(folder.stages[name])
    missing = [each for each in needs if each not in taken and not folder.is_finished(each)]
    require(
        not missing,
        f"The stage {name} comes after {' and '.join(missing)}, which {folder.path} has not "
        "finished. Run that first with the same --run_dir, or name a run that has with --from_run.",
    )
    return [folder.stages[name]]


def _call(callbacks: Sequence[Any], hook: str, *args: Any, **kwargs: Any) -> None:
    for callback in callbacks:
        if method := getattr(callback, hook, None):
            method(*args, **kwargs)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
