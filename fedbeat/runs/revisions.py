"""Going on with a run after its method's options have changed, as when it gets more rounds.

A revision is written to `revisions.json` before anything is undone, and marked once it has been
carried out. So the next start completes one that a kill has interrupted.

A stage with more rounds goes on from its last round, also with `keep_best`, and the stages after it
run again. Giving the old value again takes a change back, until a new round has counted.
"""

import json
import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from fedbeat.files import link_or_copy, write_json, write_text
from fedbeat.runs import checkpoints
from fedbeat.runs.choices import reset_choices
from fedbeat.runs.client_state import PrivateState
from fedbeat.runs.run import FORMAT_VERSION, REVISIONS_FILE, Run, read_stamped
from fedbeat.settings import with_absolute_paths

log = logging.getLogger(__name__)

EARLIER_FOLDER = "earlier"
# With the stages' folders, these make a run that can predict, report and audit.
ARCHIVED = (
    *("config.yaml", "data.json", "summary.json", "metrics.csv", "absences.csv"),
    *("verdicts.json", "trained-rows.npy", "adapted"),
)


@dataclass(frozen=True)
class Revision:
    """One change of a run's options.

    Args:
        changes: A line for each option, as `settings.differences` gives it.
        kept_rounds: For each stage that has yet to finish, the round after which it goes on.
            With 0 it starts afresh.
        method: The new `method` of `config.yaml`, unless the caller writes that file.
    """

    changes: list[str]
    kept_rounds: dict[str, int]
    method: dict[str, Any] | None = None
    is_applied: bool = False


def may_get_more_rounds(settings: Any, has_epsilon: bool) -> bool:
    """Return whether a user could ask for more rounds of the stage with these settings."""
    if has_epsilon or not isinstance(settings, Mapping):
        return False
    return "rounds" in settings or any(
        may_get_more_rounds(nested, has_epsilon) for nested in settings.values()
    )


def revisions_of(run_dir: Path) -> list[Revision]:
    """Return a run's revisions, oldest first."""
    return [Revision(**revision) for revision in Run(run_dir).revisions]


def write_revisions(run_dir: Path, revisions: Sequence[Revision]) -> None:
    content = {"format_version": FORMAT_VERSION, "revisions": list(map(asdict, revisions))}
    write_json(run_dir / REVISIONS_FILE, content)


class _ConfigDumper(yaml.SafeDumper):
    """Quotes a name such as 1e3, which is text to PyYAML and a number to the parser of configs."""


_ConfigDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def write_config(run_dir: Path, config: Mapping[str, Any]) -> None:
    """Write a run's `config.yaml`, with paths that are valid from any working directory."""
    text = yaml.dump(with_absolute_paths(dict(config)), Dumper=_ConfigDumper, sort_keys=False)
    write_text(run_dir / "config.yaml", text)


def apply_revisions(run_dir: Path, *new: Revision) -> None:
    """Record the new revisions, and carry out all that have not been carried out yet."""
    revisions = [*revisions_of(run_dir), *new]
    if new:
        write_revisions(run_dir, revisions)
    for index, revision in enumerate(revisions):
        if not revision.is_applied:
            _carry_out(Run(run_dir), revision, earlier=revisions[:index])
            revisions[index] = replace(revision, is_applied=True)
            write_revisions(run_dir, revisions)


def rewind_stage(folder: Path, round: int) -> None:
    """Leave a stage as if it had stopped right after that round, or with 0, before its start."""
    for name in ("final.ckpt", "figures.json"):
        (folder / name).unlink(missing_ok=True)
    if not round:
        (folder / "last.ckpt").unlink(missing_ok=True)
    for client in folder.glob("clients/*"):
        PrivateState(client).rewind(round)


def restore_last_round(folder: Path, details: Mapping[str, Any]) -> None:
    """If a finished stage has no `last.ckpt`, let what it handed over stand for its last round.

    Args:
        details: The stage's `figures.json`.
    """
    if (folder / "last.ckpt").exists():
        return
    final = checkpoints.load(folder / "final.ckpt")
    if "state" not in final:  # A site holds no state of the server, and keeps its own last round.
        return
    round = details["overall"]["rounds"]
    for client in folder.glob("clients/*"):
        PrivateState(client).restore(round)
    figures = {name: details[name] for name in ("overall", "clients", "arrays")}
    content = {"round": round, "figures": figures, "settings": json.dumps(details["settings"])}
    checkpoints.save(folder / "last.ckpt", {**content, "state": final["state"], "steps": {}})


def _carry_out(run: Run, revision: Revision, earlier: Sequence[Revision]) -> None:
    """Rewind the stages. If that undoes finished work, first keep a copy of the whole run."""
    archive = run.path / EARLIER_FOLDER / str(len(earlier) + 1)
    finished = [stage for stage in revision.kept_rounds if run.checkpoint(stage).exists()]
    if finished and not archive.exists():
        _archive_run(run.path, archive, earlier)
        log.info("The run as it was is kept in %s.", archive)
    if archive.exists():
        reset_choices(run)
    if (path := run.path / "summary.json").exists():
        summary = read_stamped(path, json.loads)
        stages = summary["stages"]
        stages = {name: stages[name] for name in stages if name not in revision.kept_rounds}
        unscored = {"finished": False, "headline": None, "test_accuracy": None}
        write_json(path, {**summary, **unscored, "stages": stages})
    for stage, round in revision.kept_rounds.items():
        if round and stage in finished:
            restore_last_round(run.path / stage, run.details(stage))
        rewind_stage(run.path / stage, round)
    if revision.method:
        write_config(run.path, {**run.config, "method": revision.method})


def _archive_run(run_dir: Path, archive: Path, revisions: Sequence[Revision]) -> None:
    """Copy the run by hard links. Its files are only ever replaced, so the copy cannot change."""
    partial = archive.with_name(f".{archive.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    stages = {path.parent.name for path in run_dir.glob("[!.]*/*.ckpt")}
    for name in (*ARCHIVED, *stages):
        if (run_dir / name).is_dir():
            shutil.copytree(run_dir / name, partial / name, copy_function=link_or_copy)
        elif (run_dir / name).exists():
            shutil.copy2(run_dir / name, partial / name)
    if revisions:
        write_revisions(partial, revisions)
    partial.rename(archive)
