"""A set of runs by method, setting and seed, and their metrics over the seeds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from fedbeat.errors import require
from fedbeat.files import write_json
from fedbeat.reports.metric_names import (
    direction,
    is_percentage,
    join_names,
    metric_title,
    qualified_title,
)
from fedbeat.reports.scores import Entry, Score, Spread, default_metrics
from fedbeat.reports.table_formats import (
    Table,
    client_table,
    format_lead,
    format_score,
    to_markdown,
)
from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import FORMAT_VERSION, read_stamped

MANIFEST = "comparison.json"


class Comparison:
    """The results of `compare`, or of any runs side by side.

    Args:
        name: The heading of the report.
        entries: The runs, whether or not they have started.
        figures: The names of the metrics to tabulate.
        path: The comparison's folder, if it has one.
    """

    def __init__(
        self,
        name: str,
        entries: Sequence[Entry],
        figures: Sequence[str] = (),
        path: Path | None = None,
    ) -> None:
        self.name = name
        self.entries = entries
        self.path = path
        self.methods = list(dict.fromkeys(entry.method for entry in entries))
        self.settings = list(dict.fromkeys(entry.setting for entry in entries))
        self.seeds = sorted({entry.seed for entry in entries})
        self.bounds = {entry.method for entry in entries if entry.is_bound}
        self._figures = list(figures)

    @classmethod
    def open(cls, path: str | Path) -> "Comparison":
        """Read the folder of a comparison."""
        path = Path(path)
        require((path / MANIFEST).is_file(), f"{path} is not a comparison: it has no {MANIFEST}.")
        manifest = read_stamped(path / MANIFEST, json.loads)
        entries = [Entry(**{**run, "path": path / run["path"]}) for run in manifest["runs"]]
        return cls(manifest["name"], entries, manifest["figures"], path)

    def save(self) -> None:
        """Write the list of runs, with relative paths, so that the folder can be moved."""
        assert self.path is not None
        runs = [
            {**vars(entry), "path": entry.path.relative_to(self.path).as_posix()}
            for entry in self.entries
        ]
        manifest = {"name": self.name, "figures": self._figures, "runs": runs}
        write_json(self.path / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})

    @property
    def figures(self) -> list[str]:
        """The names of the metrics to tabulate. Methods are ranked by the first."""
        return self._figures or default_metrics(self.entries)

    @property
    def failed(self) -> list[Entry]:
        """The runs that ended with an error."""
        return [entry for entry in self.entries if entry.error]

    def started_entries(self, method: str | None = None, setting: str | None = None) -> list[Entry]:
        """Return the runs that have started. None stands for any method or any setting."""
        return [
            entry
            for entry in self.entries
            if method in (None, entry.method)
            and setting in (None, entry.setting)
            and entry.is_started
        ]

    def figures_of(self, setting: str) -> list[str]:
        """Return the `figures` that a setting's runs have, since settings may differ in target."""
        metrics = self.figures
        return [metric for metric in metrics if self.scores(setting, metric)] or metrics

    def test_metric(self, setting: str) -> str:
        """Return the name of the metric that `by_client` gives, for a setting that has started."""
        return HEADLINES[self.started_entries(setting=setting)[0].run.target][0]

    def title_of(self, metric: str) -> str:
        """Return the heading that a metric has in this comparison's tables and plots."""
        return qualified_title(metric, (entry.run for entry in self.started_entries()))

    def scores(self, setting: str = "", figure: str | None = None) -> dict[str, Score]:
        """Return the score of each method that has a metric, by default the first one."""
        metric = figure or self.figures_of(setting)[0]
        values: dict[str, dict[int, float]] = {}
        for entry in self.started_entries(setting=setting):
            if (value := entry.figure(metric)) is not None:
                values.setdefault(entry.method, {})[entry.seed] = value
        spreads = {method: Spread.of(list(by_seed.values())) for method, by_seed in values.items()}
        ranking = [method for method in spreads if direction(metric) and method not in self.bounds]
        ranking.sort(key=lambda method: -direction(metric) * spreads[method].mean)
        scores = {}
        for method, by_seed in values.items():
            rival = next((other for other in ranking if other != method), None)
            lead = _paired_difference(by_seed, values[rival]) if rival else None
            scores[method] = Score(spreads[method], rival, lead)
        return scores

    def by_client(self, method: str, setting: str = "") -> dict[str, dict[str, Spread]]:
        """Return the main test metric by client and stage, if each client has its own model."""
        scores: dict[str, dict[str, list[float]]] = {}
        for entry in self.started_entries(method, setting):
            for client, by_stage in entry.run.by_client.items():
                for stage, score in by_stage.items():
                    scores.setdefault(client, {}).setdefault(stage, []).append(score)
        return {
            client: {stage: Spread.of(values) for stage, values in by_stage.items()}
            for client, by_stage in scores.items()
        }

    def rows(self) -> list[dict[str, Any]]:
        """Return every score as a flat record. These are the rows of `table.csv`."""
        return [
            {
                "figure": metric,
                "setting": setting,
                "method": method,
                **vars(score.value),
                "rival": score.rival,
                "lead": score.lead and score.lead.mean,
                "lead_deviation": score.lead and score.lead.deviation,
            }
            for metric in self.figures
            for setting in self.settings
            for method, score in self.scores(setting, metric).items()
        ]

    def run_rows(self) -> list[dict[str, Any]]:
        """Return each run's metrics as a flat record. These are the rows of `runs.csv`."""
        metrics = self.figures
        return [
            {"setting": entry.setting, "method": entry.method, "seed": entry.seed}
            | {metric: entry.figure(metric) for metric in metrics}
            | {"error": entry.error}
            for entry in self.entries
        ]

    def tables(self) -> list[Table]:
        """Return the `metric_tables`, and then a table for each method that has `by_client`."""
        tables = list(self.metric_tables())
        for setting, method in product(self.settings, self.methods):
            if scores := self.by_client(method, setting):
                name = join_names(method, setting)
                tables.append(client_table(scores, name, self.test_metric(setting)))
        return tables

    def metric_tables(self) -> Iterator[Table]:
        """Yield a table of methods by settings for each metric, and the leads in the first one."""
        num_seeds = len(self.seeds)
        seeds_note = f"mean ± deviation over {num_seeds} seeds" if num_seeds > 1 else "one seed"
        if len(self.entries) == 1:
            seeds_note = ""
        leading = {self.figures_of(setting)[0] for setting in self.settings}
        for metric in self.figures:
            columns = [self.scores(setting, metric) for setting in self.settings]
            winners = [self._best_method(metric, scores) for scores in columns]
            value_rows: list[list[str]] = []
            lead_rows, bold_cells = [], set()
            for method in self.methods:
                scores = [column.get(method) for column in columns]
                if not any(scores):
                    continue
                for column, winner in enumerate(winners, 1):
                    if direction(metric) and method == winner:
                        bold_cells.add((len(value_rows), column))
                name = f"{method} (bound)" if method in self.bounds else method
                value_rows.append(
                    [name, *(format_score(metric, score, num_seeds) for score in scores)]
                )
                lead_rows.append([name, *(format_lead(metric, score) for score in scores)])

            title = self.title_of(metric)
            header = ["method", *(setting or title for setting in self.settings)]
            unit = " in %" if is_percentage(metric) else ""
            caption = join_names(f"{title[0].upper()}{title[1:]}{unit}", seeds_note)
            if direction(metric) < 0:
                caption += ", lower is better"
            yield Table(caption, header, value_rows, bold_cells)
            has_leads = any(score.lead for column in columns for score in column.values())
            if metric in leading and has_leads:
                measure = "points" if is_percentage(metric) else metric_title(metric)
                caption = f"Difference in {measure} to the best other method, paired by seed"
                yield Table(caption, header, lead_rows)

    def _best_method(self, metric: str, scores: Mapping[str, Score]) -> str | None:
        """Return the method with the best mean, or None unless at least two methods compete."""
        means = {
            name: direction(metric) * score.value.mean
            for name, score in scores.items()
            if name not in self.bounds
        }
        return max(means, key=means.__getitem__) if len(means) > 1 else None

    def _repr_markdown_(self) -> str:
        return to_markdown(self.tables())


def _paired_difference(first: Mapping[int, float], second: Mapping[int, float]) -> Spread | None:
    """Return first minus second over the seeds that both have, or None if they share no seed."""
    differences = [first[seed] - second[seed] for seed in first if seed in second]
    return Spread.of(differences) if differences else None
