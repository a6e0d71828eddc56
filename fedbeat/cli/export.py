"""`fedbeat export`."""

import fedbeat
from fedbeat.cli.command import CLIENT_HELP, make_output_parser, require_writable_output
from fedbeat.runs.choices import kept_model


def main(command: str, arguments: list[str]) -> None:
    parser = make_output_parser(command, "model.onnx")
    parser.add_argument("--client", help=CLIENT_HELP)
    parser.add_argument(
        "--inputs",
        choices=["tensor", "columns"],
        default="tensor",
        help="With columns, a table's model takes each raw column under its name.",
    )
    args = parser.parse_args(arguments)
    require_writable_output(command, args, [".onnx"])

    path = fedbeat.export(args.run, args.output, args.client, args.overwrite, args.inputs)
    print(f"Wrote {path}, checked against ONNX Runtime, and {path.with_suffix('.json')}")
    if args.client and kept_model(args.run, args.client) != "joint":
        from fedbeat.reports.terminal import warn_outside_guarantee

        warn_outside_guarantee(args.run, "This client's own model")
