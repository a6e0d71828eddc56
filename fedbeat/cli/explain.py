"""`fedbeat explain`."""

import fedbeat
from fedbeat.cli.command import CLIENT_HELP, make_output_parser, require_writable_output
from fedbeat.files import write_csv
from fedbeat.overwriting import Outputs
from fedbeat.reports.terminal import warn_outside_guarantee

SHOWN_COLUMNS = 10


def main(command: str, arguments: list[str]) -> None:
    parser = make_output_parser(command, "why.csv")
    parser.add_argument("--client", help=CLIENT_HELP)
    parser.add_argument("--data.source", dest="source", help="The data, if it has moved.")
    parser.add_argument(
        "--data.test", dest="test", help="Unseen labelled rows, in place of the run's own."
    )
    args = parser.parse_args(arguments)
    require_writable_output(command, args, [".csv"], args.test or args.source)

    explanation = fedbeat.explain(args.run, args.source, args.test, args.client)
    warn_outside_guarantee(args.run, "The explanation")
    rows = [
        {
            key: cell if key == "column" else float(f"{cell:.6g}")
            for key, cell in vars(found).items()
        }
        for found in explanation.importances
    ]
    with Outputs(command, args.overwrite).replacing(args.output):
        write_csv(args.output, rows)
    print(explanation.describe())
    for found in explanation.importances[:SHOWN_COLUMNS]:
        print(f"{found.importance:9.4f} ± {found.high - found.importance:.4f}  {found.column}")
    print(f"Wrote {args.output}")
