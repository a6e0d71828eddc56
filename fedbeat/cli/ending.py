"""The last lines of `fit`, `serve` and `join`: the warnings that matter, and the next commands."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from fedbeat.cli.terminal import summarize_warnings
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.reports.wrong_labels import BUDGET
from fedbeat.runs.coefficients import Coefficients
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
    subject = "the coefficients as a forest plot" if Coefficients.of(run) else "the result in full"
    yield f"See {subject}", ["report", folder, "--output", "report.html"]
    if run.data["role"] == "coordinator":  # It has no rows to check or to predict.
        return
    model = TrainedModel(run)
    if summary["noise"]["estimate"] is None and summary["noise_rate"] is None:
        purpose = f"Check {BUDGET} labels, to learn how many are wrong"
        yield purpose, ["audit", folder, "--budget", str(BUDGET), "--output", "check.html"]
    elif model.description.columns and model.description.held_out:
        yield "See which columns matter", ["explain", folder, "--output", "why.csv"]
    if (file := _example_file(run)) is not None:
        arguments = ["predict", folder, "--input", _as_argument(file), *_prediction_flags(run)]
        clients = list(run.data["clients"])
        if run.data["role"] != "site" and (file.stem in clients or model.is_personal):
            arguments.append(f"--client={file.stem if file.stem in clients else clients[0]}")
        yield "Predict, with your new rows as --input", arguments


def _example_file(run: Run) -> Path | None:
    """Return one file of the run's data, if it has files: the test rows, or else a client's."""
    options = run.config["data"]
    place = options["test"] or options["source"]
    if not isinstance(place, str) or not Path(place).exists():
        return None
    if Path(place).is_file():
        return Path(place)
    files = {file.stem: file for file in Path(place).iterdir() if file.is_file()}
    return next((files[name] for name in ("test", *run.data["clients"]) if name in files), None)


def _prediction_flags(run: Run) -> list[str]:
    """Return the flags that make `predict` give probabilities, if the target has any."""
    if times := (run.data["description"].get("outcome") or {}).get("times"):
        return ["--times", f"{times[len(times) // 2]:.10g}"]
    return [] if run.target == "number" else ["--probabilities", "true"]


def _as_argument(path: Path) -> str:
    """Return a path, from the working folder if it lies there, that cannot pass for a flag."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith("-") else text
