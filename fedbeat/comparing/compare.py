"""Every method in every setting with every seed, from one call."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

from fedbeat.blueprint import Buildable
from fedbeat.comparing.outputs import make_room, write_outputs
from fedbeat.comparing.pool import run_all
from fedbeat.comparing.schedule import Schedule
from fedbeat.comparing.trial import Cell, Trial
from fedbeat.data.options import FederatedData
from fedbeat.errors import require, require_at_least
from fedbeat.federation.stage import Method
from fedbeat.federation.tracking.weights_and_biases import log_comparison
from fedbeat.federation.trainer import FederatedTrainer
from fedbeat.files import slug
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.scores import Entry
from fedbeat.runs.lock import locked
from fedbeat.settings import differences, plain

log = logging.getLogger(__name__)

MOST_RUNS = 100_000
# How a method prepares its inputs is its own affair. Which samples and labels it gets is not.
OWN_DATA_OPTIONS = ("augment", "text")


def compare(
    methods: Mapping[str, Method] | Sequence[Method],
    settings: Mapping[str, FederatedData] | FederatedData,
    network: Buildable | None = None,
    *,
    run_dir: str | Path,
    seeds: Iterable[int] = (1, 2, 3),
    figures: Sequence[str] = (),
    trainer: Callable[[], FederatedTrainer] = FederatedTrainer,
    workers: int | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Run each method on each setting with each seed. The same call again resumes.

    Args:
        methods: By the names that the table shows, or in a list, to go by their classes' names.
        settings: The data of each setting by name, or of the only one.
        network: As for `FederatedTrainer.fit`.
        run_dir: The folder for all runs and tables.
        seeds: Within a seed, all methods get the same clients, labels and first weights.
        figures: What to tabulate: keys of `summary.json`, or `<stage>/<figure>`. By default the
            test accuracy, or without test data the agreement with held-out labels.
        trainer: Makes each run's trainer, as `functools.partial(FederatedTrainer, logger=True)`.
        workers: How many runs train at once. By default one per GPU, or else per core.
        overwrite: Replace tables and plots that you have edited, or files of the same names.
    """
    if not isinstance(methods, Mapping):
        names = [type(method).__name__ for method in methods]
        require(len(set(names)) == len(names), "Give methods of one class a name each, in a dict.")
        methods = dict(zip(names, methods, strict=True))
    cells = {
        (name, setting): Cell(method, data, network, trainer)
        for setting, data in (settings if isinstance(settings, Mapping) else {"": settings}).items()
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
    trials = _trials(cells, seeds, path)
    _require_same_data(cells)
    trainers = [cell.trainer() for cell in cells.values()]
    require(
        all(trainer.devices.asked in (None, 1) for trainer in trainers),
        "In a comparison each run gets one device. Leave out trainer.devices, and set workers.",
    )
    make_room(path, overwrite)
    schedule = Schedule.of(trials)
    _require_known_stages(
        figures, {name for own in schedule.stages.values() for name in own.values()}
    )
    entries = {trial: _entry(trial) for trial in trials}
    done = len(trials) - len(schedule.waiting)
    log.info("%d runs, of which %d are finished already.", len(trials), done)
    with locked(path):
        comparison = Comparison(path.absolute().name, list(entries.values()), figures, path)
        comparison.save()
        on_gpus = any(trainer.fabric.device.type == "cuda" for trainer in trainers)
        for number, (trial, outcome) in enumerate(run_all(schedule, workers, on_gpus), done + 1):
            entries[trial].error = outcome.error
            comparison.save()
            level = logging.ERROR if outcome.error else logging.INFO
            log.log(
                level, "%d/%d %s: %s", number, len(trials), trial, entries[trial].result(figures)
            )
            for warning in dict.fromkeys(outcome.warnings):
                log.warning("%s: %s", trial, warning)
        write_outputs(comparison, path, overwrite)
    if logger := next((g for g in trainers[0].loggers if isinstance(g, WandbLogger)), None):
        log_comparison(logger, comparison)
    return comparison


def _trials(cells: Mapping[tuple[str, str], Cell], seeds: Sequence[int], path: Path) -> list[Trial]:
    require(cells and seeds, "A comparison needs at least one method, one setting and one seed.")
    require(len(set(seeds)) == len(seeds), f"A seed is listed twice: {list(seeds)}.")
    require(len(cells) * len(seeds) <= MOST_RUNS, f"A comparison has {MOST_RUNS:,} runs at most.")
    for names in zip(*cells, strict=True):
        folders: dict[str, str] = {}
        for name in names:
            other = folders.setdefault(slug(name), name)
            require(other == name, f"The names '{other}' and '{name}' are too alike for folders.")
    group = path.absolute().name
    earlier = list(islice((each.parents[1] for each in path.glob("**/seed-*/*/*.ckpt")), 1))
    return [
        Trial(
            replace(cell, data=cell.data.as_begun_in(*earlier)),
            seed,
            path / slug(setting) / slug(method) / f"seed-{seed}",
            {"group": group, "method": method, "setting": setting},
        )
        for seed in seeds
        for (method, setting), cell in cells.items()
    ]


def _entry(trial: Trial) -> Entry:
    method, setting = trial.labels["method"], trial.labels["setting"]
    return Entry(method, setting, trial.seed, trial.path, trial.cell.method.is_bound)


def _require_same_data(cells: Mapping[tuple[str, str], Cell]) -> None:
    first: dict[str, tuple[str, dict[str, object]]] = {}
    for (method, setting), cell in cells.items():
        data = {key: each for key, each in plain(cell.data).items() if key not in OWN_DATA_OPTIONS}
        other, theirs = first.setdefault(setting, (method, data))
        change = next(differences(theirs, data, "data"), "a path differs")
        require(
            data == theirs,
            f"{other} and {method} would not see the same data ({change}). Move that option to "
            "the settings.",
        )


def _require_known_stages(figures: Sequence[str], stages: set[str]) -> None:
    for figure in figures:
        stage, slash, _ = figure.partition("/")
        require(
            not slash or stage in stages,
            f"The figure {figure} names a stage that no method runs. They run: "
            f"{', '.join(sorted(stages))}.",
        )
