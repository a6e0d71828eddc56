"""`fedbeat report`."""

import argparse
from pathlib import Path

from fedbeat.cli.main import COMMANDS
from fedbeat.errors import require


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("runs", metavar="RUN", nargs="+", help="The folder of a run or comparison.")
    parser.add_argument("--output", type=Path, default="report.html", help="The page to write.")
    given = parser.parse_args(arguments)
    require(
        given.output.suffix.lower() in (".html", ".htm"),
        f"--output must end in .html, and {given.output} does not.",
    )
    from fedbeat.results.report import report  # Help need not wait for matplotlib.

    print(f"Wrote {report(*given.runs, output=given.output)}")
