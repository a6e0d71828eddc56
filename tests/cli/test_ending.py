"""The last lines of `fit`: the result, the warnings that matter, and the next commands."""

import logging
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from fedbeat.cli.main import main
from fedbeat.cli.terminal import prepare_output, summarize_warnings
from fedbeat.notices import Minor, Serious, capture_warnings

log = logging.getLogger("fedbeat.anything")


def warn_of_everything():
    log.warning(Minor("Gaps."))
    for round in (1, 2):
        log.warning("Client %s is left out of round %d.", "a\x1b", round)
    log.warning(Serious("The model of %s may be wrong."), "b")


def test_warnings_are_repeated_once_and_most_serious_first():
    prepare_output()
    warn_of_everything()
    assert summarize_warnings() == [
        "The model of b may be wrong.",
        "Client a is left out of round 1.",
    ]
    log.warning("Third.")
    log.warning("Fourth.")
    assert summarize_warnings()[2:] == ["Third.", "More warnings are above."]


def test_the_report_gets_warnings_by_rank():
    with capture_warnings() as warnings:
        warn_of_everything()
    assert (warnings[0], warnings[-1]) == ("The model of b may be wrong.", "Gaps.")


def test_fit_ends_with_a_result_on_named_rows_and_commands_that_can_be_pasted(capsys):
    x = np.random.default_rng(0).normal(size=(80, 3))
    table = pd.DataFrame(x, columns=list("abc")).assign(label=x[:, 0] > 0)
    table.loc[:1, "b"] = table.loc[5:9, "c"] = np.nan
    Path("my data").mkdir()
    table[:40].to_csv("my data/east.csv", index=False)
    table[40:].to_csv("my data/west.csv", index=False)
    flags = ["--data.holdout", "0", "--method.trees", "false", "--trainer.devices", "1"]
    main(["fit", "--data.source", "my data", "--run_dir=-it's", *flags])
    output, error = capsys.readouterr()
    (gaps,) = (line for line in error.splitlines() if "gaps" in line)
    assert "'c' has gaps: 5" in gaps and "'b' (2)" in gaps and "gaps" not in output
    assert "Result\n  On 80 out-of-fold rows, accuracy is" in output
    commands = [shlex.split(line) for line in output.splitlines() if line.startswith("    fedbeat")]
    assert [command[1:3] for command in commands] == [
        [name, "./-it's"] for name in ("report", "audit", "predict")
    ]
    for _, *arguments in commands[1:]:
        main(arguments)
    assert len(pd.read_csv("predictions.csv")) == 40
