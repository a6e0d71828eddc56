"""`fedbeat predict`."""

import re

import fedbeat
from fedbeat.cli.command import (
    BOOLEAN_FLAG,
    CLIENT_HELP,
    make_output_parser,
    require_writable_output,
)
from fedbeat.errors import UserError
from fedbeat.files import write_csv
from fedbeat.overwriting import Outputs

# The options under `--data` in which new inputs may differ from the run's data.
READING_OPTIONS = (
    *("encoding", "decimal", "text_column", "image_column", "id_column", "client_column"),
    *("sheet", "date_order", "mapping"),
)


def main(command: str, arguments: list[str]) -> None:
    parser = make_output_parser(command, "predictions.csv")
    parser.add_argument("--client", help=CLIENT_HELP)
    parser.add_argument("--input", required=True, help="As --data.source, without labels.")
    parser.add_argument(
        "--probabilities", **BOOLEAN_FLAG, help="Add p_<name> for each class or label."
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="Choose the second of two classes, or any of several labels, from this probability.",
    )
    parser.add_argument(
        "--times",
        metavar="TIME",
        nargs="+",
        action="extend",
        default=[],
        help="For survival, add the probability of no event by each time, as in --times 365 730.",
    )
    parser.add_argument(
        "--reasons",
        metavar="COUNT",
        type=int,
        default=0,
        help="Add the columns that moved each prediction most, and by how much.",
    )
    for name in READING_OPTIONS:
        parser.add_argument(f"--data.{name}", dest=name, help="If it is not the run's.")
    args = parser.parse_args(arguments)
    require_writable_output(command, args, [".csv"], args.input)
    times = _parse_times(args.times)

    options = {name: getattr(args, name) for name in READING_OPTIONS if getattr(args, name)}
    predictor = fedbeat.Predictor(args.run, args.client, **options)
    rows = predictor(args.input, args.probabilities == "true", args.threshold, times, args.reasons)
    if args.threshold is not None:
        chosen = f"'{predictor.classes[1]}'" if args.run.target == "classes" else "A label"
        print(f"{chosen} is chosen from a probability of {args.threshold:g} on.")
    with Outputs(command, args.overwrite).replacing(args.output):
        write_csv(args.output, rows, private=True)
    print(f"Wrote {len(rows):,} predictions to {args.output}")


def _parse_times(words: list[str]) -> list[float]:
    """Read `365 730`, `365,730` or `[365, 730]`."""
    text = " ".join(words)
    try:
        return [float(word) for word in re.findall(r"[^\s,\[\]]+", text)]
    except ValueError:
        raise UserError(f"--times takes numbers, as in --times 365 730, and not {text}.") from None
