"""Logging runs and comparisons to Weights & Biases. It never prompts.

Each column of `metrics.csv` is logged as `<stage>/<figure>` against `<stage>/round`. The main
metrics are also logged against `round`, which counts through all stages, and the final model's as
`result/<figure>`. `transition` is a heat map of T, `clients` a table of each client's score, and
`comparison` a comparison's table, in a run of its own.

W&B cannot resume offline, so a resumed run replaces its offline record with one of all its rounds.
`WANDB_NAME`, `WANDB_RUN_GROUP`, `WANDB_JOB_TYPE`, `WANDB_DIR` and, outside a comparison,
`WANDB_RUN_ID` override our choices, and the logger's own options override those.
"""

import logging
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from fedbeat.errors import UserError
from fedbeat.federation.tracking.loggers import prefix_with_stage
from fedbeat.files import write_text
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.dashboard import is_logged_in
from fedbeat.runs.history import Row
from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import Run
from fedbeat.settings import PATH_OPTIONS

log = logging.getLogger(__name__)

# The arguments of `wandb.init` that fedbeat fills in, with the variables by which users set them.
ENVIRONMENT_VARIABLES = {
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
    "job_type": "WANDB_JOB_TYPE",
    "dir": "WANDB_DIR",
}
# The console's warnings quote rows of the data. The command line, git and code name local paths.
PRIVATE_SETTINGS = {
    "console": "off",
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
}
# All but the last name of an absolute path, also within a text such as `source=/data/rows.csv`.
FOLDERS = re.compile(r"(?<![^\s=\[])(~|[A-Za-z]:)?[/\\][^,]*[/\\]")


class WandbTracker:
    """A callback that keeps one W&B run per run folder, however often that is resumed."""

    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger
        self._wandb_run: Any = None
        self._rounds, self._stages, self._exit_code = 0, set[str](), 1

    def on_fit_start(self, run: Run) -> None:
        self._run, summary = run, run.summary
        self._yardsticks = summary["yardsticks"]
        # Logged under their bare names too, against `round`, so that methods share a chart.
        self._shared_metrics = (*HEADLINES[run.target], "loss")
        labels = {"group": summary["method"], "method": summary["method"], "setting": ""}
        labels |= _without_folders(summary["labels"])
        names = (labels["method"], labels["setting"], f"seed {summary['seed']}")
        self._wandb_run = _start_run(
            self._logger,
            may_take_id=not summary["labels"],
            dir=str(run.path),
            id=run.data["run_id"],
            name=", ".join(filter(None, names)) if summary["labels"] else run.path.absolute().name,
            group=labels.pop("group"),
            job_type="fit",
            config={**labels, "seed": summary["seed"], "options": _without_folders(run.config)},
        )
        for name in self._shared_metrics:
            self._wandb_run.define_metric(name, step_metric="round")
        uploaded = self._wandb_run.step
        for number, row in enumerate(run.metrics):
            self._log(row, send=number >= uploaded)

    def on_round_end(self, row: Row) -> None:
        self._log(row)

    def on_fit_end(self, run: Run) -> None:
        self._exit_code = 0
        summary = run.summary
        # Under names of their own: W&B would take a curve's last point for the result.
        results = {name: run.figure(name) for name in (*HEADLINES[run.target], "seconds", "bytes")}
        self._wandb_run.summary.update({f"result/{name}": results[name] for name in results})
        self._wandb_run.summary.update({key: summary[key] for key in ("finished", "noise_rate")})
        self._wandb_run.log(_build_media(run), commit=False)
        for stage in run.finished if self._logger._log_model else ():
            name = f"{run.data['run_id']}-{stage}"
            self._wandb_run.log_artifact(run.checkpoint(stage), name, type="model")

    def teardown(self) -> None:
        if self._wandb_run is not None:
            self._wandb_run.finish(exit_code=self._exit_code)

    def _log(self, row: Row, send: bool = True) -> None:
        """Count a round, and upload its row unless W&B has that from an earlier start."""
        stage, logged = row["stage"], prefix_with_stage(row)
        if stage not in self._stages:
            self._stages.add(stage)
            self._wandb_run.define_metric(f"{stage}/*", step_metric=f"{stage}/round")
        if stage not in self._yardsticks:
            self._rounds += 1
            logged |= {name: row[name] for name in self._shared_metrics if name in row}
            logged["round"] = self._rounds
        if send:
            self._wandb_run.log(logged)


def log_comparison(logger: WandbLogger, comparison: Comparison) -> None:
    """Log the comparison's table, as one more W&B run in the comparison's group."""
    name = comparison.name
    run_ids = (entry.run.data["run_id"] for entry in comparison.entries if entry.is_started)
    identity = next(run_ids, None)
    if identity is not None:
        options = {"id": f"{identity}-table", "name": name, "group": name, "job_type": "comparison"}
        with _start_run(
            logger, may_take_id=False, dir=str(comparison.path), **options
        ) as wandb_run:
            wandb_run.log({"comparison": _build_table(_without_folders(comparison.rows()))})


def _build_media(run: Run) -> dict[str, Any]:
    """Return the table of the clients' scores and, if the run has a T, its plot."""
    import wandb

    from fedbeat.reports.plots.transition import transition_plot

    names = (*HEADLINES[run.target], "client_accuracy")
    clients = [
        {"client": client, "stage": stage, "figure": name, "value": client_metrics[name]}
        for stage, metrics in run.summary["stages"].items()
        for client, client_metrics in metrics["clients"].items()
        for name in names
        if name in client_metrics
    ]
    media: dict[str, Any] = {"clients": _build_table(clients)}
    if plot := transition_plot(run):
        media["transition"] = wandb.Image(plot)
    return media


def _build_table(rows: list[dict[str, Any]]) -> Any:
    import wandb

    columns: list[str | int] = list(rows[0]) if rows else []
    return wandb.Table(columns=columns, data=[list(row.values()) for row in rows])


def _without_folders(content: Any, key: str = "") -> Any:
    """Return options or a table's rows with each local path cut down to its last name."""
    if isinstance(content, dict):
        return {name: _without_folders(value, name) for name, value in content.items()}
    if isinstance(content, list):
        return [_without_folders(value, key) for value in content]
    if not isinstance(content, str):
        return content
    return Path(content).name if key in PATH_OPTIONS else FOLDERS.sub("", content)


def _start_run(logger: WandbLogger, may_take_id: bool, **suggested: Any) -> Any:
    """Start a W&B run. The logger's arguments come first, then W&B's variables, then `suggested`.

    Args:
        may_take_id: False within a comparison, whose runs cannot all take the id in WANDB_RUN_ID.
    """
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    variables = ENVIRONMENT_VARIABLES | ({"id": "WANDB_RUN_ID"} if may_take_id else {})
    user_options: dict[str, Any] = {
        name: os.environ[variable]
        for name, variable in variables.items()
        if os.environ.get(variable)
    }
    # The logger has no public way to read its arguments without starting a run.
    defaults = {"project": "lightning_logs", "dir": ".", "resume": "allow"}
    for name, value in logger._wandb_init.items():
        if value not in (None, defaults.get(name)):
            user_options[name] = value
    options = {"project": "fedbeat", "reinit": "create_new", **suggested, **user_options}
    # W&B's service has its own working directory.
    options["dir"] = Path(options["dir"]).absolute()
    settings = user_options.get("settings", {})
    settings = settings if isinstance(settings, dict) else settings.model_dump(exclude_unset=True)
    options["settings"] = PRIVATE_SETTINGS | settings
    mode = options.get("mode") or wandb.setup().settings.mode
    if mode == "online" and (logger._offline or not is_logged_in()):
        mode = "offline"
    replacement_id_file = (
        None
        if "id" in user_options
        else Path(suggested["dir"], "wandb", f"replaces-{suggested['id']}")
    )
    if replacement_id_file and replacement_id_file.exists():
        options["id"] = replacement_id_file.read_text()
    # Offline, W&B cannot resume. So delete the old record: every round is logged again.
    for record in options["dir"].glob(f"wandb/offline-run-*-{options['id']}"):
        shutil.rmtree(record)
    options |= {"mode": mode, "resume": "allow" if mode == "online" else None}
    try:
        return _init_or_replace(options, replacement_id_file if mode == "online" else None)
    except wandb.errors.Error as error:
        raise UserError(
            f"W&B cannot start the run: {error}\nWith WANDB_MODE=offline, it is logged to disk."
        ) from error


def _init_or_replace(options: dict[str, Any], replacement_id_file: Path | None) -> Any:
    """Call `wandb.init`. If it fails, try a new id, and keep that in the file for later starts.

    W&B refuses the id of a deleted run. Its client may report that as a mere time-out.
    """
    import wandb

    try:
        return wandb.init(**options)
    except wandb.errors.Error as error:
        if replacement_id_file is None or isinstance(error, wandb.errors.AuthenticationError):
            raise
    wandb_run = wandb.init(**{**options, "id": uuid.uuid4().hex})
    write_text(replacement_id_file, wandb_run.id)
    log.warning(
        "W&B refused the run %s, as it does once a run is deleted. All is logged to a new one, %s.",
        options["id"],
        wandb_run.id,
    )
    return wandb_run
