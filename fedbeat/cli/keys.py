"""`fedbeat keys`."""

from pathlib import Path

from fedbeat.cli.command import make_parser
from fedbeat.cli.sites import require_sites_extra


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command, allow_abbrev=False)
    parser.add_argument("sites", metavar="SITE", nargs="+", help="The sites' names.")
    parser.add_argument("--output", type=Path, default="keys", help="A new folder.")
    parser.add_argument(
        "--host",
        action="append",
        default=["127.0.0.1", "localhost"],
        help="A name or IP address by which sites reach the coordinator. May be repeated.",
    )
    args = parser.parse_args(arguments)
    require_sites_extra()
    from fedbeat.sites.keys import COORDINATOR_FOLDER, make_keys

    make_keys(args.output, args.sites, args.host)
    print(f"Wrote {args.output / COORDINATOR_FOLDER}, and beside it a folder to give to each site.")
