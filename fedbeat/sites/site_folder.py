"""A site's run folder: its private state while the run goes on, and the model at the end."""

import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbeat.data.readers.files import DATA_FILE, LOOSE_FILE
from fedbeat.errors import UserError, require
from fedbeat.federation.job import Job
from fedbeat.files import atomic_write, publish_log, write_json, write_log, write_text
from fedbeat.runs import checkpoints
from fedbeat.runs.client_state import PrivateState
from fedbeat.runs.coefficients import write_coefficients
from fedbeat.runs.compatibility import RUN_FILES, require_unused
from fedbeat.runs.history import History
from fedbeat.runs.revisions import Revision, apply_revisions, revisions_of, write_config
from fedbeat.runs.run import FORMAT_VERSION, Run, read_stamped
from fedbeat.settings import changed_option, differences

VERSION_STAMP = {"format_version": FORMAT_VERSION}
COHORT_FILE = "privacy/cohort.json"


class SiteFolder:
    """Creates or reopens the folder. The coordinator recognises it by `token`, a random id."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.run = Run(path)
        identity = path / "site.json"
        if not identity.exists():
            has_run = (path / "data.json").exists() or self.is_finished
            require(not has_run, f"{path} holds a run of another kind. Give a new --run_dir.")
            require_unused(path, [*RUN_FILES, "privacy/*.csv", "privacy/*.txt", "public-data.*"])
            write_json(
                identity, {**VERSION_STAMP, "name": name, "token": uuid.uuid4().hex}, private=True
            )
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
        return (self.path / "summary.json").exists() and self.run.summary["finished"]

    @property
    def description(self) -> Mapping[str, Any]:
        """The stored description of the run's data, which is empty until the run has begun."""
        return self.run.data["description"] if (self.path / "data.json").exists() else {}

    @property
    def cohort(self) -> set[str] | None:
        """The sites with which this folder has taken part in secure sums, if it has."""
        if (self.path / COHORT_FILE).exists():
            return set(read_stamped(self.path / COHORT_FILE, json.loads)["sites"])
        has_begun = self.description and (self.path / "config.yaml").exists()
        if has_begun and (self.run.config["trainer"]["privacy"] or {}).get("secure"):
            return set(self.description["sizes"])
        return None

    def keep_cohort(self, sites: Sequence[str]) -> None:
        if not (self.path / COHORT_FILE).exists():
            write_json(self.path / COHORT_FILE, {**VERSION_STAMP, "sites": sites}, private=True)

    def belongs_to(self, run_id: str) -> bool:
        return (self.path / "data.json").exists() and self.run.data["run_id"] == run_id

    def open(self, run_id: str, job: Job, revisions: Sequence[Mapping[str, Any]] = ()) -> None:
        """Write the run's config and facts. Another run's private state is refused, not deleted.

        Args:
            revisions: The fields of each `Revision` that the coordinator has made to the run.
        """
        is_new = not (self.path / "data.json").exists()
        config_path = self.path / "config.yaml"
        if is_new:
            require_unused(self.path, [stage.name for stage in job.stages])
        if self.belongs_to(run_id):
            before, now = self.run.data["fingerprint"], job.population.fingerprint
            require(
                before["data.source"] == now["data.source"],
                "This site has other samples or labels than when the run began.",
            )
        require(
            self.belongs_to(run_id) or not (self.is_finished or self._has_later_state(job)),
            f"{self.path} holds the state of another run. Give a new --run_dir.",
        )
        require(
            not (revisions and job.description.has_epsilon),
            "A run under ε cannot change its options.",
        )
        revised = {changed_option(line) for revision in revisions for line in revision["changes"]}
        if self._has_state:
            for key in ("seed_everything", "method", "network"):
                changes = [
                    change
                    for change in differences(self.run.config[key], job.config[key], key)
                    if not (key == "method" and changed_option(change) in revised)
                ]
                require(not changes, f"{self.path} holds a run with other settings: {changes[:3]}")
        elif is_new and config_path.exists():  # The user put that file there.
            write_text(self.path / "config.given.yaml", config_path.read_text("utf-8"))
        self._follow_revisions(revisions, job)
        facts = {
            **VERSION_STAMP,
            "run_id": run_id,
            **job.facts(),
            "role": "site",
            "site": self.name,
        }
        write_json(self.path / "data.json", facts)
        write_config(self.path, job.config)

    def _follow_revisions(self, revisions: Sequence[Mapping[str, Any]], job: Job) -> None:
        """Rewind this site's stages as the coordinator has its own. Each revision applies once."""
        names, new = [stage.name for stage in job.stages], []
        for revision in revisions[len(revisions_of(self.path)) :]:
            stated = revision["kept_rounds"]  # Only the names of real stages may become paths.
            kept_rounds = {name: int(stated[name]) for name in names if name in stated}
            new.append(Revision(list(map(str, revision["changes"])), kept_rounds))
        apply_revisions(self.path, *new)

    def save_public_data(self, name: str, content: Tensor) -> Path:
        """Store the coordinator's file of public data. Only its format is taken from its name."""
        match = DATA_FILE.fullmatch(str(name)) or LOOSE_FILE.fullmatch(str(name))
        if match is None:
            raise UserError(f"The coordinator's public data, {name!r}, is of no known format.")
        path = self.path / f"public-data.{match[1].lower()}"
        with atomic_write(path) as file:
            file.write(content.numpy().data)
        return path

    def save_stage(
        self,
        stage: str,
        parts: Mapping[str, Any],
        details: Mapping[str, Any],
        last_round: int | None,
    ) -> None:
        """Store a finished stage's checkpoint. `last_round` is as for `PrivateState.seal`."""
        checkpoint = {key: part for key, part in parts.items() if part}
        if "target" in checkpoint:  # A calibration is read as weights too, even if it has none.
            checkpoint.setdefault("state_dict", {})
        write_json(self.path / stage / "figures.json", {**details, **VERSION_STAMP})
        write_coefficients(self.path, details)
        checkpoints.save(self.path / stage / "final.ckpt", checkpoint)
        PrivateState.of(self.path, stage, self.name).seal(last_round)

    def finish(self, summary: Mapping[str, Any], rows: list[dict[str, Any]], job: Job) -> None:
        """Write the metrics of this site's stages, and last the summary, which marks the end."""
        names = [stage.name for stage in job.stages if stage.name in summary["stages"]]
        stages = {name: summary["stages"][name] for name in names}
        history = History([row for row in rows if row["stage"] in names])
        write_log(self.path / "metrics.csv", history.text)
        write_json(self.path / "summary.json", {**summary, **VERSION_STAMP, "stages": stages})

    def has_state_in(self, stage: str) -> bool:
        return any((self.path / stage).glob("clients/*/*.ckpt"))

    @property
    def _has_state(self) -> bool:
        return any(self.path.glob("*/clients/*/**/*.ckpt"))

    def _has_later_state(self, job: Job) -> bool:
        """Return whether any state is from after the first two rounds of the first stage.

        A coordinator that was killed before it stored a round starts again under a new id.
        """
        first_stage = self.path / job.stages[0].name
        return any(
            not (first_stage in path.parents and path.name.startswith(("round-1.", "round-2.")))
            for path in self.path.glob("*/clients/*/**/*.ckpt")
        )
