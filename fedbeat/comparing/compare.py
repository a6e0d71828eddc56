"""`compare`: run every method in every setting with every seed."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

from fedbeat.blueprint import Buildable
from fedbeat.comparing.outputs import prepare_folder, write_outputs
from fedbeat.comparing.pool import run_trials
from fedbeat.comparing.schedule import Schedule
from fedbeat.comparing.trial import Cell, Trial
from fedbeat.data.options import FederatedData
from fedbeat.errors import require, require_at_least
from fedbeat.federation.stage import Method
from fedbeat.federation.tracking.weights_and_biases import log_comparison
from fedbeat.federation.trainer import StageTrainer
from fedbeat.files import slug
from fedbeat.reports.comparison import Comparison
from fedbeat.runs.lock import locked
from fedbeat.settings import differences, plain

log = logging.getLogger(__name__)

MAX_RUNS = 100_000
# Methods may differ in how they prepare their inputs, but not in their samples and labels.
PER_METHOD_DATA_OPTIONS = ("augment", "text")


def compare(
    methods: Mapping[str, Method] | Sequence[Method],
    settings: Mapping[str, FederatedData] | FederatedData,
    network: Buildable | None = None,
    *,
    run_dir: str | Path,
    seeds: Iterable[int] = (1, 2, 3),
    figures: Sequence[str] = (),
    trainer: Callable[[], StageTrainer] = StageTrainer,
    workers: int | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Run each method on each setting with each seed. The same call again resumes.

    Args:
        methods: A dict by the names that the table shows. In a list, each goes by its class's name.
        settings: The data of each setting in a dict by name, or the data of the only setting.
        network: The network that all methods train, as in `FederatedTrainer.fit`.
        run_dir: The folder for all runs and tables.
        seeds: Within a seed, all methods get the same clients, labels and first weights.
        figures: The metrics to tabulate: keys of `summary.json`, or `<stage>/<figure>`. By default
            the target's main metric, on the test data or else on held-out rows.
        trainer: Makes each run's trainer, as `functools.partial(FederatedTrainer, logger=True)`.
        workers: How many runs train at once. By default one per GPU, or else per core.
        overwrite: Replace tables and plots that you have edited, or files of the same names.
    """
    if not isinstance(methods, Mapping):
        names = [type(method).__name__ for method in methods]
        require(
            len(set(names)) == len(names),
            "Two methods are of the same class. Pass them in a dict, with a name for each.",
        )
        methods = dict(zip(names, methods, strict=True))
    if not isinstance(settings, Mapping):
        settings = {"": settings}
    cells = {
        (name, setting): Cell(method, data, network, trainer)
        for setting, data in settings.items()
        for name, method in methods.items()
    }
    return run_cells(cells, list(seeds), Path(run_dir), figures, workers, overwrite)


def run_cells(
    cells: Mapping[tuple[str, str], Cell],
    seeds: Sequence[int],
    path: Path,
    figures: Sequence[str],
    workers: int | None,
    overwrite: bool,
) -> Comparison:
    """Run the cells, keyed by the names of method and setting, and write tables and plots."""
    require_at_least("workers", workers, 1)
    trials = _make_trials(cells, seeds, path)
    _require_same_data(cells)
    # These trainers only tell their options. Each run makes its own trainer when it starts.
    trainers = {names: cell.trainer() for names, cell in cells.items()}
    require(
        all(trainer.devices.asked in (None, 1) for trainer in trainers.values()),
        "In a comparison each run gets one device. Leave out trainer.devices, and set workers.",
    )
    prepare_folder(path, overwrite)
    entries = {trial: trial.to_entry() for trial in trials}
    schedule = Schedule.of(
        {trial: trainers[entry.method, entry.setting] for trial, entry in entries.items()}
    )
    stage_names = {name for stages in schedule.stages.values() for name in stages.values()}
    _require_known_stages(figures, stage_names)
    num_finished = len(trials) - len(schedule.waiting)
    log.info("%d runs, of which %d are finished already.", len(trials), num_finished)
    with locked(path):
        comparison = Comparison(path.absolute().name, list(entries.values()), figures, path)
        comparison.save()
        on_gpus = any(trainer.fabric.device.type == "cuda" for trainer in trainers.values())
        for trial, outcome in run_trials(schedule, workers, on_gpus):
            num_finished += 1
            entries[trial].error = outcome.error
            comparison.save()
            level = logging.ERROR if outcome.error else logging.INFO
            result = entries[trial].describe_result(figures)
            log.log(level, "%d/%d %s: %s", num_finished, len(trials), trial, result)
            for warning in dict.fromkeys(outcome.warnings):
                log.warning("%s: %s", trial, warning)
        write_outputs(comparison, path, overwrite)
    loggers = next(iter(trainers.values())).loggers
    if wandb_loggers := [logger for logger in loggers if isinstance(logger, WandbLogger)]:
        log_comparison(wandb_loggers[0], comparison)
    return comparison


def _make_trials(
    cells: Mapping[tuple[str, str], Cell], seeds: Sequence[int], path: Path
) -> list[Trial]:
    """Return a trial for each seed and cell, after checking that each gets a folder of its own."""
    require(cells and seeds, "A comparison needs at least one method, one setting and one seed.")
    require(len(set(seeds)) == len(seeds), f"A seed is listed twice: {list(seeds)}.")
    require(
        len(cells) * len(seeds) <= MAX_RUNS, f"A comparison may have at most {MAX_RUNS:,} runs."
    )
    for names in zip(*cells, strict=True):  # The methods' names, and then the settings'.
        folders: dict[str, str] = {}
        for name in names:
            other = folders.setdefault(slug(name), name)
            require(
                other == name,
                f"The names '{other}' and '{name}' are too alike. They would share a folder.",
            )
    group = path.absolute().name
    return [
        Trial(
            cell,
            seed,
            path / slug(setting) / slug(method) / f"seed-{seed}",
            {"group": group, "method": method, "setting": setting},
        )
        for seed in seeds
        for (method, setting), cell in cells.items()
    ]


def _require_same_data(cells: Mapping[tuple[str, str], Cell]) -> None:
    """Raise `UserError` if two methods in one setting have different data options."""
    first: dict[str, tuple[str, dict[str, object]]] = {}
    for (method, setting), cell in cells.items():
        data = {
            key: value
            for key, value in plain(cell.data).items()
            if key not in PER_METHOD_DATA_OPTIONS
        }
        first_method, first_data = first.setdefault(setting, (method, data))
        change = next(differences(first_data, data, "data"), "a path differs")
        require(
            data == first_data,
            f"{first_method} and {method} would not see the same data ({change}). Move that "
            "option to the settings.",
        )


def _require_known_stages(figures: Sequence[str], stages: set[str]) -> None:
    """Raise `UserError` if a `<stage>/<figure>` names none of the stages."""
    for figure in figures:
        stage, slash, _ = figure.partition("/")
        require(
            not slash or stage in stages,
            f"The figure {figure} names a stage that no method runs. The stages are "
            f"{', '.join(sorted(stages))}.",
        )
