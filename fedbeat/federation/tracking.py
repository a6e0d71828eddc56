"""Passing each round on to Lightning's loggers."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import WandbLogger

from fedbeat.federation.figures import Figures
from fedbeat.federation.history import Row
from fedbeat.results.run import Run


def tracker(logger: Logger) -> "Tracker":
    return WandbTracker(logger) if isinstance(logger, WandbLogger) else Tracker(logger)


def by_stage(row: Row) -> dict[str, Any]:
    """A row under the keys `<stage>/<figure>`. `<stage>/round` is that stage's step axis."""
    return {f"{row['stage']}/{name}": value for name, value in row.items() if name != "stage"}


class Tracker:
    """A callback that feeds any logger. Its step counts rounds across all stages."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.step = 0
        self._status = "failed"

    def on_fit_start(self, run: Run) -> None:
        self.step = len(run.metrics)
        with suppress(NotImplementedError):  # Fabric's CSVLogger takes none.
            self.logger.log_hyperparams(run.config)

    def on_round_end(self, row: Row) -> None:
        self.step += 1
        self.logger.log_metrics(by_stage(row), step=self.step)

    def on_fit_end(self, run: Run) -> None:
        self._status = "success"

    def teardown(self) -> None:
        self.logger.finalize(self._status)


class WandbTracker(Tracker):
    """One W&B run per run folder, however often it is resumed. It never prompts."""

    _wandb_run: Any = None

    def on_fit_start(self, run: Run) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = run
        options = _wandb_options(self.logger, run)
        earlier = list(Path(options["dir"]).glob(f"wandb/offline-run-*-{options['id']}"))
        # Offline, W&B cannot resume. The new record replaces the old, with all of its rounds.
        for record in earlier:
            shutil.rmtree(record)
        self._wandb_run = wandb.init(**options)
        for row in run.metrics[self._wandb_run.step :]:
            self.on_round_end(row)

    def on_round_end(self, row: Row) -> None:
        if row["round"] == 1 or self.step == 0:
            self._wandb_run.define_metric(f"{row['stage']}/*", step_metric=f"{row['stage']}/round")
        self.step += 1
        self._wandb_run.log(by_stage(row))

    def on_stage_end(self, stage: str, figures: Figures) -> None:
        self._summarise()

    def on_fit_end(self, run: Run) -> None:
        super().on_fit_end(run)
        self._summarise()

    def teardown(self) -> None:
        if self._wandb_run is not None:
            self._wandb_run.finish(exit_code=int(self._status != "success"))

    def _summarise(self) -> None:
        summary = self._run.summary
        self._wandb_run.summary.update({k: v for k, v in summary.items() if k != "stages"})


def _wandb_options(logger: WandbLogger, run: Run) -> dict[str, Any]:
    """The arguments of `wandb.init`: the user's own, and the run's for those left open."""
    import wandb

    defaults = {"project": "lightning_logs", "dir": ".", "resume": "allow"}
    chosen: Mapping[str, Any] = {
        name: value
        for name, value in logger._wandb_init.items()
        if value is not None and value != defaults.get(name)
    }
    options = {
        "project": "fedbeat",
        "dir": str(run.path),
        "id": run.data["run_id"],
        "name": run.path.absolute().name,
        "group": run.summary["method"],
        "config": {**run.config, "seed": run.summary["seed"]},
        "reinit": "create_new",
        **chosen,
    }
    mode = options.get("mode") or os.environ.get("WANDB_MODE", "online")
    if mode == "online" and (logger._offline or not wandb.api.api_key):
        mode = "offline"
    return {**options, "mode": mode, **({"resume": "allow"} if mode == "online" else {})}
