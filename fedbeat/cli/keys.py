"""`fedbeat keys`."""

import argparse
from pathlib import Path

from fedbeat.cli.command import make_parser
from fedbeat.cli.sites import require_sites_extra
from fedbeat.errors import require

LOOPBACK_HOSTS = ["127.0.0.1", "localhost"]


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command, allow_abbrev=False)
    parser.add_argument(
        "names", metavar="SITE", nargs="*", help="For a trial, make all parties' keys at once."
    )
    parser.add_argument("--site", metavar="NAME", help="Step 1, at each site: make its own key.")
    parser.add_argument(
        "--coordinator",
        metavar="NAME.pub",
        type=Path,
        nargs="+",
        help="Step 2, at the coordinator: make its certificate, and a roster of these public keys.",
    )
    parser.add_argument("--roster", type=Path, help="Step 3, at each site: trust this roster.")
    parser.add_argument("--fingerprint", help="The roster's, as all sites have heard it.")
    parser.add_argument(
        "--host",
        action="append",
        default=[],
        help="A name or IP address by which sites reach the coordinator. May be repeated.",
    )
    parser.add_argument("--output", type=Path, default="keys", help="The folder. [%(default)s]")
    parser.add_argument(
        "--overwrite", action="store_true", help="Let a roster change or drop trusted keys."
    )
    args = parser.parse_args(arguments)
    steps = {"names": _trial, "site": _site, "coordinator": _coordinator, "roster": _confirm}
    chosen = [step for name, step in steps.items() if getattr(args, name)]
    require(
        len(chosen) == 1,
        "Give one of --site, --coordinator and --roster or, for a trial, the sites' names.",
    )
    require_sites_extra()
    chosen[0](args)


def _trial(args: argparse.Namespace) -> None:
    from fedbeat.sites.keys import COORDINATOR_FOLDER, make_keys

    make_keys(args.output, args.names, [*LOOPBACK_HOSTS, *args.host])
    print(f"Wrote {args.output / COORDINATOR_FOLDER}, and beside it a folder to give to each site.")
    print("You have seen every private key. Beyond a trial, each site runs `fedbeat keys --site`.")


def _site(args: argparse.Namespace) -> None:
    from fedbeat.sites.key_roster import start_site

    public_file = start_site(args.output, args.site)
    print(f"Send {public_file} to the coordinator. The rest of {args.output} stays here.")


def _coordinator(args: argparse.Namespace) -> None:
    from fedbeat.sites.key_roster import ROSTER_FILE, assemble_roster

    roster = assemble_roster(args.output, args.coordinator, args.host, args.overwrite)
    print(
        f"Send {args.output / ROSTER_FILE} to {', '.join(roster.sites)}. The rest of {args.output} "
        "stays here.\nRead its fingerprint to all sites at once, by another channel such as a "
        f"call. Each then runs:\n\n    fedbeat keys --roster {ROSTER_FILE} --fingerprint "
        f"{roster.fingerprint}"
    )


def _confirm(args: argparse.Namespace) -> None:
    from fedbeat.sites.key_roster import confirm_roster

    require(
        args.fingerprint,
        "Give the roster's --fingerprint. Take it from a call with the other sites, and not from "
        "the message that brought the roster: all sites must have the same.",
    )
    roster = confirm_roster(args.output, args.roster, args.fingerprint, args.overwrite)
    print(f"This site now trusts the coordinator, and the sites {', '.join(roster.sites)}.")
    print(f"Once all of them have got this far, join with --keys {args.output}.")
