"""Writing a run folder. `fedbeat.results.run` reads one."""

import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fedbeat import checkpoints
from fedbeat.errors import UserError, require
from fedbeat.federation.client.private import PrivateState
from fedbeat.federation.metrics import Figures
from fedbeat.federation.stage import Stage
from fedbeat.federation.storage.history import TRAFFIC, History
from fedbeat.federation.storage.writer import Writer
from fedbeat.files import write_json, write_text
from fedbeat.results.run import FORMAT_VERSION, Run
from fedbeat.settings import RESULT_OPTIONS, differences, with_absolute_paths

LOCK = ".lock"
RESULTS = ("data.json", "metrics.csv", "summary.json")
DIFFERENCES_SHOWN = 8


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the folder against other processes. The lock ends with this one, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        held = FileLock(path / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another process is writing the run {path}.") from error
    except OSError as error:
        raise UserError(f"Cannot use {path} as a run folder: {error.strerror}.") from error
    with held:
        yield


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
        stages: Sequence[Stage[Any]],
    ) -> None:
        self.path, self.config, self.data = path, config, data
        self.stages = {stage.name: stage for stage in stages}
        self.run, self.writer = Run(path), Writer()
        require(len(self.stages) == len(stages), "The method has two stages of the same name.")

    def is_finished(self, stage: str) -> bool:
        return (self.path / stage / "final.ckpt").exists()

    def needs(self, stage: Stage[Any]) -> list[str]:
        if stage.needs is not None:
            return list(stage.needs)
        before = list(self.stages)[: list(self.stages).index(stage.name)]
        return [name for name in before if not self.stages[name].is_yardstick]

    def check(self) -> None:
        """Refuse a folder that holds another run, or a damaged one. Nothing is written."""
        ours = (self.path / "data.json").exists() and "run_id" in self.run.data
        require(
            ours or not any((self.path / name).exists() for name in (*RESULTS, *self.stages)),
            f"{self.path} is not a fedbeat run, and holds files that a run would replace. Give "
            "a new --run_dir.",
        )
        require(not (self.path / "site.json").exists(), f"{self.path} is a site's folder.")
        if not (ours and self._has_checkpoints()):
            return  # No round has counted yet, so there is nothing to contradict.
        changes = [
            *self._option_changes(self.run, ("seed_everything", "method", "network", "data"))
        ]
        _refuse(
            changes or list(self._data_changes(self.run)),
            f"{self.path} holds a run with other settings",
            "Undo the change, or give a new --run_dir. "
            f"With --from_run {self.path}, it keeps the stages that the change leaves alone.",
        )
        self.verify()

    def verify(self) -> None:
        for name in self.stages:
            _verify(self.path / name)

    def reusable(self, donor: Run, before: str | None) -> list[str]:
        """The stages to take over: those that the donor finished with the same settings.

        With `before`, those that this stage needs, and it is an error if they differ.
        """
        hint = f"Use the settings in {donor.path / 'config.yaml'}, or leave out --from_run."
        changes = list(self._option_changes(donor, ("seed_everything", "network", "data")))
        _refuse(changes or list(self._data_changes(donor)), f"{donor.path} differs", hint)
        needed = self._all_needs(self.stages[before]) if before else list(self.stages)
        taken: list[str] = []
        for stage in (self.stages[name] for name in self.stages if name in needed):
            if stage.name in donor.finished and set(self.needs(stage)) <= set(taken):
                stored = donor.details(stage.name)["settings"]
                changes = list(differences(stored, stage.settings(), stage.name))
                if before or not taken:
                    _refuse(changes, f"{donor.path} ran {stage.name} with other settings", hint)
                if not changes:
                    _verify(donor.path / stage.name)
                    taken.append(stage.name)
        require(taken or not needed, f"{donor.path} has finished no stage that this run can use.")
        return taken

    def open(self, donor: Run | None, taken: Sequence[str], about: Mapping[str, Any]) -> None:
        """Record the config, copy the stages that are taken over, and drop uncounted rounds.

        `about` goes into the summary. Without `labels` in it, a resumed run keeps its own.
        """
        known = (self.path / "data.json").exists()
        resumed = known and self._has_checkpoints()
        rows = self.run.metrics if resumed else []
        self.id = self.run.data["run_id"] if resumed else uuid.uuid4().hex[:12]
        labels = about["labels"] or (self.run.summary["labels"] if resumed else {})
        self.about = {**about, "labels": dict(labels)}
        stamp = {"format_version": FORMAT_VERSION, "run_id": self.id}
        write_json(self.path / "data.json", {**stamp, **self.data})
        if not known and (self.path / "config.yaml").exists():
            shutil.copy(self.path / "config.yaml", self.path / "config.given.yaml")
        config = yaml.safe_dump(with_absolute_paths(dict(self.config)), sort_keys=False)
        write_text(self.path / "config.yaml", config)
        copies = [name for name in taken if not self.is_finished(name)]
        counted = {name: self._rounds_counted(name) for name in self.stages if name not in copies}
        rows = [row for row in rows if row["round"] <= counted.get(row["stage"], 0)]
        if donor is not None:
            rows += [row for row in donor.metrics if row["stage"] in copies]
        self.history = History(rows)
        write_text(self.path / "metrics.csv", self.history.text)
        self._tidy()
        for name in copies:
            assert donor is not None
            self._copy(donor.path / name, self.path / name)
        self._tidy()

    def progress(self, stage: Stage[Any], device: Any) -> tuple[int, Any, Figures] | None:
        """The last counted round of an unfinished stage, its state and its figures."""
        path = self.path / stage.name / "last.ckpt"
        if not path.exists():
            return None
        saved = checkpoints.load(path, device)
        return saved["round"], stage.state_type(**saved["state"]), Figures(**saved["figures"])

    def result(self, stage: str, device: Any) -> Any:
        saved = checkpoints.load(self.path / stage / "final.ckpt", device)
        return self.stages[stage].state_type(**saved["state"])

    def commit_round(self, row: Mapping[str, Any], state: Any, figures: Figures) -> None:
        """Hand the round to the writer. The round before it is on disk when this returns."""
        self.writer.wait()  # First, so that two snapshots are never in memory at once.
        self.history.append(row)
        metrics, state = self.history.text, checkpoints.snapshot(vars(state))
        content = {"round": row["round"], "state": state, "figures": vars(figures)}

        def write() -> None:
            write_text(self.path / "metrics.csv", metrics)
            checkpoints.save(self.path / row["stage"] / "last.ckpt", content)

        self.writer.start(write)

    def commit_stage(
        self, stage: Stage[Any], state: Any, module: Mapping[str, Any], figures: Figures
    ) -> None:
        """`figures` are those of the last round, but for what was measured after it."""
        self.writer.wait()
        totals = {name: self.history.total(stage.name, name) for name in ("seconds", *TRAFFIC)}
        details = {
            "format_version": FORMAT_VERSION,
            "settings": stage.settings(),
            "hands_over": stage.hands_over,
            **asdict(figures.updated(Figures({"rounds": stage.rounds, **totals}))),
        }
        write_json(self.path / stage.name / "figures.json", details)
        checkpoints.save(self.path / stage.name / "final.ckpt", {**module, "state": vars(state)})
        self._tidy()

    def _tidy(self) -> None:
        """Bring the rest of the folder in line with the finished stages."""
        finished = [name for name in self.stages if self.is_finished(name)]
        stages: dict[str, dict[str, Any]] = {}
        accuracy = None
        for name in finished:
            (self.path / name / "last.ckpt").unlink(missing_ok=True)
            for client in (self.path / name).glob("clients/*"):
                PrivateState(client).seal()
            details = self.run.details(name)
            stages[name] = {"test_accuracy": None, **details["overall"]}
            stages[name]["clients"] = details["clients"]
            if not self.stages[name].is_yardstick:
                accuracy = details["overall"].get("test_accuracy", accuracy)
        summary = {
            "format_version": FORMAT_VERSION,
            "method": self.config["method"]["class_path"].rpartition(".")[2],
            "seed": self.config["seed_everything"],
            **self.about,
            "yardsticks": [name for name, stage in self.stages.items() if stage.is_yardstick],
            "finished": all(name in finished for name, s in self.stages.items() if s.is_wanted),
            "seconds": sum(stage["seconds"] for stage in stages.values()),
            "test_accuracy": accuracy,
            "noise_rate": self.data["noise_rate"],
            "stages": stages,
        }
        write_json(self.path / "summary.json", summary)

    def _has_checkpoints(self) -> bool:
        return any(self.path.glob("*/*.ckpt"))

    def _rounds_counted(self, name: str) -> int:
        if self.is_finished(name):
            return self.stages[name].rounds
        if progress := self.progress(self.stages[name], None):
            return progress[0]
        # Whatever clients stored belongs to a round that never counted, perhaps of other settings.
        shutil.rmtree(self.path / name / "clients", ignore_errors=True)
        return 0

    def _all_needs(self, stage: Stage[Any]) -> list[str]:
        direct = self.needs(stage)
        return [*direct, *(far for name in direct for far in self._all_needs(self.stages[name]))]

    def _option_changes(self, other: Run, keys: Sequence[str]) -> Iterator[str]:
        for key in keys:
            yield from differences(other.config.get(key), self.config[key], key)
        for key in RESULT_OPTIONS:
            before, now = (config["trainer"].get(key) for config in (other.config, self.config))
            yield from differences(before, now, f"trainer.{key}")

    def _data_changes(self, other: Run) -> Iterator[str]:
        for key, digest in self.data["fingerprint"].items():
            if other.data["fingerprint"].get(key) != digest:
                yield f"{key}: its samples or labels are not the same"

    @staticmethod
    def _copy(source: Path, target: Path) -> None:
        partial = target.with_name(f".{target.name}.partial")
        for leftover in (partial, target):
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.copytree(source, partial)
        partial.rename(target)


def _verify(stage_folder: Path) -> None:
    for path in stage_folder.rglob("*.ckpt"):
        checkpoints.verify(path)


def _refuse(changes: Sequence[str], finding: str, remedy: str) -> None:
    listed = "".join(f"\n  {change}" for change in changes[:DIFFERENCES_SHOWN])
    require(not changes, f"{finding}:{listed}\n{remedy}")
