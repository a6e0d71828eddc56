"""The last lines of `fit`, `serve` and `join`: the warnings that matter, and the next commands."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from fedbeat.inference.trained_model import TrainedModel
from fedbeat.cli.terminal import summarize_warnings
from fedbeat.reports.wrong_labels import BUDGET
from fedbeat.runs.run import Run


def print_ending(run: Run) -> None:
    if warnings := summarize_warnings():
        print("\nWarnings", *(f"- {warning}" for warning in warnings), sep="\n  ")
    print("\nNext")
    for purpose, arguments in _next_commands(run):
        print(f"  {purpose}:\n    {shlex.join(['fedbeat', *arguments])}")


def _next_commands(run: Run) -> Iterator[tuple[str, list[str]]]:
    """Yield what to do next with this run, and the arguments that do it."""
    folder, summary = _as_argument(run.path), run.summary
    if not summary["finished"]:
        yield "Run the remaining stages", ["fit", "--run_dir", folder]
        return
    has_coefficients = (run.path / "coefficients.csv").exists()
    subject = "the coefficients and their intervals" if has_coefficients else "the result in full"
    yield f"See {subject}", ["report", folder, "--output", "report.html"]
    if run.data["role"] == "coordinator":  # It has no rows to check or to predict.
        return
    if summary["noise"]["estimate"] is None and summary["noise_rate"] is None:
        purpose = f"Check {BUDGET} labels, to learn how many are wrong"
        yield purpose, ["audit", folder, "--budget", str(BUDGET), "--output", "check.html"]
    options = run.config["data"]
    rows = options["test"] or options["source"]
    if isinstance(rows, str) and os.path.exists(rows):  # It is no named set, such as `digits`.
        arguments = ["predict", folder, "--input", _as_argument(rows), *_prediction_flags(run)]
        if run.data["role"] != "site" and TrainedModel(run).is_personal:
            arguments.append(f"--client={next(iter(run.data['clients']))}")
        yield "Predict, with your new rows as --input", arguments


def _prediction_flags(run: Run) -> list[str]:
    """Return the flags that make `predict` give probabilities, if the target has any."""
    if times := (run.data["description"].get("outcome") or {}).get("times"):
        return ["--times", f"{times[len(times) // 2]:.10g}"]
    return [] if run.target == "number" else ["--probabilities", "true"]


def _as_argument(path: str | Path) -> str:
    """Return a path that cannot be taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
