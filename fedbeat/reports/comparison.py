"""Runs by method, setting and seed, and what they add up to."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedbeat.errors import require
from fedbeat.files import write_json
from fedbeat.reports.exports import markdown
from fedbeat.reports.figures import is_score
from fedbeat.reports.scores import Entry, Score, Spread, main_figure
from fedbeat.runs.run import FORMAT_VERSION, read_stamped

MANIFEST = "comparison.json"


class Comparison:
    """The results of `compare`, or of any runs side by side."""

    def __init__(
        self,
        name: str,
        entries: Sequence[Entry],
        figures: Sequence[str] = (),
        path: Path | None = None,
    ) -> None:
        self.name, self.entries, self.path = name, entries, path
        self.methods = list(dict.fromkeys(entry.method for entry in entries))
        self.settings = list(dict.fromkeys(entry.setting for entry in entries))
        self.seeds = sorted({entry.seed for entry in entries})
        self.bounds = {entry.method for entry in entries if entry.is_bound}
        self._figures = list(figures)

    @classmethod
    def open(cls, path: str | Path) -> "Comparison":
        """Read the folder of a comparison."""
        path = Path(path)
        require((path / MANIFEST).is_file(), f"{path} is no comparison: it has no {MANIFEST}.")
        saved = read_stamped(path / MANIFEST, json.loads)
        entries = [Entry(**{**each, "path": path / each["path"]}) for each in saved["runs"]]
        return cls(saved["name"], entries, saved["figures"], path)

    def save(self) -> None:
        assert self.path is not None
        runs = [
            {**vars(each), "path": each.path.relative_to(self.path).as_posix()}
            for each in self.entries
        ]
        content = {"name": self.name, "figures": self._figures, "runs": runs}
        write_json(self.path / MANIFEST, {"format_version": FORMAT_VERSION, **content})

    @property
    def figures(self) -> list[str]:
        return self._figures or [main_figure(self.entries)]

    @property
    def failed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.error]

    def started(self, method: str | None = None, setting: str | None = None) -> list[Entry]:
        return [
            entry
            for entry in self.entries
            if method in (None, entry.method)
            and setting in (None, entry.setting)
            and entry.is_started
        ]

    def scores(self, setting: str = "", figure: str | None = None) -> dict[str, Score]:
        """By method, for those that have the figure. It is the first of `figures` by default."""
        figure = figure or self.figures[0]
        values: dict[str, dict[int, float]] = {}
        for entry in self.started(setting=setting):
            if (value := entry.figure(figure)) is not None:
                values.setdefault(entry.method, {})[entry.seed] = value
        spreads = {method: Spread.of(list(own.values())) for method, own in values.items()}
        rivals = [method for method in spreads if is_score(figure) and method not in self.bounds]
        rivals.sort(key=lambda method: -spreads[method].mean)
        scores = {}
        for method, own in values.items():
            rival = next((other for other in rivals if other != method), None)
            theirs = values[rival] if rival else {}
            gaps = [own[seed] - theirs[seed] for seed in own if seed in theirs]
            scores[method] = Score(spreads[method], rival, Spread.of(gaps) if gaps else None)
        return scores

    def by_client(self, method: str, setting: str = "") -> dict[str, dict[str, Spread]]:
        """Test accuracy by client and stage, for a method whose clients have their own models."""
        values: dict[str, dict[str, list[float]]] = {}
        for entry in self.started(method, setting):
            for client, own in entry.run.by_client.items():
                for stage, accuracy in own.items():
                    values.setdefault(client, {}).setdefault(stage, []).append(accuracy)
        return {
            client: {stage: Spread.of(seeds) for stage, seeds in own.items()}
            for client, own in values.items()
        }

    def rows(self) -> list[dict[str, Any]]:
        """Every score as a flat record, as `table.csv` holds them."""
        return [
            {
                "figure": figure,
                "setting": setting,
                "method": method,
                **vars(score.value),
                "rival": score.rival,
                "lead": score.lead and score.lead.mean,
                "lead_deviation": score.lead and score.lead.deviation,
            }
            for figure in self.figures
            for setting in self.settings
            for method, score in self.scores(setting, figure).items()
        ]

    def _repr_markdown_(self) -> str:
        return markdown(self)
