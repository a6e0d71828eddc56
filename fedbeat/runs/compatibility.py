"""Checking that a stored run can be resumed, or has stages that a new run can take over."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbeat.errors import require
from fedbeat.runs.folder import RunFolder, verify
from fedbeat.runs.migration import with_todays_defaults
from fedbeat.runs.run import Run, read_stamped
from fedbeat.settings import RESULT_OPTIONS, differences

log = logging.getLogger(__name__)

RUN_FILES = (
    "data.json",
    "metrics.csv",
    "summary.json",
    "verdicts.json",
    "trained-rows.npy",
    "absences.csv",
    "config.given.yaml",
)
MAX_DIFFERENCES_SHOWN = 8


def require_unused(path: Path, patterns: Sequence[str]) -> None:
    """Refuse a new run's folder if the user has files there under names that the run writes."""
    taken = [str(file.relative_to(path)) for pattern in patterns for file in path.glob(pattern)]
    require(
        not taken,
        f"{path} is not a fedbeat run, and holds files that a run would replace: "
        f"{', '.join(taken)}. Give a new --run_dir.",
    )


def require_same_run(folder: RunFolder) -> None:
    """Refuse a folder that holds another run, or a damaged one. Nothing is written."""
    path = folder.path
    is_run = (path / "data.json").exists() and "run_id" in folder.run.data
    if not is_run:
        require_unused(path, [*RUN_FILES, *folder.stages])
    if folder.data["role"] == "coordinator" and (path / "sites.json").exists():
        read_stamped(path / "sites.json", json.loads)  # This refuses a user's file of that name.
    require(not (path / "site.json").exists(), f"{path} is a site's folder.")
    if not (is_run and folder.has_checkpoints):
        return  # No round has counted yet, so there is nothing to contradict.
    stored = folder.run.config
    changes = list(_option_changes(stored, folder.config, ["method"]))
    if not any(_option_changes(with_todays_defaults(stored), folder.config, ["method"])):
        changes = []
    if (
        not changes
        and (changes := _data_changes(folder, folder.run))
        and _tolerates_changed_data(folder)
    ):
        log.warning(
            "The data is not read as it was when %s began: the files or fedbeat's readers have "
            "changed. Other rows may be held out now.", path,
        )  # fmt: skip
        changes = []
    _require_no_changes(
        changes,
        f"{path} holds a run with other settings",
        "Undo the change, or give a new --run_dir. "
        f"With --from_run {path}, it keeps the stages that the change leaves alone.",
    )
    for name in folder.stages:
        verify(path / name)


def reusable_stages(folder: RunFolder, donor: Run, before: str | None) -> list[str]:
    """Return the stages that the donor finished with the same settings.

    With `before`, return only the stages that it needs, and refuse any that differ.
    """
    hint = f"Use the settings in {donor.path / 'config.yaml'}, or leave out --from_run."
    changes = list(_option_changes(donor.config, folder.config, [])) or _data_changes(folder, donor)
    _require_no_changes(changes, f"{donor.path} differs", hint)
    needed = _prerequisites(folder, before) if before else list(folder.stages)
    taken: list[str] = []
    for stage in (stage for name, stage in folder.stages.items() if name in needed):
        if stage.name in donor.finished and set(folder.needs(stage)) <= set(taken):
            stored = donor.details(stage.name)["settings"]
            changes = list(differences(stored, stage.settings(), stage.name))
            if before or not taken:
                _require_no_changes(
                    changes, f"{donor.path} ran {stage.name} with other settings", hint
                )
            if not changes:
                verify(donor.path / stage.name)
                taken.append(stage.name)
    require(taken or not needed, f"{donor.path} has finished no stage that this run can use.")
    return taken


def _prerequisites(folder: RunFolder, name: str) -> list[str]:
    direct = folder.needs(folder.stages[name])
    return [*direct, *(indirect for stage in direct for indirect in _prerequisites(folder, stage))]


def _tolerates_changed_data(folder: RunFolder) -> bool:
    """Return whether a run whose reading of rows cannot be repeated can do with today's."""
    stored, today = folder.run.data, folder.data
    if not stored.get("may_read_otherwise"):
        return False
    has_same_classes = stored["description"]["classes"] == today["description"]["classes"]
    has_same_clients = stored["clients"].keys() == today["clients"].keys()
    return folder.is_complete() or (has_same_classes and has_same_clients)


def _data_changes(folder: RunFolder, other: Run) -> list[str]:
    return [
        f"{key}: its samples or labels are not the same"
        for key, digest in folder.data["fingerprint"].items()
        if other.data["fingerprint"].get(key) != digest
    ]


def _option_changes(
    before: Mapping[str, Any], now: Mapping[str, Any], other_keys: Sequence[str]
) -> Iterator[str]:
    for key in ("seed_everything", *other_keys, "network", "data"):
        yield from differences(before.get(key), now[key], key)
    old_start, new_start = ({"init_from": config.get("init_from")} for config in (before, now))
    yield from differences(old_start, new_start)
    for key in RESULT_OPTIONS:
        yield from differences(
            before["trainer"].get(key), now["trainer"].get(key), f"trainer.{key}"
        )


def _require_no_changes(changes: Sequence[str], finding: str, remedy: str) -> None:
    listed = "".join(f"\n  {change}" for change in changes[:MAX_DIFFERENCES_SHOWN])
    require(not changes, f"{finding}:{listed}\n{remedy}")
