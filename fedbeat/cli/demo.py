"""`fedbeat demo`."""

import argparse
from pathlib import Path

from fedbeat.cli.compare import run_file
from fedbeat.cli.configs import SHIPPED
from fedbeat.cli.main import COMMANDS, OVERWRITE_HELP
from fedbeat.overwriting import Outputs
from fedbeat.reports.terminal import print_comparison


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("--run_dir", type=Path, default="runs/demo", help="Where the runs live.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    given = parser.parse_args(arguments)
    page = given.run_dir / "report.html"
    outputs = Outputs("demo", given.overwrite, given.run_dir)
    outputs.require_replaceable(page)
    print(
        "Five clients hold handwritten digits, and about 30% of their labels are wrong.", flush=True
    )
    comparison = run_file(
        str(SHIPPED / "compare" / "demo.yaml"), given.run_dir, overwrite=given.overwrite
    )
    print_comparison(comparison)
    from fedbeat.reports.report import report  # Help need not wait for matplotlib.

    with outputs.replacing(page):
        report(comparison, output=page, overwrite=True)
    print(f"For the plots, open {page.absolute().as_uri()}")
