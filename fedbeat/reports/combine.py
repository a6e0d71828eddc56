"""Combine single runs and whole comparisons into one comparison."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedbeat.errors import require
from fedbeat.reports.comparison import MANIFEST, Comparison
from fedbeat.reports.metric_names import join_names
from fedbeat.reports.scores import Entry
from fedbeat.runs.run import Run

Results = Comparison | Run | str | Path


class _Candidate(NamedTuple):
    """A name that different things may share.

    Args:
        identity: A text that is equal only for things that count as the same.
        suffix: What to add in brackets if another identity has the same name.
    """

    name: str
    identity: str
    suffix: str


def gather(sources: Sequence[Results]) -> Comparison:
    """Return one comparison of all sources. Runs that differ only in the seed share a row."""
    require(sources, "Name at least one run or comparison.")
    results = [_open(source) for source in sources]
    comparisons = [result for result in results if isinstance(result, Comparison)]
    if runs := [result for result in results if isinstance(result, Run)]:
        comparisons.append(_compare_runs(runs))
    if len(comparisons) == 1:
        return comparisons[0]
    candidates = [
        _Candidate(comparison.name, identity=str(number), suffix=str(number))
        for number, comparison in enumerate(comparisons, 1)
    ]
    names = _unique_names(candidates)
    entries = [
        replace(entry, setting=join_names(name, entry.setting, separator=": "))
        for name, comparison in zip(names, comparisons, strict=True)
        for entry in comparison.entries
    ]
    metrics = dict.fromkeys(metric for comparison in comparisons for metric in comparison.figures)
    return Comparison(", ".join(names), entries, list(metrics))


def _open(source: Results) -> Comparison | Run:
    if isinstance(source, Comparison | Run):
        return source
    return Comparison.open(source) if (Path(source) / MANIFEST).exists() else Run(source)


def _compare_runs(runs: Sequence[Run]) -> Comparison:
    """Group single runs into methods and settings by their options."""
    methods, settings = [], []
    for run in runs:
        summary, config = run.summary, run.config
        folder = run.path.absolute().name
        method = summary["labels"].get("method", summary["method"])
        setting = summary["labels"].get("setting", Path(config["data"]["source"]).name)
        method_options = json.dumps([config["method"], config["network"]])
        methods.append(_Candidate(method, method_options, folder))
        settings.append(_Candidate(setting, json.dumps(config["data"]), folder))
    entries = {}  # A run that is named twice counts once.
    for run, method, setting in zip(
        runs, _unique_names(methods), _unique_names(settings), strict=True
    ):
        seed, is_bound = run.summary["seed"], run.summary["is_bound"]
        entries[method, setting, seed] = Entry(method, setting, seed, run.path, is_bound)
    name = runs[0].path.absolute().name if len(runs) == 1 else "Runs"
    return Comparison(name, list(entries.values()))


def _unique_names(candidates: Sequence[_Candidate]) -> list[str]:
    """Return a name for each candidate, such that only equal identities have equal names."""
    suffixes: dict[str, dict[str, str]] = {}
    for name, identity, suffix in candidates:
        by_identity = suffixes.setdefault(name, {})
        if suffix in by_identity.values():
            suffix = f"{suffix}, {len(by_identity) + 1}"
        by_identity.setdefault(identity, suffix)
    return [
        f"{name} ({suffixes[name][identity]})" if len(suffixes[name]) > 1 else name
        for name, identity, _ in candidates
    ]
