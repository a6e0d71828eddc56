"""Committing a run's rounds and stages to its folder."""

import json
import logging
import math
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from fedbeat.blueprint import Blueprint
from fedbeat.errors import require
from fedbeat.files import publish_log, write_json, write_log
from fedbeat.runs import checkpoints, coefficients
from fedbeat.runs.choices import inherit_choices
from fedbeat.runs.client_state import PrivateState
from fedbeat.runs.history import History
from fedbeat.runs.metrics import TRAFFIC, Metrics
from fedbeat.runs.migration import migrate_metrics
from fedbeat.runs.revisions import (
    Revision,
    may_get_more_rounds,
    restore_last_round,
    revisions_of,
    rewind_stage,
    write_config,
    write_revisions,
)
from fedbeat.runs.run import FORMAT_VERSION, Run
from fedbeat.runs.stored_stage import StoredStage
from fedbeat.runs.summary import summarize_run
from fedbeat.runs.writer import Writer
from fedbeat.settings import differences, paths_in, plain, with_absolute_paths

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """A stage after a round. `memory` is that of the trainer's steps."""

    round: int
    state: Any
    metrics: Metrics
    memory: dict[str, Any]


class RunFolder:
    """One run's files, for a given config, data and list of stages.

    A stage's round counts once `last.ckpt` holds it, and the stage once `final.ckpt` exists.
    Everything else is written before those or can be rebuilt from them.
    """

    def __init__(
        self,
        path: Path,
        config: Mapping[str, Any],
        data: Mapping[str, Any],
        stages: Sequence[StoredStage],
    ) -> None:
        self.path, self.config, self.data = path, config, data
        self.stages = {stage.name: stage for stage in stages}
        self.run, self.writer = Run(path), Writer()
        self._retired: list[str] = []
        self._settings: dict[str, dict[str, Any]] = {}
        require(len(self.stages) == len(stages), "The method has two stages of the same name.")

    def is_finished(self, stage: str) -> bool:
        return (self.path / stage / "final.ckpt").exists()

    def settings(self, stage: str) -> dict[str, Any]:
        """Return the settings that a stage has today. With many clients they are slow to list."""
        if stage not in self._settings:
            self._settings[stage] = self.stages[stage].settings()
        return self._settings[stage]

    def is_complete(self, stage: str | None = None) -> bool:
        """Return whether the stored run is finished, and has the named stage too if one is named.

        Its stages need not be those that the method has today.
        """
        if not (self.has_checkpoints and (self.path / "summary.json").exists()):
            return False
        summary = self.run.summary
        stages = [*summary["stages"], *([stage] if stage else [])]
        return summary["finished"] and all(map(self.is_finished, stages))

    def needs(self, stage: StoredStage) -> list[str]:
        """Return the stages that must finish first: by default all earlier ones but baselines."""
        if stage.needs is not None:
            return list(stage.needs)
        before = list(self.stages)[: list(self.stages).index(stage.name)]
        return [name for name in before if not self.stages[name].is_yardstick]

    def open(self, donor: Run | None, taken: Sequence[str], about: Mapping[str, Any]) -> None:
        """Record the config, copy the stages that are taken over, and drop uncounted rounds.

        `about` goes into the summary. Without `labels` in it, a resumed run keeps its own.
        """
        has_data = (self.path / "data.json").exists()
        resumed = has_data and self.has_checkpoints
        rows = self.run.metrics if resumed else []
        self.id = self.run.data["run_id"] if resumed else uuid.uuid4().hex[:12]
        labels = about["labels"] or (self.run.summary["labels"] if resumed else {})
        self.about = {**about, "labels": dict(labels)}
        stamp = {"format_version": FORMAT_VERSION, "run_id": self.id}
        write_json(self.path / "data.json", {**stamp, **self.data})
        if not has_data and (self.path / "config.yaml").exists():
            shutil.copy(self.path / "config.yaml", self.path / "config.given.yaml")
        write_config(self.path, self.config)
        if "init_from" in self.config:
            inherit_choices(self.run, Run(self.config["init_from"]))
        if donor is not None:
            inherit_choices(self.run, donor)
        to_copy = [name for name in taken if donor and self._lacks(name, donor)]
        committed: dict[str, float] = {
            name: self._committed_rounds(name) for name in self.stages if name not in to_copy
        }
        if resumed:
            self._retire_stages()
            committed |= dict.fromkeys(self._retired, math.inf)
        rows = [row for row in rows if row["round"] <= committed.get(row["stage"], 0)]
        if donor is not None:
            rows += [row for row in donor.metrics if row["stage"] in to_copy]
        self.history = History(rows)
        write_log(self.path / "metrics.csv", self.history.text)
        self._finalize_stages()
        for name in to_copy:
            assert donor is not None
            self._copy_stage(donor, name)
        self._finalize_stages()

    def progress(self, stage: StoredStage, device: Any) -> Progress | None:
        """Return an unfinished stage after its last counted round, or None if it must start."""
        path = self.path / stage.name / "last.ckpt"
        if not path.exists():
            return None
        saved = checkpoints.load(path, device)
        if saved["state"] is None:
            return None
        figures = migrate_metrics(saved["figures"], saved, len(self.data["description"]["classes"]))
        state, metrics = stage.state_type(**saved["state"]), Metrics(**figures)
        return Progress(saved["round"], state, metrics, saved["steps"])

    def result(self, stage: str, device: Any) -> Any:
        """Return a finished stage's state, or None if it is of a form that no stage has today."""
        state = checkpoints.load(self.path / stage / "final.ckpt", device)["state"]
        return None if state is None else self.stages[stage].state_type(**state)

    def left_before(self, stage: str, key: str) -> dict[str, Any]:
        """Return an entry of the `final.ckpt` of the last finished stage before this one."""
        names = list(self.stages)
        finished = list(filter(self.is_finished, names[: names.index(stage)]))
        if not finished:
            return {}
        return checkpoints.load(self.path / finished[-1] / "final.ckpt").get(key, {})

    def commit_round(self, row: Mapping[str, Any], progress: Progress) -> None:
        """Hand the round to the writer. The round before it is on disk when this returns."""
        self.writer.wait()  # First, so that two snapshots are never in memory at once.
        self.history.append(row)
        table = self.history.text
        content = {"round": progress.round, "figures": vars(progress.metrics)}
        content["settings"] = json.dumps(self.settings(row["stage"]))
        content |= checkpoints.snapshot({"state": vars(progress.state), "steps": progress.memory})

        def write() -> None:
            write_log(self.path / "metrics.csv", table)
            checkpoints.save(self.path / row["stage"] / "last.ckpt", content)

        self.writer.start(write)

    def commit_stage(
        self, stage: StoredStage, state: Any, module: Mapping[str, Any], metrics: Metrics
    ) -> None:
        """Write a stage's `figures.json`, and then the `final.ckpt` that marks it as finished.

        `metrics` are the last round's, with what was measured since. Their bytes are those sent
        since.
        """
        self.writer.wait()
        totals = {name: self.history.total(stage.name, name) for name in ("seconds", *TRAFFIC)}
        num_rounds = sum(row["stage"] == stage.name for row in self.history.rows)
        stage_totals = Metrics({"rounds": num_rounds, **totals}).with_traffic_of(metrics)
        details = {
            "format_version": FORMAT_VERSION,
            "settings": self.settings(stage.name),
            "hands_over": stage.hands_over,
            **asdict(metrics.merge(stage_totals)),
        }
        content = dict(module)
        if coefficients.KEY in content:
            details[coefficients.KEY] = content.pop(coefficients.KEY)
        write_json(self.path / stage.name / "figures.json", details)
        if arguments := content.get("hyper_parameters"):
            blueprints = {
                name: plain(value)
                for name, value in arguments.items()
                if isinstance(value, Blueprint)
            }
            content["hyper_parameters"] = {**arguments, **blueprints}
        checkpoints.save(self.path / stage.name / "final.ckpt", {**content, "state": vars(state)})
        self._finalize_stages()

    def record_moved_data(self) -> None:
        """Write the data's new paths into a finished run's config, if the same data has moved."""
        stored = with_absolute_paths(self.run.config)
        options = with_absolute_paths(self.config["data"])
        has_moved = paths_in(stored["data"]) != paths_in(options)
        if has_moved and self.run.data["fingerprint"] == self.data["fingerprint"]:
            write_config(self.path, {**stored, "data": options})

    def publish_logs(self) -> None:
        """Put in place the rows that had to wait because a spreadsheet had locked their file."""
        for path in (self.path / "metrics.csv", *self.path.glob("privacy/clients/*/metrics.csv")):
            publish_log(path)

    def _retire_stages(self) -> None:
        """Keep the finished stages that the method no longer has, and say what starts again."""
        finished = self.run.finished if (self.path / "summary.json").exists() else []
        self._retired = [name for name in finished if name not in self.stages]
        begun = {path.parent.name for path in self.path.glob("*/*.ckpt")}
        obsolete = sorted(name for name in begun - self.stages.keys() if name[0] != ".")
        if obsolete and next(iter(self.stages)) not in begun:
            log.warning(
                "%s began with stages that the method no longer has: %s. Their files are kept, "
                "and their work starts again in the stages %s.",
                self.path, ", ".join(obsolete), ", ".join(self.stages),
            )  # fmt: skip

    def _finalize_stages(self) -> None:
        """Remove what finished stages no longer need, and write `summary.json`."""
        self.publish_logs()
        finished = [*self._retired, *filter(self.is_finished, self.stages)]
        details = {name: self.run.details(name) for name in finished}
        has_epsilon = bool(self.data["description"]["releases"])
        for name, figures in details.items():
            coefficients.write_coefficients(self.path, figures)
            may_go_on = may_get_more_rounds(figures["settings"], has_epsilon)
            if not may_go_on:
                (self.path / name / "last.ckpt").unlink(missing_ok=True)
            for client in (self.path / name).glob("clients/*"):
                PrivateState(client).seal(figures["overall"]["rounds"] if may_go_on else None)
        rounds = self.history.rows
        summary = summarize_run(self.config, self.data, self.about, self.stages, details, rounds)
        write_json(self.path / "summary.json", summary)

    @property
    def has_checkpoints(self) -> bool:
        return any(self.path.glob("*/*.ckpt"))

    def _committed_rounds(self, name: str) -> int:
        """Return the last round that counts. If none does, delete what the clients stored."""
        if self.is_finished(name):
            return self.stages[name].rounds
        if progress := self.progress(self.stages[name], None):
            return progress.round
        # Whatever clients stored belongs to a round that never counted, perhaps of other settings.
        shutil.rmtree(self.path / name / "clients", ignore_errors=True)
        return 0

    def _lacks(self, stage: str, donor: Run) -> bool:
        """Return whether to copy a stage. A copy that has got more rounds is not replaced."""
        has_gone_on = (self.path / stage / "last.ckpt").exists() and self._changes(stage, donor)
        return not (self.is_finished(stage) or has_gone_on)

    def _changes(self, stage: str, donor: Run) -> list[str]:
        return list(differences(donor.details(stage)["settings"], self.settings(stage), stage))

    def _copy_stage(self, donor: Run, stage: str) -> None:
        """Copy a donor's stage. If it is to have more rounds here, the copy is unfinished."""
        target, partial = self.path / stage, self.path / f".{stage}.partial"
        for leftover in (partial, target):
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.copytree(donor.path / stage, partial)
        if self._changes(stage, donor):
            details = donor.details(stage)
            played = details["overall"]["rounds"]
            restore_last_round(partial, details)
            rewind_stage(partial, played)
            changes = list(differences(donor.config["method"], self.config["method"], "method"))
            revision = Revision(changes, {stage: played}, is_applied=True)
            write_revisions(self.path, [*revisions_of(self.path), revision])
        partial.rename(target)


def verify(stage_folder: Path) -> None:
    """Refuse a stage whose checkpoints do not match their checksums."""
    for path in stage_folder.rglob("*.ckpt"):
        checkpoints.verify(path)
