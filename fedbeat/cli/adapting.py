"""`fedbeat adapt`."""

import argparse

from fedbeat.cli.main import COMMANDS
from fedbeat.runs.run import Run


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("run", metavar="RUN", type=Run, help="A simulation's or a site's folder.")
    parser.add_argument("--data.source", dest="source", help="The data, if it has moved.")
    given = parser.parse_args(arguments)
    # Only now, so that help need not wait for Lightning.
    from fedbeat.inference.adapting.adapt import adapt
    from fedbeat.inference.adapting.table import print_choices
    from fedbeat.inference.loading import moved_data
    from fedbeat.reports.terminal import warn_outside_guarantee

    print_choices(adapt(given.run, moved_data(given.run, given.source)))
    if given.run.has_epsilon:
        print("The joint model did train on them, but ε keeps it from learning much of any row.")
    warn_outside_guarantee(given.run, "A model that is adapted or trained alone")
