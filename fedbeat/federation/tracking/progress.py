"""Progress on the terminal, in plain words and with the time left."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.status import Status
from rich.text import Text

from fedbeat.federation.stage import Stage
from fedbeat.runs.history import Row

# What the stages of these names do. A later cycle of a stage has a number after its name.
ACTIVITIES = {
    "rough": "fitting a rough model",
    "screen": "looking for wrong outcomes",
    "learners": "fitting the models",
    "calibrate": "calibrating",
    "regression": "fitting the regression",
    "checks": "learning from the checks",
    "assess": "judging what the checks changed",
    "warmup": "warming up",
    "balance": "balancing the classes",
    "extract": "finding confident samples",
    "estimate": "estimating the label noise",
    "identify": "finding noisy clients",
    "public": "training on the public data",
    "private": "training each client alone",
    "collaborate": "learning from each other",
    **dict.fromkeys(("blend", "reblend"), "blending the models"),
    **dict.fromkeys(("train", "linear", "finetune"), "training"),
    **dict.fromkeys(("correct", "joint"), "training through the label noise"),
    **dict.fromkeys(("control", "pooled"), "training a model to compare with"),
    **dict.fromkeys(("retrain", "relearn"), "training again"),
}
# What the display calls each metric that it shows.
METRICS_SHOWN = {
    "loss": "loss",
    "holdout_agreement": "held-out accuracy",
    "test_accuracy": "test accuracy",
    "holdout_rmse": "held-out RMSE",
    "rmse": "test RMSE",
    "holdout_concordance": "held-out concordance",
    "concordance": "test concordance",
    "holdout_mean_average_precision": "held-out mAP",
    "mean_average_precision": "test mAP",
}
# In a log, the seconds between two lines of one stage double from the first value to the second.
FIRST_PAUSE, LONGEST_PAUSE = 5, 600
ROUNDS_TIMED = 10


class ProgressDisplay:
    """A callback that shows one line which updates or, outside a terminal, a few plain lines.

    The time left is that of the current stage, since another stage's rounds have another cost.
    """

    def __init__(self, stages: Sequence[Stage[Any]] = ()) -> None:
        self.stages = stages
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._status: Status | None = None
        self._position: tuple[str | None, int] = None, 0
        self._round_ends: deque[float] = deque(maxlen=ROUNDS_TIMED + 1)
        self._last_printed, self._pause = 0.0, FIRST_PAUSE

    def on_stage_start(self, stage: str, rounds: int, done: int) -> None:
        self.show(stage, done)

    def on_round_end(self, row: Row) -> None:
        metrics = [f"{title} {row[key]:.4g}" for key, title in METRICS_SHOWN.items() if key in row]
        self.show(row["stage"], row["round"], metrics)

    def show(self, name: str, rounds_done: int, metrics: Sequence[str] = ()) -> None:
        """Show that so many rounds of the stage with this name are finished."""
        if self._position == (name, rounds_done):
            return
        now, is_new_stage = time.monotonic(), self._position[0] != name
        if self._position != (name, rounds_done - 1):
            self._round_ends.clear()
        self._position = name, rounds_done
        self._round_ends.append(now)
        heading, estimate = self._heading(name), self._estimate(name, rounds_done, metrics)
        if self._console.is_interactive or self._console.is_jupyter:
            self._update_line(heading + estimate)
        elif is_new_stage or (estimate and now - self._last_printed >= self._pause):
            self._console.print(f"{heading}{estimate}.")
            self._pause = FIRST_PAUSE if is_new_stage else min(2 * self._pause, LONGEST_PAUSE)
            self._last_printed = now

    def teardown(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    def _heading(self, name: str) -> str:
        activity = ACTIVITIES.get(name.rstrip("0123456789"), f"running the stage '{name}'")
        step = [stage.name for stage in self.stages].index(name) + 1
        count = len(self.stages)
        return f"Step {step} of {count}, {activity}" if count > 1 else activity.capitalize()

    def _estimate(self, name: str, rounds_done: int, metrics: Sequence[str]) -> str:
        """Return the end of the line, or nothing if no round has been timed or none is left."""
        stage = next(stage for stage in self.stages if stage.name == name)
        rounds, rounds_timed = stage.max_rounds, len(self._round_ends) - 1
        if not rounds_timed or rounds_done >= rounds:
            return ""
        seconds_per_round = (self._round_ends[-1] - self._round_ends[0]) / rounds_timed
        left = format_duration(seconds_per_round * (rounds - rounds_done))
        may_end_early = type(stage).is_done is not Stage.is_done
        about, at_most = ("up to", "at most ") if may_end_early else ("about", "")
        scope = "" if stage is self.stages[-1] else " in this step"
        details = "; ".join([f"{name}, round {rounds_done + 1} of {at_most}{rounds}", *metrics])
        return f": {about} {left} left{scope} ({details})"

    def _update_line(self, line: str) -> None:
        text = Text(line)
        text.truncate(self._console.width - 3, overflow="ellipsis")  # The spinner needs room.
        if self._status is None:
            self._status = self._console.status(text, spinner="line", refresh_per_second=4)
            self._status.start()
        self._status.update(text)


def format_duration(seconds: float) -> str:
    """Return a duration, rounded up to seconds or minutes, or else in hours."""
    if seconds < 90:
        return f"{max(math.ceil(seconds), 1)} s"
    return f"{math.ceil(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
