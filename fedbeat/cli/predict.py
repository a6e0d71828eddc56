"""`fedbeat predict`."""

import fedbeat
from fedbeat.cli.command import (
    BOOLEAN_FLAG,
    CLIENT_HELP,
    make_output_parser,
    require_writable_output,
)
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
    parser.add_argument("--probabilities", **BOOLEAN_FLAG, help="Add a column p_<class> for each.")
    parser.add_argument(
        "--threshold",
        type=float,
        help="With two classes, choose the second in their order from this probability on.",
    )
    for name in READING_OPTIONS:
        parser.add_argument(f"--data.{name}", dest=name, help="If it is not the run's.")
    args = parser.parse_args(arguments)
    require_writable_output(command, args, [".csv"], args.input)

    options = {name: getattr(args, name) for name in READING_OPTIONS if getattr(args, name)}
    predictor = fedbeat.Predictor(args.run, args.client, **options)
    rows = predictor(args.input, args.probabilities == "true", args.threshold)
    if args.threshold is not None:
        print(f"'{predictor.classes[1]}' is chosen from a probability of {args.threshold:g} on.")
    with Outputs(command, args.overwrite).replacing(args.output):
        write_csv(args.output, rows, private=True)
    print(f"Wrote {len(rows):,} predictions to {args.output}")
