"""`fedbeat report`."""

import argparse
from pathlib import Path

import fedbeat
from fedbeat.cli.main import COMMANDS
from fedbeat.errors import require

MOST_SUSPECTS = 10_000


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("runs", metavar="RUN", nargs="+", help="The folder of a run or comparison.")
    parser.add_argument("--output", type=Path, default="report.html", help="The page to write.")
    parser.add_argument(
        "--gallery",
        metavar="COUNT",
        type=int,
        nargs="?",
        const=48,
        default=0,
        help="Show one run's most suspect samples, 48 by default. They are private data.",
    )
    given = parser.parse_args(arguments)
    require(
        given.output.suffix.lower() in (".html", ".htm"),
        f"--output must end in .html, and {given.output} does not.",
    )
    require(
        0 <= given.gallery <= MOST_SUSPECTS, f"--gallery shows up to {MOST_SUSPECTS:,} samples."
    )
    require(not given.gallery or len(given.runs) == 1, "--gallery needs exactly one run.")
    gallery = fedbeat.audit(given.runs[0]).gallery(given.gallery) if given.gallery else []
    print(f"Wrote {fedbeat.report(*given.runs, output=given.output, gallery=gallery)}")
