"""The one loop that runs every method."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import WandbLogger

from fedbeat.blueprint import Buildable
from fedbeat.data.description import Description
from fedbeat.data.federated import FederatedData
from fedbeat.errors import require, require_at_least
from fedbeat.federation import ranks
from fedbeat.federation.allocator import keep_freed_memory
from fedbeat.federation.callbacks import call, checked
from fedbeat.federation.client import Workplace
from fedbeat.federation.devices import PRECISIONS, default_threads, make_fabric
from fedbeat.federation.figures import Figures
from fedbeat.federation.folder import RunFolder, locked
from fedbeat.federation.job import Job
from fedbeat.federation.loop import run_stage, score_stages
from fedbeat.federation.progress import ProgressDisplay
from fedbeat.federation.server import Federation
from fedbeat.federation.stage import Method, Stage
from fedbeat.federation.tracking import Tracker
from fedbeat.federation.wandb_tracking import WandbTracker
from fedbeat.federation.worker import Worker
from fedbeat.results.run import Run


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
        self.callbacks = [checked(callback) for callback in _as_list(callbacks)]
        self.threads, self.progress = threads, progress
        self.evaluate_every, self.min_replies = evaluate_every, min_replies

    @property
    def processes(self) -> int:
        strategy = self.fabric.strategy
        return getattr(strategy, "num_processes", 1) * getattr(strategy, "num_nodes", 1)

    @property
    def recorded(self) -> dict[str, Any]:
        """The options that a run's config keeps."""
        return {"precision": self.precision, "evaluate_every": self.evaluate_every}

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
        labels: Mapping[str, str] | None = None,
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
            labels: The run's `group`, `method` and `setting`, for W&B and the report.
        """
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
        with self._threads(), ExitStack() as stack:
            job = Job.prepare(method, data, network, seed, self.recorded)
            path = Path(run_dir) if run_dir else new_run_dir(method)
            if not self._is_first_process():
                return Run(self._serve(job))
            # Mistakes are found here, before anything is written or another process starts.
            folder = RunFolder(path, job.config, job.facts(), job.stages)
            donor = Run(from_run) if from_run else None
            taken = folder.reusable(donor, stage) if donor else []
            todo = _to_run(folder, stage, taken)
            stack.enter_context(locked(path))
            folder.check()
            folder.open(donor, taken, {"labels": labels, "is_bound": method.is_bound})

            displays = [ProgressDisplay()] if self.progress else []
            notify = partial(call, [*self.callbacks, *map(_tracker, self.loggers), *displays])
            federation = stack.enter_context(self._lead(job, folder, notify))
            stack.callback(notify, "teardown")
            notify("on_fit_start", run=folder.run)
            for each in todo:
                if not folder.is_finished(each.name):
                    run_stage(each, federation, folder, self.evaluate_every, notify)
            notify("on_fit_end", run=folder.run)
        return folder.run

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
        finished = [name for name in run.finished if stage in (None, name)]
        require(finished, f"{run_dir} has not finished {stage or 'any stage'}. Run `fit` first.")
        described = Description.from_plain(run.data["description"])
        with self._threads():
            job = Job.prepare(method, data, network, run.summary["seed"], {}, described)
            require(job.population.test, "There is no test data. Give some with --data.test.")
            if not self._is_first_process():
                self._serve(job)
                return Figures()
            folder = RunFolder(run.path, job.config, {}, job.stages)
            folder.verify()
            stages = [s for s in job.stages if s.name in finished and (stage or not s.is_yardstick)]
            with self._lead(job, folder, partial(call, [])) as federation:
                return score_stages(stages, federation)

    def _is_first_process(self) -> bool:
        cluster = getattr(self.fabric.strategy, "cluster_environment", None)
        return cluster is None or cluster.node_rank() == cluster.local_rank() == 0

    def _launch(self, job: Job, run_dir: Path) -> Workplace:
        """Start or join the other processes. All use the first one's run folder."""
        keep_freed_memory()
        self.fabric.launch()
        shared = Path(self.fabric.broadcast(str(run_dir.absolute())))
        return Workplace(self.fabric, job.population, job.description, shared, job.seed)

    def _serve(self, job: Job) -> Path:
        """On every process but the first: work for the server until it is done."""
        workplace = self._launch(job, Path())
        ranks.serve(Worker(workplace, job.stages), self.fabric.device)
        return workplace.run_dir

    @contextmanager
    def _lead(
        self, job: Job, folder: RunFolder, notify: Callable[..., None]
    ) -> Iterator[Federation]:
        """On the first process: be the server."""
        worker, device = Worker(self._launch(job, folder.path), job.stages), self.fabric.device
        several = self.fabric.world_size > 1
        yield Federation(
            description=job.description,
            seed=job.seed,
            device=device,
            transport=ranks.Ranks(worker, device) if several else worker,
            availability=job.population.availability,
            test_size=len(job.population.test or ()),
            min_replies=self.min_replies,
            finished_state=partial(folder.result, device=device),
            on_message=partial(notify, "on_message"),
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


def _tracker(logger: Logger) -> Tracker | WandbTracker:
    return WandbTracker(logger) if isinstance(logger, WandbLogger) else Tracker(logger)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
