"""`fedbeat audit`."""

from fedbeat.cli.command import BOOLEAN_FLAG, make_output_parser, require_writable_output


def main(command: str, arguments: list[str]) -> None:
    parser = make_output_parser(command, "audit.csv")
    parser.add_argument("--data.source", dest="source", help="The data, if it has moved.")
    parser.add_argument(
        "--with_inputs", **BOOLEAN_FLAG, help="Add each row's text or features to the CSV file."
    )
    parser.add_argument(
        "--budget", type=int, help="Draw so many rows to check: suspects, and a random sample."
    )
    parser.add_argument("--count", type=int, help="The suspects on a page without a budget: 1,000.")
    args = parser.parse_args(arguments)
    require_writable_output(command, args, [".csv", ".html"], args.source)
    from fedbeat.cli.audit_output import run_audit  # Only now, so that help need not wait for it.

    run_audit(args)
