"""Putting loose runs and whole comparisons side by side."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedbeat.errors import require
from fedbeat.reports.comparison import MANIFEST, Comparison
from fedbeat.reports.scores import Entry
from fedbeat.runs.run import Run


def gather(sources: Sequence[Comparison | Run | str | Path]) -> Comparison:
    """One comparison of everything. Runs that differ in the seed alone count as one method."""
    require(sources, "Name at least one run or comparison.")
    opened = [_open(source) for source in sources]
    parts = [each for each in opened if isinstance(each, Comparison)]
    if runs := [each for each in opened if isinstance(each, Run)]:
        parts.append(_of_runs(runs))
    if len(parts) == 1:
        return parts[0]
    names = _distinct(
        [(part.name, str(number), str(number + 1)) for number, part in enumerate(parts)]
    )
    entries = [
        replace(entry, setting=": ".join(filter(None, (name, entry.setting))))
        for name, part in zip(names, parts, strict=True)
        for entry in part.entries
    ]
    figures = dict.fromkeys(figure for part in parts for figure in part.figures)
    return Comparison(", ".join(names), entries, list(figures))


def _open(source: Comparison | Run | str | Path) -> Comparison | Run:
    if isinstance(source, Comparison | Run):
        return source
    return Comparison.open(source) if (Path(source) / MANIFEST).exists() else Run(source)


def _of_runs(runs: Sequence[Run]) -> Comparison:
    methods, settings = [], []
    for run in runs:
        summary, config, folder = run.summary, run.config, run.path.absolute().name
        method = summary["labels"].get("method", summary["method"])
        setting = summary["labels"].get("setting", Path(config["data"]["source"]).name)
        methods.append((method, json.dumps([config["method"], config["network"]]), folder))
        settings.append((setting, json.dumps(config["data"]), folder))
    entries = {
        (method, setting, run.summary["seed"]): run
        for run, method, setting in zip(runs, _distinct(methods), _distinct(settings), strict=True)
    }
    name = runs[0].path.absolute().name if len(runs) == 1 else "Runs"
    return Comparison(
        name, [Entry(*key, run.path, run.summary["is_bound"]) for key, run in entries.items()]
    )


def _distinct(items: Sequence[tuple[str, str, str]]) -> list[str]:
    """Names for (name, identity, hint). Identities that share a name are told apart by a hint."""
    hints: dict[str, dict[str, str]] = {}
    for name, identity, hint in items:
        own = hints.setdefault(name, {})
        own.setdefault(identity, f"{hint}, {len(own) + 1}" if hint in own.values() else hint)
    return [
        f"{name} ({hints[name][identity]})" if len(hints[name]) > 1 else name
        for name, identity, _ in items
    ]
