"""`StageTrainer`: it checks the options, loads the data, opens the folder and runs the stages."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import WandbLogger

from fedbeat.blueprint import Buildable, instantiate
from fedbeat.data.description import Description
from fedbeat.data.description.anomalies import announce_new_values, log_anomalies
from fedbeat.data.description.overview import overview
from fedbeat.data.options import FederatedData, Place
from fedbeat.data.pipeline import load, load_test
from fedbeat.data.study.differences import check_clients
from fedbeat.data.trained_rows import save_trained_rows
from fedbeat.data.verdicts.history import History, save_verdicts
from fedbeat.errors import require, require_at_least
from fedbeat.federation.aggregation.compression import Compression
from fedbeat.federation.aggregation.options import Aggregation, Merge
from fedbeat.federation.aggregation.server_optimizers import ServerOptimizerName
from fedbeat.federation.aggregation.step import Step
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.job import Job, with_settled_options
from fedbeat.federation.launching import (
    freeze_imports,
    open_simulation,
    run_stages,
    serve_simulation,
)
from fedbeat.federation.loop import score_stages
from fedbeat.federation.private.coverage import (
    require_covered_options,
    restrict_for_privacy,
)
from fedbeat.federation.stage import Method, Stage
from fedbeat.federation.stage_selection import select_stages
from fedbeat.federation.tracking.callbacks import build_callback, call_hook
from fedbeat.federation.transport.devices import Devices, Launch
from fedbeat.federation.warm_start import require_earlier_run
from fedbeat.privacy.options import Privacy
from fedbeat.runs.compatibility import require_same_run, reusable_stages
from fedbeat.runs.folder import RunFolder, verify
from fedbeat.runs.lock import locked
from fedbeat.runs.metrics import Metrics
from fedbeat.runs.revisions import apply_revisions
from fedbeat.runs.run import Run
from fedbeat.settings import RESULT_OPTIONS, plain

log = logging.getLogger(__name__)


class StageTrainer:
    """Runs a method's stages over clients, on one device or many.

    Args:
        accelerator: As in Lightning: auto, cpu, gpu, mps.
        devices: As in Lightning. Each device gets a process, which takes a share of the clients.
            With auto, that is every core of a CPU, or one GPU.
        num_nodes: The number of machines. They must share the run folder.
        precision: 32-true, bf16-mixed or 16-mixed.
        logger: Lightning loggers, such as WandbLogger. True means W&B. metrics.csv is always kept.
        callbacks: Objects with any of the hooks on_fit_start, on_stage_start, on_message,
            on_round_end, on_stage_end, on_fit_end and teardown.
        threads: Torch's threads in each process. By default the processes share the cores.
        evaluate_every: Score the model after every so many rounds, and after a stage's last.
        min_replies: An exchange with fewer good replies than this stops the run.
        progress: Show progress.
        strategy: How processes start: by `fork`, which is for CPUs on Linux, or by running the
            command again, as Lightning's `ddp` does. By default they are forked where they can be.
        workers_per_device: With more than one, several clients train on a GPU at once.
        compile: Pass networks through `torch.compile`. A dict holds its arguments, such as
            `{mode: reduce-overhead}` for CUDA graphs.
        data_on_device: Keep all images or vectors on the device, and make batches there.
        merge: How the clients' weights, or FedMD's scores, become one: their `mean`, or each
            coordinate's `median`, which a minority of clients cannot drag away.
        clip: Shorten each client's change of the weights to this Euclidean norm.
        server_optimizer: Pass the merged change through momentum, adam or yogi.
        server_lr: Its learning rate. By default 1 for momentum, and 0.05 for the others.
        compress: Send changes as fp16, as int8, or only the largest (topk), with error feedback.
        top_share: The share of a change that topk sends. By default 0.1.
        personal: Weights that stay with each client: `batch_norm`, `head`, or patterns of names.
        steps: Your own subclasses of `fedbeat.Step`, which act on the weights' changes.
        privacy: `privacy.secure true` lets the server see only totals. `privacy.epsilon` and
            `privacy.delta` give differential privacy. `privacy.colluding` is how many clients may
            side with the server, by default 1.
    """

    def __init__(
        self,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int = 1,
        precision: str | int = "32-true",
        logger: Logger | list[Logger] | bool | None = None,
        callbacks: list[Any] | Any | None = None,
        threads: int | None = None,
        evaluate_every: int = 1,
        min_replies: int = 1,
        progress: bool = True,
        strategy: Launch = "auto",
        workers_per_device: int = 1,
        compile: bool | dict[str, Any] = False,
        data_on_device: bool = False,
        merge: Merge = "mean",
        clip: float | None = None,
        server_optimizer: ServerOptimizerName | None = None,
        server_lr: float | None = None,
        compress: Compression | None = None,
        top_share: float | None = None,
        personal: list[str] | str | None = None,
        steps: list[Step] | Step | None = None,
        privacy: Privacy | None = None,
    ) -> None:
        self.merge, self.clip = merge, clip
        self.server_optimizer, self.server_lr = server_optimizer, server_lr
        self.compress, self.top_share = compress, top_share
        self.personal = _as_list(personal) or None
        self.steps = [instantiate(step, Step) for step in _as_list(steps)] or None
        self.privacy, aggregation = Privacy.of(privacy), Aggregation.of(self)
        require_at_least("trainer.evaluate_every", evaluate_every, 1)
        require_at_least("trainer.min_replies", min_replies, 1)
        self.devices = Devices(
            accelerator, devices, num_nodes, precision, strategy, workers_per_device, threads
        )
        self.fabric, self.precision = self.devices.fabric, self.devices.precision
        if self.privacy:
            require_covered_options(self.privacy, aggregation, self.precision)
        self.compile = compile if isinstance(compile, dict) else {} if compile else None
        self.loggers = [WandbLogger()] if logger is True else _as_list(logger)
        self.callbacks = [build_callback(callback) for callback in _as_list(callbacks)]
        self.data_on_device, self.progress = data_on_device, progress
        self.evaluate_every, self.min_replies = evaluate_every, min_replies

    @property
    def recorded(self) -> dict[str, Any]:
        """The options that a run's config keeps."""
        return {name: plain(getattr(self, name)) for name in ("evaluate_every", *RESULT_OPTIONS)}

    @freeze_imports()
    def fit(
        self,
        method: Method,
        data: FederatedData | Place,
        network: Buildable | None = None,
        *,
        seed: int | None = None,
        run_dir: str | Path | None = None,
        from_run: str | Path | None = None,
        stage: str | None = None,
        labels: Mapping[str, str] | None = None,
        init_from: str | Path | None = None,
    ) -> Run:
        """Run every stage that is not finished yet, or the one that is named.

        Args:
            method: For instance `FedBeat()`.
            data: The data and its clients, or just a source, such as a DataFrame or a
                LightningDataModule.
            network: A class, its name or a `functools.partial`. By default it suits the data.
            seed: By default that of `lightning.seed_everything`, or else 0.
            run_dir: Where the run lives. If it holds this run already, the run resumes. The
                method may then have more rounds, or new options for stages that have not begun.
            from_run: Another run, whose finished stages are taken over.
            stage: The one stage to run.
            labels: The run's `group`, `method` and `setting`, for W&B and the report.
            init_from: An earlier run on data that has changed since. A classifier that trains by
                rounds starts from its weights, and plays a third of its default rounds.
                Clients that it had adapted are adapted again.
        """
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
        method, data = with_settled_options(method, run_dir), FederatedData.of(data)
        data.augment.require_usable()
        earlier_runs = {"from_run": from_run, "init_from": init_from}
        data = restrict_for_privacy(method.data_options(data), self.privacy, earlier_runs)
        require_earlier_run(init_from, run_dir)
        history = History.of(run_dir, from_run, init_from=init_from)
        population = load(data, seed, device=self.fabric.device, history=history)
        if self.devices.is_first or not history.is_resumed:
            check_clients(data, population, may_stop=not history.is_resumed)
        path = Path(run_dir) if run_dir else new_run_dir(method)
        require(
            self.fabric.world_size == 1 or not (self.privacy and self.privacy.epsilon),
            "Under differential privacy, processes must be forked. Give --trainer.devices 1.",
        )
        job = Job.prepare(
            method, data, network, seed, self.recorded, population, None, init_from, path, from_run
        )
        if not self.devices.is_first:
            return Run(serve_simulation(self, job))
        # Mistakes are found here, before anything is written or another process starts.
        folder = RunFolder(path, job.config, job.facts(), job.stages)
        donor = Run(from_run) if from_run else None
        reused = reusable_stages(folder, donor, stage) if donor else []
        pending = select_stages(folder, stage, reused)
        with locked(path):
            apply_revisions(path)
            if revision := require_same_run(folder, may_revise=True):
                select_stages(folder, stage, reused, undone=revision.kept_rounds)
                apply_revisions(path, revision)
            if folder.is_complete(stage):
                log.info("The run in %s is finished already.", path)
                folder.record_moved_data()
                folder.publish_logs()
                pending = []
            else:
                log_anomalies(job.population, job.description)
                if self.progress:
                    print(overview(job.population, job.description), flush=True)
                folder.open(donor, reused, {"labels": labels, "is_bound": method.is_bound})
                save_verdicts(population.verdicts, path)
                if not job.description.has_epsilon:
                    save_trained_rows(population, path)
            # Loggers and callbacks hear of finished runs too. Other ranks wait for dismissal.
            if pending or self.loggers or self.callbacks or self.fabric.world_size > 1:
                run_stages(self, folder, pending, partial(open_simulation, self, job, folder))
        self._after_fit(folder.run, data, method)
        return folder.run

    def test(
        self,
        method: Method,
        data: FederatedData | Place,
        network: Buildable | None = None,
        *,
        run_dir: str | Path,
        stage: str | None = None,
    ) -> Metrics:
        """Score the model that a run handed over, or that of one stage. Nothing is written.

        The arguments are those of `fit`, but `data` may have other test data.
        """
        run = Run(run_dir)
        require(run.data["role"] != "site", f"{run_dir} is a site's folder. Use `fedbeat test`.")
        finished = [name for name in run.finished if stage in (None, name)]
        require(finished, f"{run_dir} has not finished {stage or 'any stage'}. Run `fit` first.")
        description = Description.from_plain(run.data["description"])
        privacy = Privacy.of(run.config["trainer"]["privacy"])
        data = restrict_for_privacy(method.data_options(FederatedData.of(data)), privacy, {})
        seed = run.summary["seed"]
        if run.data["role"] == "coordinator":
            description = replace(description, held_out=0, client_tests=False)  # No site is here.
            population = load_test(data, description, seed, self.fabric.device)
        else:
            population = load(data, seed, device=self.fabric.device, history=History.of(run_dir))
        personal = run.config["trainer"]["personal"]
        require(
            self.personal == personal, f"{run_dir} was trained with trainer.personal {personal}."
        )
        require(
            not personal or population.clients, "The personal weights are at the sites. Test there."
        )
        job = Job.prepare(method, data, network, seed, {}, population, description)
        require(job.population.test, "There is no test data. Give some with --data.test.")
        if not self.devices.is_first:
            serve_simulation(self, job)
            return Metrics()
        if population.test_source is not None:
            announce_new_values(population.test_source, description)
        folder = RunFolder(run.path, job.config, {}, job.stages)
        for name in finished:
            verify(run.path / name)
        scorable = [candidate for candidate in job.stages if candidate.name in finished]
        stages = [candidate for candidate in scorable if stage or not candidate.is_yardstick]
        with open_simulation(self, job, folder, partial(call_hook, [])) as federation:
            return self._score(stages, job, folder, federation)

    # `inference/trainer.py` overrides these two with what needs a finished model.

    def _after_fit(self, run: Run, data: FederatedData, method: Method) -> None:
        """Do nothing. It is called once the run's folder is unlocked."""

    def _score(
        self, stages: Sequence[Stage[Any]], job: Job, folder: RunFolder, federation: Federation
    ) -> Metrics:
        return score_stages(stages, federation)


def new_run_dir(method: Method) -> Path:
    """Return an unused name under `runs/`, even if a job array starts many runs in one second."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return Path("runs") / f"{type(method).__name__.lower()}-{stamp}-{os.urandom(6).hex()}"


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
