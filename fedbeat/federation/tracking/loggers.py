"""Passing each round on to Lightning's loggers."""

from contextlib import suppress
from typing import Any

from fedbeat.runs.history import Row
from fedbeat.runs.run import Run


def prefix_with_stage(row: Row) -> dict[str, Any]:
    """Return a row under the keys `<stage>/<metric>`. `<stage>/round` is that stage's step axis."""
    return {f"{row['stage']}/{name}": value for name, value in row.items() if name != "stage"}


class Tracker:
    """A callback that feeds any logger. Its step counts rounds across all stages."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.step = 0
        self._status = "failed"

    def on_fit_start(self, run: Run) -> None:
        self.step = len(run.metrics)
        with suppress(NotImplementedError):  # Fabric's CSVLogger takes none.
            self.logger.log_hyperparams(run.config)

    def on_round_end(self, row: Row) -> None:
        self.step += 1
        self.logger.log_metrics(prefix_with_stage(row), step=self.step)

    def on_fit_end(self, run: Run) -> None:
        self._status = "success"

    def teardown(self) -> None:
        self.logger.finalize(self._status)
