"""Decide which runs are still to do, and which can copy finished stages from another run."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedbeat.comparing.trial import Trial
from fedbeat.data.description.exchange import describe
from fedbeat.data.inputs.feature_cache import stored_encoder
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.rules import ReadingRules
from fedbeat.data.verdicts.history import History
from fedbeat.errors import UserError
from fedbeat.federation.job import Job, with_settled_options, with_stored_schema
from fedbeat.federation.private.coverage import restrict_for_privacy
from fedbeat.federation.trainer import StageTrainer
from fedbeat.runs.compatibility import require_same_run
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.run import Run
from fedbeat.seeding import derive_seed
from fedbeat.settings import RESULT_OPTIONS, plain


@dataclass
class Schedule:
    """Hands out trials in an order such that a stage which several trials share is trained once.

    Attributes:
        stages: For each trial, the names of its stages by key. Equal keys mean equal work.
        waiting: The trials that have not started.
        running: The trials that have started and not ended.
    """

    stages: dict[Trial, dict[str, str]]
    waiting: list[Trial]
    running: set[Trial] = field(default_factory=set)

    @classmethod
    def of(cls, trainers: Mapping[Trial, StageTrainer]) -> "Schedule":
        """Check every trial's data, options and folder, without training or writing anything.

        Args:
            trainers: All trials, each with a trainer from which to read its options.
        """
        stages, waiting = {}, []
        for trial, folder in _check_folders(trainers):
            stages[trial] = _stage_keys(folder)
            if not (folder.is_complete() or all(map(folder.is_finished, stages[trial].values()))):
                waiting.append(trial)
        return cls(stages, waiting)

    def start_next(self) -> tuple[Trial, Path | None] | None:
        """Mark the next trial as running, and return it with a run to copy stages from, if any.

        Return None if every waiting trial needs a stage that a running trial has yet to finish.
        """
        in_progress = set()
        for trial in self.running:
            in_progress |= self.stages[trial].keys() - self._finished_keys(trial)
        for trial in self.waiting:
            if in_progress.isdisjoint(self.stages[trial]):
                self.waiting.remove(trial)
                self.running.add(trial)
                return trial, self._find_run_to_copy(trial)
        return None

    def _find_run_to_copy(self, trial: Trial) -> Path | None:
        """Return the run that has finished most of the trial's stages, unless that is its own."""
        keys = self.stages[trial].keys()
        num_finished = {
            other: len(keys & self._finished_keys(other))
            for other, other_keys in self.stages.items()
            if not keys.isdisjoint(other_keys)
        }
        best = max(num_finished, key=num_finished.__getitem__)
        return best.path if num_finished[best] > num_finished[trial] else None

    def _finished_keys(self, trial: Trial) -> set[str]:
        run = Run(trial.path)
        return {key for key, name in self.stages[trial].items() if run.checkpoint(name).exists()}


class _Prepared(NamedTuple):
    """A trial with its trainer, and its data options as that trainer's privacy changes them."""

    trial: Trial
    trainer: StageTrainer
    data: FederatedData


def _check_folders(trainers: Mapping[Trial, StageTrainer]) -> Iterator[tuple[Trial, RunFolder]]:
    """Yield each trial's folder, and raise if the folder holds a run with other options or data."""
    for group in _group_by_data(trainers):
        trial, trainer, data = group[0]
        with _name_errors(trial):
            device = trainer.fabric.device
            population = load(data, trial.seed, device=device, history=History.of(trial.path))
            description = describe(population)
        for trial, trainer, data in group:
            with _name_errors(trial):
                method = with_settled_options(trial.cell.method, trial.path)
                network = trial.cell.network
                options = trainer.recorded
                # A private run makes its own description of the data.
                known = None if options["privacy"] else with_stored_schema(description, trial.path)
                job = Job.prepare(method, data, network, trial.seed, options, population, known)
                folder = RunFolder(trial.path, job.config, job.facts(), job.stages)
                require_same_run(folder)
            yield trial, folder


def _group_by_data(trainers: Mapping[Trial, StageTrainer]) -> list[list[_Prepared]]:
    """Group the trials that read the same data with the same seed, so that it is loaded once."""
    groups = defaultdict(list)
    for trial, trainer in trainers.items():
        with _name_errors(trial):
            data = trial.cell.method.data_options(trial.cell.data)
            data = restrict_for_privacy(data, trainer.privacy, {})
            # A run that has begun keeps its rules for reading, and its encoder's revision.
            history = History.of(trial.path)
            encoder = data.encoder and stored_encoder(data.encoder, history.run)
            rules = ReadingRules.of(data, history.schema.rules if history.schema else None)
        # A config has only the class of a DataFrame or a Dataset, which does not tell two apart.
        places = data.source, data.test, data.public
        objects = [id(place) for place in places if not isinstance(place, str | Path | None)]
        key = trial.seed, json.dumps(plain([data, encoder, rules, objects]))
        groups[key].append(_Prepared(trial, trainer, data))
    return list(groups.values())


@contextmanager
def _name_errors(trial: Trial) -> Iterator[None]:
    """Put the trial's name before the message of any `UserError` in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{trial}: {error}") from error


def _stage_keys(folder: RunFolder) -> dict[str, str]:
    """Return the names of the stages to train, by a hash of all that their results depend on."""
    config = folder.config
    run_options = [config[key] for key in ("seed_everything", "network", "data")]
    run_options.append(folder.data["fingerprint"])
    run_options += [config["trainer"][key] for key in RESULT_OPTIONS]
    if folder.data["description"]["releases"]:  # A run with ε describes its data with fresh noise.
        run_options.append(str(folder.path))
    keys: dict[str, str] = {}
    for name, stage in folder.stages.items():
        predecessors = [keys[predecessor] for predecessor in folder.needs(stage)]
        inputs = [run_options, predecessors, stage.settings()]
        keys[name] = str(derive_seed(json.dumps(inputs, sort_keys=True)))
    return {key: name for name, key in keys.items() if folder.stages[name].is_wanted}
