"""Which runs are still to do, and which of them can take stages over from another."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fedbeat.comparing.trial import Trial
from fedbeat.data.description.accounts import describe
from fedbeat.data.inputs.feature_cache import stored_encoder
from fedbeat.data.pipeline import load
from fedbeat.data.verdicts.history import History
from fedbeat.errors import UserError
from fedbeat.federation.job import Job, as_stored
from fedbeat.federation.private.coverage import as_covered
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.sameness import require_same_run
from fedbeat.seeding import derive
from fedbeat.settings import RESULT_OPTIONS, plain


@dataclass
class Schedule:
    """Hands out trials so that a stage which several share is computed by the first alone.

    Attributes:
        stages: For each trial, its stages' names by a key that is equal where the work is.
        waiting: The trials that have not started.
        running: Those that have, and have not ended.
    """

    stages: dict[Trial, dict[str, str]]
    waiting: list[Trial]
    running: set[Trial] = field(default_factory=set)

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Schedule":
        """Try every trial's data, options and folder, without training or writing anything."""
        stages, waiting = {}, []
        for trial, folder in _folders(trials):
            stages[trial] = _stage_keys(folder)
            if not all(map(folder.is_finished, stages[trial].values())):
                waiting.append(trial)
        return cls(stages, waiting)

    def take(self) -> tuple[Trial, Path | None] | None:
        """The next trial that no running one is doing work for, and a run to start it from."""
        busy = {
            key for other in self.running for key in self.stages[other].keys() - self._done(other)
        }
        for trial in self.waiting:
            if busy.isdisjoint(self.stages[trial]):
                self.waiting.remove(trial)
                self.running.add(trial)
                return trial, self._donor(trial)
        return None

    def _donor(self, trial: Trial) -> Path | None:
        keys = self.stages[trial].keys()
        kin = (other for other, own in self.stages.items() if not keys.isdisjoint(own))
        shared = {other: len(keys & self._done(other)) for other in kin}
        best = max(shared, key=shared.__getitem__)
        return best.path if shared[best] > shared[trial] else None

    def _done(self, trial: Trial) -> set[str]:
        stages = self.stages[trial].items()
        return {key for key, name in stages if (trial.path / name / "final.ckpt").exists()}


def _folders(trials: Sequence[Trial]) -> Iterator[tuple[Trial, RunFolder]]:
    """Each trial's checked folder. The data is loaded once for all trials that share it."""
    by_data = defaultdict(list)
    for trial in trials:
        with _named(trial):
            data = as_covered(trial.cell.data, trial.cell.trainer().privacy, {})
            # A run that has begun keeps the revision and the pooling of its encoder.
            encoder = data.encoder and stored_encoder(data.encoder, History.of(trial.path).run)
        by_data[trial.seed, json.dumps(plain([data, encoder]))].append((trial, data))
    for sharing in by_data.values():
        trial, data = sharing[0]
        with _named(trial):
            device = trial.cell.trainer().fabric.device
            population = load(data, trial.seed, device=device, history=History.of(trial.path))
            description = describe(population)
        for trial, data in sharing:
            with _named(trial):
                cell, recorded = trial.cell, trial.cell.trainer().recorded
                parts = cell.method, data, cell.network, trial.seed, recorded, population
                shared = None if recorded["privacy"] else description
                job = Job.prepare(*parts, shared and as_stored(shared, trial.path))
                folder = RunFolder(trial.path, job.config, job.facts(), job.stages)
                require_same_run(folder)
            yield trial, folder


@contextmanager
def _named(trial: Trial) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{trial}: {error}") from error


def _stage_keys(folder: RunFolder) -> dict[str, str]:
    config = folder.config
    ground = [config[key] for key in ("seed_everything", "network", "data")]
    ground += [config["trainer"][key] for key in RESULT_OPTIONS]
    if folder.data["description"]["releases"]:  # Each such run has a description of its own.
        ground.append(str(folder.path))
    keys: dict[str, str] = {}
    for name, stage in folder.stages.items():
        before = [keys[each] for each in folder.needs(stage)]
        work = [ground, before, stage.settings()]
        keys[name] = str(derive(json.dumps(work, sort_keys=True)))
    return {key: name for name, key in keys.items() if folder.stages[name].is_wanted}
