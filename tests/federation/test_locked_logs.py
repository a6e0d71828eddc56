"""On Windows, a file that Excel has open can be read, but neither replaced nor added to."""

import os
import random
from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.files import append_csv, publish_log, read_log
from tests.own import read_rows, write_patients
from tests.runs import figures_by_round, fit


@pytest.fixture
def locked(monkeypatch):
    """The names of the files that are open in Excel."""
    names, replace, open_file = set(), os.replace, Path.open

    def refuse_if_locked(path):
        if Path(path).name in names and Path(path).exists():
            raise PermissionError(13, "Access is denied", str(path))

    def replace_unless_locked(source, target):
        Path(source).stat()
        refuse_if_locked(target)
        replace(source, target)

    def open_unless_locked(path, mode="r", *arguments, **options):
        if not mode.startswith("r"):
            refuse_if_locked(path)
        return open_file(path, mode, *arguments, **options)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    monkeypatch.setattr(Path, "open", open_unless_locked)
    return names


class Interrupt:
    def on_round_end(self, row):
        if row["round"] == 2:
            raise KeyboardInterrupt


def test_a_locked_metrics_file_ends_no_run_and_loses_no_row(locked, caplog):
    write_patients("d.csv", count=60)
    parts = fb.FedAvg(fb.Plan(rounds=4, max_steps=1)), fb.FederatedData("d.csv")
    undisturbed = fit(*parts)
    locked.add("metrics.csv")
    with pytest.raises(KeyboardInterrupt):
        fit(*parts, callbacks=[Interrupt()], run_dir="r")
    run = fit(*parts, run_dir="r")
    assert run.summary["finished"] and not read_rows("r/metrics.csv")
    assert figures_by_round(run) == figures_by_round(undisturbed)
    assert caplog.text.count("metrics.csv is locked") == 1
    locked.clear()
    fit(*parts, run_dir="r")
    assert [row["round"] for row in read_rows("r/metrics.csv")] == ["1", "2", "3", "4"]
    assert not any(run.path.glob(".metrics*"))


@pytest.mark.parametrize("seed", range(5))
def test_a_log_keeps_every_row_in_order_whenever_it_is_locked(locked, seed):
    draw, path, lines = random.Random(seed), Path("sent.csv"), ["cell"]
    for number in range(20):
        locked.add(path.name) if draw.random() < 0.5 else locked.clear()
        lines.append(f"{number}{'ö' * (draw.random() < 0.1)}")
        append_csv(path, [{"cell": lines[-1]}])
        assert read_log(path).splitlines() == lines
    locked.clear()
    publish_log(path)
    assert path.read_text("utf-8-sig").splitlines() == lines and list(Path().iterdir()) == [path]
