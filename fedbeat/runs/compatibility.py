"""Checking that a stored run can be resumed or revised, or has stages for a new run."""

import json
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedbeat.errors import UserError, require
from fedbeat.runs import checkpoints
from fedbeat.runs.folder import RunFolder, verify
from fedbeat.runs.revisions import EARLIER_FOLDER, Revision
from fedbeat.runs.run import REVISIONS_FILE, Run, read_stamped
from fedbeat.settings import RESULT_OPTIONS, changed_option, differences

log = logging.getLogger(__name__)

RUN_FILES = (
    "data.json",
    "metrics.csv",
    "summary.json",
    "verdicts.json",
    "trained-rows.npy",
    "absences.csv",
    "coefficients.csv",
    "config.given.yaml",
    REVISIONS_FILE,
    f"{EARLIER_FOLDER}/[0-9]*",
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


def require_same_run(folder: RunFolder, may_revise: bool = False) -> Revision | None:
    """Refuse a folder that holds another run, or a damaged one. Nothing is written.

    Args:
        may_revise: Accept new options for stages that have not begun, and more rounds for those
            that have. The revision that this calls for is returned.
    """
    path = folder.path
    is_run = (path / "data.json").exists() and "run_id" in folder.run.data
    if not is_run:
        require_unused(path, [*RUN_FILES, *folder.stages])
    if folder.data["role"] == "coordinator" and (path / "sites.json").exists():
        read_stamped(path / "sites.json", json.loads)  # This refuses a user's file of that name.
    require(not (path / "site.json").exists(), f"{path} is a site's folder.")
    if not (is_run and folder.has_checkpoints):
        return None  # No round has counted yet, so there is nothing to contradict.
    stored = folder.run.config
    changes = list(_option_changes(stored, folder.config, ["method"]))
    is_same_method = stored["method"]["class_path"] == folder.config["method"]["class_path"]
    is_revision = (
        may_revise and is_same_method and not any(_option_changes(stored, folder.config, []))
    )
    if changes and not is_revision:
        raise _refusal(folder, changes)
    if data_changes := _data_changes(folder, folder.run):
        will_train = bool(changes) or not folder.is_complete()
        if not _tolerates_changed_data(folder, will_train):
            raise _refusal(folder, data_changes)
        log.warning(
            "The data is not read as it was when %s began: the files or fedbeat's readers have "
            "changed. Other rows may be held out now.", path,
        )  # fmt: skip
    for name in folder.stages:
        verify(path / name)
    return _plan_revision(folder, changes) if changes else None


def _plan_revision(folder: RunFolder, changes: list[str]) -> Revision:
    """Decide where each stage goes on under the method's new options, or refuse them."""
    if folder.run.has_epsilon:
        reason = "Its ε was shared out over the rounds as first planned. A new run spends more."
        raise _refusal(folder, changes, reason)
    begun = {path.parent.name for path in folder.path.glob("[!.]*/*.ckpt")}
    if dropped := sorted(begun - folder.stages.keys()):
        raise _refusal(folder, changes, f"The method no longer has its stage {dropped[0]}.")
    kept_rounds: dict[str, int] = {}
    for name, stage in folder.stages.items():
        if name not in begun or kept_rounds.keys() & set(folder.needs(stage)):
            kept_rounds[name] = 0
            if name in begun and not any(map(kept_rounds.get, _prerequisites(folder, name))):
                raise _refusal(folder, changes, f"The stage {name} has begun.")
            continue
        is_finished = folder.is_finished(name)
        if is_finished and not any(
            differences(folder.run.details(name)["settings"], folder.settings(name))
        ):
            continue
        try:
            kept_rounds[name] = _round_to_go_on_from(folder, name, folder.run)
        except UserError as error:
            raise _refusal(folder, changes, str(error)) from None
    if not kept_rounds:
        raise _refusal(folder, changes, "No stage is left that the change could apply to.")
    return Revision(changes, kept_rounds, folder.config["method"])


def _round_to_go_on_from(folder: RunFolder, name: str, run: Run) -> int:
    """Return the rounds that a run has played of a stage, if no more than their number changes."""
    if run.checkpoint(name).exists():
        details = run.details(name)
        stored, played = details["settings"], details["overall"]["rounds"]
        has_state = checkpoints.load(run.checkpoint(name)).get("state") is not None
        can_restore = has_state and run.data["role"] == "simulation"
        require(
            (run.path / name / "last.ckpt").exists() or can_restore,
            f"The stage {name} cannot go on: an earlier release ran it, or its last.ckpt is gone.",
        )
    else:
        last = checkpoints.load(run.path / name / "last.ckpt")
        require("settings" in last, f"An earlier release began {name}.")
        stored, played = json.loads(last["settings"]), last["round"]
    options = list(map(changed_option, differences(stored, folder.settings(name), name)))
    require(
        all(option.endswith(".rounds") for option in options),
        f"The stage {name} has begun, so only its number of rounds can change.",
    )
    rounds = folder.stages[name].rounds
    require(rounds > played or not options, f"The stage {name} has played {played} rounds already.")
    return played


def _refusal(folder: RunFolder, changes: Sequence[str], reason: str = "") -> UserError:
    """Return the error for changes that a run cannot take, with a way to try them in a new run."""
    remedy = f"put --config {shlex.quote(str(folder.path / 'config.yaml'))} first."
    if folder.data["role"] == "coordinator":
        remedy = f"{remedy} Each site needs a new --run_dir too."
    elif not folder.run.has_epsilon:
        with suppress(UserError):
            kept = ", ".join(reusable_stages(folder, folder.run, None))
            remedy = f"add --from_run {shlex.quote(str(folder.path))}, which keeps {kept}."
    command = "serve" if folder.data["role"] == "coordinator" else "fit"
    advice = f"Undo the change. Or give `{command}` a new --run_dir, and {remedy}"
    finding = f"{folder.path} holds a run with other settings"
    return UserError(_list_changes(finding, changes, f"{reason} {advice}".lstrip()))


def reusable_stages(folder: RunFolder, donor: Run, before: str | None) -> list[str]:
    """Return the stages that the donor finished with the same settings.

    With `before`, return only the stages that it needs, and refuse any that differ. Without it,
    the first stage is also returned if it only gets more rounds.
    """
    config = shlex.quote(str(donor.path / "config.yaml"))
    hint = f"Undo the change, or start afresh: `fit` with --config {config} in place of --from_run."
    changes = list(_option_changes(donor.config, folder.config, [])) or _data_changes(folder, donor)
    _require_no_changes(changes, f"{donor.path} differs", hint)
    needed = _prerequisites(folder, before) if before else list(folder.stages)
    taken: list[str] = []
    for stage in (stage for name, stage in folder.stages.items() if name in needed):
        if stage.name in donor.finished and set(folder.needs(stage)) <= set(taken):
            stored = donor.details(stage.name)["settings"]
            changes = list(differences(stored, folder.settings(stage.name), stage.name))
            if changes and not (before or taken):
                verify(donor.path / stage.name)
                try:
                    _round_to_go_on_from(folder, stage.name, donor)
                    return [stage.name]
                except UserError as error:
                    hint = f"{error} {hint}"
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


def _tolerates_changed_data(folder: RunFolder, will_train: bool) -> bool:
    """Return whether a run whose reading of rows cannot be repeated can do with today's."""
    stored, today = folder.run.data, folder.data
    if not stored.get("may_read_otherwise"):
        return False
    has_same_classes = stored["description"]["classes"] == today["description"]["classes"]
    has_same_clients = stored["clients"].keys() == today["clients"].keys()
    return not will_train or (has_same_classes and has_same_clients)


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
    require(not changes, _list_changes(finding, changes, remedy))


def _list_changes(finding: str, changes: Sequence[str], remedy: str) -> str:
    listed = "".join(f"\n  {change}" for change in changes[:MAX_DIFFERENCES_SHOWN])
    return f"{finding}:{listed}\n{remedy}"
