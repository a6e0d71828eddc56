"""`fedbeat demo`."""

import argparse
from pathlib import Path

from fedbeat.cli.compare import run_file
from fedbeat.cli.configs import SHIPPED
from fedbeat.cli.main import COMMANDS
from fedbeat.results.tables import print_comparison


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("--run_dir", type=Path, default="runs/demo", help="Where the runs live.")
    run_dir = parser.parse_args(arguments).run_dir
    print(
        "Five clients hold handwritten digits, and about 30% of their labels are wrong.", flush=True
    )
    comparison = run_file(str(SHIPPED / "compare" / "demo.yaml"), run_dir)
    print_comparison(comparison)
    from fedbeat.results.report import report  # Help need not wait for matplotlib.

    page = report(comparison, output=run_dir / "report.html")
    print(f"For the plots, open {page.absolute().as_uri()}")
