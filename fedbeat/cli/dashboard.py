"""`fedbeat dashboard`."""

from fedbeat.cli.command import make_parser
from fedbeat.reports.dashboard import save_workspace


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command)
    parser.add_argument("--entity", help="The W&B user or team. By default your own default.")
    parser.add_argument("--project", default="fedbeat", help="The project that holds the runs.")
    parser.add_argument("--group", help="Show one comparison alone, by the name of its folder.")
    args = parser.parse_args(arguments)
    print(f"The dashboard is at {save_workspace(args.entity, args.project, args.group)}")
