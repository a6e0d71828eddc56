"""What the terminal shows while a run goes on. The clock is a pretend one."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import fedbeat as fb
from fedbeat.federation.tracking import progress


@dataclass
class Fixed(fb.Stage):
    name: str
    rounds: int = 1

    def round(self, server, state):
        return state


class EndingEarly(Fixed):
    max_rounds = 4

    def is_done(self, state):
        return False


@pytest.fixture
def play(monkeypatch, capsys):
    """Play the first stage's rounds, which take these seconds. Returns the lines."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(stages, seconds, done=0):
        display, name = progress.ProgressDisplay(stages), stages[0].name
        display.on_stage_start(name, stages[0].rounds, done)
        for round, duration in enumerate(seconds, done + 1):
            clock.now += duration
            display.on_round_end({"stage": name, "round": round, "loss": 0.5})
        display.teardown()
        return capsys.readouterr().err.splitlines()

    return run


def test_the_time_left_counts_only_rounds_played_since_resuming(play):
    assert play([Fixed("train", 20)], [60], done=9) == [
        "Training.",
        "Training: about 10 min left (train, round 11 of 20; loss 0.5).",
    ]


def test_a_stage_that_may_end_early_gives_a_bound_for_that_step(play):
    _, line = play([EndingEarly("mine", 60), Fixed("blend")], [10])
    assert line.startswith("Step 1 of 2, running the stage 'mine': up to 30 s left in this step")


def test_a_log_gets_few_lines_for_many_rounds(play):
    # At the start, and after 5, 15, 35, 75, 155, 315 and 635 seconds.
    assert len(play([Fixed("train", 1000)], [1] * 1000)) == 8
