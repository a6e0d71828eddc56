"""A site's run folder: its private state while the run goes on, and the model at the end."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from fedbeat.data.readers.files import DATA_FILE, LOOSE_FILE
from fedbeat.errors import require
from fedbeat.federation.job import Job
from fedbeat.federation.message import Tensors
from fedbeat.files import atomic_write, publish_log, write_json, write_log, write_text
from fedbeat.runs import checkpoints
from fedbeat.runs.client_state import PrivateState
from fedbeat.runs.history import History
from fedbeat.runs.run import FORMAT_VERSION, Run, read_stamped
from fedbeat.runs.sameness import RUN_FILES, require_unused
from fedbeat.settings import differences, with_absolute_paths

STAMP = {"format_version": FORMAT_VERSION}


class SiteFolder:
    """`token` is a random id, by which the coordinator knows the folder again."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.run = path, name, Run(path)
        identity = path / "site.json"
        if not identity.exists():
            taken = [each for each in ("data.json", "summary.json") if (path / each).exists()]
            require(not taken, f"{path} holds a run of another kind. Give a new --run_dir.")
            require_unused(path, [*RUN_FILES, "privacy/*.csv", "privacy/*.txt", "public-data.*"])
            write_json(identity, {**STAMP, "name": name, "token": uuid.uuid4().hex}, private=True)
        stored = read_stamped(identity, json.loads)
        require(
            stored["name"] == name or not self._has_state,
            f"{path} is the folder of site {stored['name']}. Give {name} its own --run_dir.",
        )
        self.token: str = stored["token"]
        for log in (path / "metrics.csv", *path.glob("privacy/clients/*/metrics.csv")):
            publish_log(log)

    @property
    def is_finished(self) -> bool:
        return (self.path / "summary.json").exists()

    def is_of(self, run_id: str) -> bool:
        return (self.path / "data.json").exists() and self.run.data["run_id"] == run_id

    def open(self, run_id: str, job: Job) -> None:
        """Private state of another run is never used, and never deleted."""
        if not (self.path / "data.json").exists():
            require_unused(self.path, [stage.name for stage in job.stages])
        if self.is_of(run_id):
            before, now = self.run.data["fingerprint"], job.population.fingerprint
            require(
                before["data.source"] == now["data.source"],
                "This site has other samples or labels than when the run began.",
            )
        if self._has_state:
            require(
                self.run.data["run_id"] == run_id or not self._has_counted_state(job),
                f"{self.path} holds the state of another run. Give a new --run_dir.",
            )
            for key in ("seed_everything", "method", "network"):
                changes = list(differences(self.run.config[key], job.config[key], key))
                require(not changes, f"{self.path} holds a run with other settings: {changes[:3]}")
        elif (given := self.path / "config.yaml").exists() and not (
            self.path / "data.json"
        ).exists():
            write_text(self.path / "config.given.yaml", given.read_text("utf-8"))
        facts = {**STAMP, "run_id": run_id, **job.facts(), "role": "site", "site": self.name}
        write_json(self.path / "data.json", facts)
        config = with_absolute_paths(job.config)
        write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False))

    def keep_public(self, name: str, content: Tensor) -> Path:
        """Store the coordinator's file of public data. Only its format is taken from its name."""
        format = DATA_FILE.fullmatch(str(name)) or LOOSE_FILE.fullmatch(str(name))
        require(format, f"The coordinator's public data, {name!r}, is of no known format.")
        path = self.path / f"public-data.{format[1].lower() if format else ''}"
        with atomic_write(path) as file:
            file.write(content.numpy().data)
        return path

    def keep_stage(
        self, stage: str, weights: Tensors, arguments: Any, details: Mapping[str, Any]
    ) -> None:
        parts = {"state_dict": weights, "hyper_parameters": arguments}
        module = {name: each for name, each in parts.items() if each}
        write_json(self.path / stage / "figures.json", {**details, **STAMP})
        checkpoints.save(self.path / stage / "final.ckpt", module)
        PrivateState.of(self.path, stage, self.name).seal()

    def finish(self, summary: Mapping[str, Any], rows: list[dict[str, Any]], job: Job) -> None:
        own = [stage.name for stage in job.stages if stage.name in summary["stages"]]
        stages = {name: summary["stages"][name] for name in own}
        write_log(self.path / "metrics.csv", History([r for r in rows if r["stage"] in own]).text)
        write_json(self.path / "summary.json", {**summary, **STAMP, "stages": stages})

    def has_state_in(self, stage: str) -> bool:
        return any((self.path / stage).glob("clients/*/*.ckpt"))

    @property
    def _has_state(self) -> bool:
        return any(self.path.glob("*/clients/*/**/*.ckpt"))

    def _has_counted_state(self, job: Job) -> bool:
        """A coordinator that was killed before it stored a round starts under a new id."""
        first = self.path / job.stages[0].name
        return any(
            not (first in path.parents and path.name.startswith(("round-1.", "round-2.")))
            for path in self.path.glob("*/clients/*/**/*.ckpt")
        )
