"""`fedbeat demo`."""

from pathlib import Path

from fedbeat.cli.command import OVERWRITE_HELP, make_parser
from fedbeat.cli.compare import run_file
from fedbeat.cli.configs import SHIPPED
from fedbeat.overwriting import Outputs
from fedbeat.reports.terminal import print_comparison


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command)
    parser.add_argument("--run_dir", type=Path, default="runs/demo", help="Where the runs live.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    args = parser.parse_args(arguments)
    page = args.run_dir / "report.html"
    outputs = Outputs("demo", args.overwrite, args.run_dir)
    outputs.require_replaceable(page)
    print(
        "Five clients hold handwritten digits, and about 30% of their labels are wrong.", flush=True
    )
    comparison = run_file(
        str(SHIPPED / "compare" / "demo.yaml"), args.run_dir, overwrite=args.overwrite
    )
    print_comparison(comparison)
    from fedbeat.reports.report import report  # Help need not wait for matplotlib.

    with outputs.replacing(page):
        report(comparison, output=page, overwrite=True)
    print(f"For the plots, open {page.absolute().as_uri()}")
