"""`fedbeat dashboard`."""

from fedbeat.cli.command import make_parser
from fedbeat.reports.dashboard import save_workspace
from fedbeat.runs.metrics import HEADLINES


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command)
    parser.add_argument("--entity", help="The W&B user or team. By default your own default.")
    parser.add_argument("--project", default="fedbeat", help="The project that holds the runs.")
    parser.add_argument("--group", help="Show one comparison alone, by the name of its folder.")
    parser.add_argument(
        "--target", choices=list(HEADLINES), default="classes", help="What the runs predict."
    )
    args = parser.parse_args(arguments)
    url = save_workspace(args.entity, args.project, args.group, args.target)
    print(f"The dashboard is at {url}")
