"""Progress on the terminal."""

from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedbeat.runs.history import Row

METRICS_SHOWN = ("loss", "holdout_agreement", "test_accuracy", "extracted", "pseudo_label_accuracy")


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
        metrics = "  ".join(
            f"{name.split('_')[0]} {row[name]:.4g}" for name in METRICS_SHOWN if name in row
        )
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
