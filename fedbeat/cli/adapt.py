"""`fedbeat adapt`."""

from fedbeat.cli.command import make_parser
from fedbeat.runs.run import Run


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command)
    parser.add_argument("run", metavar="RUN", type=Run, help="A simulation's or a site's folder.")
    parser.add_argument("--data.source", dest="source", help="The data, if it has moved.")
    args = parser.parse_args(arguments)
    # Only now, so that help need not wait for Lightning.
    from fedbeat.inference.adapting.adapt import adapt
    from fedbeat.inference.adapting.terminal import print_choices
    from fedbeat.inference.run_data import stored_data_options
    from fedbeat.reports.terminal import warn_outside_guarantee

    print_choices(adapt(args.run, stored_data_options(args.run, args.source)))
    if args.run.has_epsilon:
        print("The joint model did train on them, but ε keeps it from learning much of any row.")
    warn_outside_guarantee(args.run, "A model that is adapted or trained alone")
