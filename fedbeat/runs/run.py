"""A run folder, read-only."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from fedbeat.errors import UserError, require
from fedbeat.files import read_log
from fedbeat.runs import migration
from fedbeat.runs.metrics import HEADLINES, Headline, target_kind

FORMAT_VERSION = 3
REVISIONS_FILE = "revisions.json"


class Run:
    """The results of one run. Each property reads its file anew."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> dict[str, Any]:
        return migration.migrate_config(self._read_stamped("config.yaml", yaml.safe_load))

    @property
    def summary(self) -> dict[str, Any]:
        summary = self._read_stamped("summary.json", json.loads)
        if not migration.is_old(summary):
            return summary
        return migration.migrate_summary(summary, self._num_classes)

    @property
    def data(self) -> dict[str, Any]:
        """The description of the data, and each client's class counts and noise rate."""
        return self.read_described("data.json")

    @property
    def has_epsilon(self) -> bool:
        """Whether the run is under differential privacy."""
        return bool(self.data["description"]["releases"])

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each round, without the figures that the round lacks."""
        rows, facts = _read(self.path / "metrics.csv", _parse_rows, read_log), self.data
        num_classes = len(facts["description"]["classes"])
        return [migration.migrate_metrics(row, facts, num_classes) for row in rows]

    @property
    def revisions(self) -> list[dict[str, Any]]:
        """Each time that the options changed: the `changes`, and the `kept_rounds` by stage."""
        if not (self.path / REVISIONS_FILE).exists():
            return []
        return self._read_stamped(REVISIONS_FILE, json.loads)["revisions"]

    @property
    def target(self) -> str:
        """What the run predicts: `classes`, `number`, `survival` or `labels`."""
        return target_kind(self.data["description"])

    @property
    def headline(self) -> Headline:
        """The `name` and `value` of the target's main metric, such as `rmse` or `holdout_rmse`."""
        return Headline.of(self.target, self.figure)

    @property
    def test_accuracy(self) -> float | None:
        """None without test data, and for any target but classes."""
        return self.summary["test_accuracy"]

    @property
    def finished(self) -> list[str]:
        """The finished stages, in order."""
        return [stage for stage in self.summary["stages"] if self.checkpoint(stage).exists()]

    @property
    def arrays(self) -> dict[str, list[Any]]:
        """Figures such as `class_recall`, each from the last finished stage that has it."""
        return {
            name: array
            for stage in self.finished
            for name, array in self.details(stage)["arrays"].items()
        }

    @property
    def by_client(self) -> dict[str, dict[str, float]]:
        """The main test metric by client and stage. Empty unless clients have their own models."""
        name, _ = HEADLINES[self.target]
        scores: dict[str, dict[str, float]] = {client: {} for client in self.data["clients"]}
        for stage, figures in self.summary["stages"].items():
            for client, metrics in figures["clients"].items():
                if name in metrics:
                    scores[client][stage] = metrics[name]
        return {client: by_stage for client, by_stage in scores.items() if by_stage}

    def figure(self, name: str) -> float | None:
        """Return a figure of the whole run, or `<stage>/<figure>`. None if it was not measured.

        A run's `seconds`, `rounds` and `bytes` are sums over the method's own stages. Any other
        figure is that of the last such stage which has it.
        """
        summary = self.summary
        stage, _, name = name.rpartition("/")
        stages = [stage] if stage else summary["stages"]
        excluded = () if stage else summary["yardsticks"]
        rows = [summary["stages"].get(stage, {}) for stage in stages if stage not in excluded]
        keys = ("bytes_down", "bytes_up") if name == "bytes" else (name,)
        values = [row[key] for row in rows for key in keys if row.get(key) is not None]
        if not values:
            return summary["noise_rate"] if name == "noise_rate" else None
        return sum(values) if name.startswith(("seconds", "rounds", "bytes")) else values[-1]

    def details(self, stage: str) -> dict[str, Any]:
        """Read a finished stage's `settings` and its figures: `overall`, `clients`, `arrays`."""
        details = self._read_stamped(f"{stage}/figures.json", json.loads)
        if not migration.is_old(details):
            return details
        method = self.config["method"]["class_path"].rpartition(".")[2]
        return migration.migrate_details(details, self._num_classes, method)

    def checkpoint(self, stage: str, client: str | None = None) -> Path:
        """Return the path of a stage's `final.ckpt`, or of one client's in that stage."""
        folder = self.path / stage
        return (folder if client is None else client_folder(folder, client)) / "final.ckpt"

    def read_described(self, name: str) -> dict[str, Any]:
        """Read one of the run's JSON files that hold a `description`."""
        content = self._read_stamped(name, json.loads)
        if not migration.is_old(content):
            return content
        return migration.migrate_data(content, self.config["data"])

    @property
    def _num_classes(self) -> int:
        return len(self._read_stamped("data.json", json.loads)["description"]["classes"])

    def _read_stamped(self, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        return read_stamped(self.path / name, parse)


def read_stamped(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Read a file that carries `format_version`. Refuse a damaged or a newer one."""
    content = _read(path, parse)
    require(
        isinstance(content, dict) and "format_version" in content,
        f"{path} is damaged, or was not written by fedbeat.",
    )
    require_known_format(content, path)
    return content


def client_folder(stage_folder: Path, client: str) -> Path:
    """Return a client's folder. A name that some file system could confuse gets a hash too."""
    if not re.fullmatch(r"[a-z0-9_-]{1,64}", client):
        slug = re.sub(r"[^A-Za-z0-9_-]+", "_", client)[:40]
        client = f"{slug}+{hashlib.sha256(client.encode()).hexdigest()[:12]}"
    return stage_folder / "clients" / client


def require_known_format(content: Mapping[str, Any], path: Path | str) -> None:
    require(
        content["format_version"] in range(1, FORMAT_VERSION + 1),
        f"{path} has format version {content['format_version']}, and this fedbeat reads up to "
        f"{FORMAT_VERSION}. Upgrade fedbeat.",
    )


def _read_text(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig")


def _read(path: Path, parse: Callable[[str], Any], read: Callable[[Path], str] = _read_text) -> Any:
    require(path.is_file(), f"{path.parent} is not a run folder: it has no {path.name}.")
    try:
        return parse(read(path))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def _parse_rows(text: str) -> list[dict[str, Any]]:
    rows = csv.DictReader(io.StringIO(text, newline=""))
    return [{name: _parse_cell(name, cell) for name, cell in row.items() if cell} for row in rows]


def _parse_cell(column: str, cell: str) -> str | float:
    return cell if column == "stage" else int(cell) if cell.isdecimal() else float(cell)


def begun_runs(*folders: str | Path | None) -> list[Run]:
    """Return the runs among these folders that have stored a round, or that a site has joined."""
    return [Run(folder) for folder in folders if folder and _has_begun(Path(folder))]


def _has_begun(path: Path) -> bool:
    is_run = (path / "config.yaml").is_file() and (path / "data.json").is_file()
    return is_run and (any(path.glob("*/*.ckpt")) or (path / "site.json").is_file())
