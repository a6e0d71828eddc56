"""Progress on the terminal."""

from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedbeat.runs.history import Row

# What the display calls each metric that it shows.
METRICS_SHOWN = {
    "loss": "loss",
    "holdout_agreement": "holdout",
    "test_accuracy": "test",
    "holdout_rmse": "holdout RMSE",
    "rmse": "test RMSE",
    "holdout_concordance": "holdout concordance",
    "concordance": "test concordance",
    "holdout_mean_average_precision": "holdout mAP",
    "mean_average_precision": "test mAP",
    "extracted": "extracted",
    "pseudo_label_accuracy": "pseudo",
}


class ProgressDisplay:
    """A callback that shows a bar per stage or, outside a terminal, a line per round."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None

    def on_stage_start(self, stage: str, rounds: int, done: int) -> None:
        self._rounds = rounds
        if self._console.is_terminal or self._console.is_jupyter:
            self._bar = Progress(
                TextColumn("{task.description:<11}", markup=False),
                BarColumn(bar_width=16),
                MofNCompleteColumn(),
                TimeRemainingColumn(compact=True, elapsed_when_finished=True),
                TextColumn("{task.fields[metrics]}", markup=False),
                console=self._console,
                refresh_per_second=2,
            )
            self._task = self._bar.add_task(stage, total=rounds, completed=done, metrics="")
            self._bar.start()

    def on_round_end(self, row: Row) -> None:
        shown = {title: row[name] for name, title in METRICS_SHOWN.items() if name in row}
        metrics = "  ".join(f"{title} {_format_value(value)}" for title, value in shown.items())
        if self._bar:
            self._bar.update(self._task, completed=row["round"], metrics=metrics)
        else:
            self._console.print(f"{row['stage']} {row['round']}/{self._rounds}  {metrics}")

    def on_stage_end(self, **_: Any) -> None:
        self.teardown()

    def teardown(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _format_value(value: float) -> str:
    return f"{value:.4g}" if value < 1000 else f"{value:.0f}"
