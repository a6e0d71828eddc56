"""`fedbeat report`."""

import logging
from dataclasses import replace
from pathlib import Path

import fedbeat
from fedbeat.cli.command import OVERWRITE_HELP, make_parser
from fedbeat.errors import UserError, require
from fedbeat.reports.combine import gather
from fedbeat.reports.evaluation import Evaluation, Goal, score_sets
from fedbeat.reports.gallery import MAX_SUSPECTS, Suspect
from fedbeat.reports.thresholds import describe_goal
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command)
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
    for metric in ("recall", "precision"):
        parser.add_argument(
            f"--{metric}",
            metavar="SHARE",
            type=float,
            action="append",
            default=[],
            help=f"For two classes, find the threshold that reaches this {metric}, such as 0.9.",
        )
    parser.add_argument(
        "--subgroup", metavar="COLUMN", help="Show the results by this column, such as sex or age."
    )
    parser.add_argument("--data.source", dest="source", help="One run's data, if it has moved.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    args = parser.parse_args(arguments)
    require(0 <= args.gallery <= MAX_SUSPECTS, f"--gallery shows up to {MAX_SUSPECTS:,} samples.")
    require(not args.gallery or len(args.runs) == 1, "--gallery needs exactly one run.")
    goals = [Goal("recall", share) for share in args.recall]
    goals += [Goal("precision", share) for share in args.precision]
    for goal in goals:
        require(0 < goal.share <= 1, f"--{goal.metric} is above 0 and up to 1: 0.9 means 90%.")
    # Only now, so that help need not wait for matplotlib.
    from fedbeat.reports.report import require_writable_page, single_real_run, write_report

    require_writable_page(args.output, args.overwrite)
    gallery = _find_suspects(Run(args.runs[0]), args.source, args.gallery) if args.gallery else []
    comparison = gather(args.runs)
    run = single_real_run(comparison)
    evaluation = replace(_evaluate(run, args.source, args.subgroup), goals=goals)
    if goals:
        _print_thresholds(run, evaluation)
    write_report(comparison, args.output, gallery, evaluation, args.overwrite)
    print(f"Wrote {args.output}")


def _print_thresholds(run: Run | None, evaluation: Evaluation) -> None:
    flags = "--recall and --precision need"
    if run is None:
        raise UserError(f"{flags} one finished run, without simulated noise.")
    classes = run.data["description"]["classes"]
    require(run.target == "classes" and len(classes) == 2, f"{flags} a model of two classes.")
    sets = score_sets(run, evaluation)
    require(
        sets and sets[0].curve_classes,
        f"{flags} scored rows of both classes, and {run.path} has none. Run this where the data "
        "is, or train with --data.test.",
    )
    for goal in evaluation.goals:
        print(describe_goal(sets[0], classes, goal))


def _find_suspects(run: Run, source: str | None, count: int) -> list[Suspect]:
    from fedbeat.inference.run_data import stored_data_options

    return fedbeat.audit(run, stored_data_options(run, source)).gallery(count)


def _evaluate(run: Run | None, source: str | None, subgroup: str | None) -> Evaluation:
    """Score the run's model on its data, if that is at hand. A coordinator has no data."""
    require(run or not subgroup, "--subgroup needs one finished run, without simulated noise.")
    if run is None or run.data["role"] == "coordinator":
        require(
            not subgroup,
            "--subgroup needs the rows, and a coordinator has none. Each site can run this command "
            "on its own run folder.",
        )
        return Evaluation()
    from fedbeat.inference.run_data import stored_data_options
    from fedbeat.inference.trained_model import TrainedModel
    from fedbeat.review.evaluation import evaluate_run

    try:
        return evaluate_run(TrainedModel(run), stored_data_options(run, source), subgroup)
    except UserError as error:
        if subgroup:
            raise
        log.warning("The page has only what the run folder holds. %s", error)
        return Evaluation()
