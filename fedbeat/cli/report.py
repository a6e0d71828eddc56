"""`fedbeat report`."""

import argparse
import logging
from pathlib import Path

import fedbeat
from fedbeat.cli.main import COMMANDS, OVERWRITE_HELP
from fedbeat.errors import UserError, require
from fedbeat.reports.combine import gather
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.gallery import MAX_SUSPECTS, Suspect
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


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
    parser.add_argument("--data.source", dest="source", help="One run's data, if it has moved.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    given = parser.parse_args(arguments)
    require(0 <= given.gallery <= MAX_SUSPECTS, f"--gallery shows up to {MAX_SUSPECTS:,} samples.")
    require(not given.gallery or len(given.runs) == 1, "--gallery needs exactly one run.")
    # Only now, so that help need not wait for matplotlib.
    from fedbeat.reports.report import require_writable_page, single_real_run, write_report

    require_writable_page(given.output, given.overwrite)
    gallery = _gallery(Run(given.runs[0]), given.source, given.gallery) if given.gallery else []
    comparison = gather(given.runs)
    evaluation = _evaluate(single_real_run(comparison), given.source)
    write_report(comparison, given.output, gallery, evaluation, given.overwrite)
    print(f"Wrote {given.output}")


def _gallery(run: Run, source: str | None, count: int) -> list[Suspect]:
    from fedbeat.inference.loading import moved_data

    return fedbeat.audit(run, moved_data(run, source)).gallery(count)


def _evaluate(run: Run | None, source: str | None) -> Evaluation:
    """What the data adds to a run's own metrics, where it is at hand."""
    if run is None or run.data["role"] == "coordinator":
        return Evaluation()
    from fedbeat.inference.loading import moved_data
    from fedbeat.inference.trained import Trained
    from fedbeat.review.scoring import standing_of

    try:
        return standing_of(Trained(run), moved_data(run, source))
    except UserError as error:
        log.warning("The page has only what the run folder holds. %s", error)
        return Evaluation()
