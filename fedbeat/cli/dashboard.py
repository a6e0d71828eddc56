"""`fedbeat dashboard`."""

import argparse

from fedbeat.cli.main import COMMANDS
from fedbeat.reports.dashboard import save_workspace


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("--entity", help="The W&B user or team. By default your own default.")
    parser.add_argument("--project", default="fedbeat", help="The project that holds the runs.")
    parser.add_argument("--group", help="Show one comparison alone, by the name of its folder.")
    given = parser.parse_args(arguments)
    print(f"The dashboard is at {save_workspace(given.entity, given.project, given.group)}")
