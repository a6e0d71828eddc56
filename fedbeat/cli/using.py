"""`predict`, `audit` and `export`."""

import argparse
from pathlib import Path
from typing import Any

import fedbeat
from fedbeat.cli.main import COMMANDS, OVERWRITE_HELP
from fedbeat.errors import require
from fedbeat.files import write_csv
from fedbeat.inference.outputs import require_harmless
from fedbeat.overwriting import Outputs
from fedbeat.runs.choices import kept_model
from fedbeat.runs.run import Run

READING = (
    "encoding",
    "decimal",
    "text_column",
    "image_column",
    "id_column",
    "client_column",
    "sheet",
    "date_order",
)
SWITCH: dict[str, Any] = {
    "type": str.lower,
    "choices": ["true", "false"],
    "nargs": "?",
    "const": "true",
}


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("run", metavar="RUN", type=Run, help="The run's folder.")
    default = {"predict": "predictions.csv", "audit": "audit.csv", "export": "model.onnx"}[command]
    parser.add_argument("--output", type=Path, default=default, help=f"By default {default}.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    if command == "audit":
        parser.add_argument("--data.source", dest="source", help="The data, if it has moved.")
        parser.add_argument(
            "--with_inputs", **SWITCH, help="Add each row's text or features to the CSV file."
        )
        parser.add_argument(
            "--count", type=int, default=1000, help="The suspects on a page, with --output X.html."
        )
    else:
        parser.add_argument(
            "--client", help="Whose model: the one that `adapt` has kept, or its own weights."
        )
    if command == "predict":
        parser.add_argument("--input", required=True, help="As --data.source, without labels.")
        parser.add_argument("--probabilities", **SWITCH, help="Add a column p_<class> for each.")
        parser.add_argument(
            "--threshold",
            type=float,
            help="With two classes, choose the second in their order from this probability on.",
        )
        for name in READING:
            parser.add_argument(f"--data.{name}", dest=name, help="If it is not the run's.")
    given = parser.parse_args(arguments)
    suffixes = [Path(default).suffix, *[".html"] * (command == "audit")]
    require(
        given.output.suffix.lower() in suffixes, f"--output must end in {' or '.join(suffixes)}."
    )
    require_harmless(
        given.output, given.run, getattr(given, "input", None) or getattr(given, "source", None)
    )
    Outputs(command, given.overwrite).require_replaceable(given.output)
    {"predict": _predict, "audit": _audit, "export": _export}[command](given)


def _predict(given: argparse.Namespace) -> None:
    options = {name: value for name in READING if (value := getattr(given, name))}
    predictor = fedbeat.Predictor(given.run, given.client, **options)
    rows = predictor(given.input, given.probabilities == "true", given.threshold)
    if given.threshold is not None:
        print(f"'{predictor.classes[1]}' is chosen from a probability of {given.threshold:g} on.")
    with Outputs("predict", given.overwrite).replacing(given.output):
        write_csv(given.output, rows, private=True)
    print(f"Wrote {len(rows):,} predictions to {given.output}")


def _audit(given: argparse.Namespace) -> None:
    from fedbeat.cli.auditing import run_audit

    run_audit(given)


def _export(given: argparse.Namespace) -> None:
    path = fedbeat.export(given.run, given.output, given.client, given.overwrite)
    print(f"Wrote {path}, checked against ONNX Runtime, and {path.with_suffix('.json')}")
    if given.client:
        from fedbeat.reports.terminal import warn_outside_guarantee

        if kept_model(given.run, given.client) != "joint":
            warn_outside_guarantee(given.run, "This client's own model")
