"""`fedbeat serve`."""

import argparse
from functools import partial
from pathlib import Path

from fedbeat.cli.sites import (
    has_begun_unmasked,
    make_connection_parser,
    require_sites_extra,
    with_secure_default,
)
from fedbeat.errors import require
from fedbeat.sites.address import Address


def main(command: str, arguments: list[str]) -> None:
    parser = make_connection_parser(command)
    parser.add_argument("--sites", type=int, help="How many to wait for. By default one a key.")
    parser.add_argument(
        "--timeout", type=float, default=600, help="Seconds that a site has for a reply."
    )
    parser.add_argument(
        "--max_reply_mb", type=float, default=1024, help="The largest reply to take, in MiB."
    )
    args, fit_flags = parser.parse_known_args(arguments)
    address = Address.parse(args.address)
    address.protection(args.keys is not None, args.insecure)  # This refuses wrong flags.
    require_sites_extra()
    _serve(address, args, fit_flags)


def _serve(address: Address, args: argparse.Namespace, fit_flags: list[str]) -> None:
    from fedbeat.cli.arguments import stated_option, stored_config_flags
    from fedbeat.cli.ending import print_ending
    from fedbeat.cli.experiment import Experiment
    from fedbeat.federation.trainer import new_run_dir
    from fedbeat.reports.terminal import print_run
    from fedbeat.sites.certificates import load_coordinator_tls
    from fedbeat.sites.connection.listener import listen_for_sites
    from fedbeat.sites.coordinator import SOURCE_AT_SITES, Coordinator
    from fedbeat.sites.keys import load_public_keys

    site_count = args.sites
    if args.keys:
        load_coordinator_tls(args.keys)  # A wrong certificate shows before a run is begun.
        if site_count is None:
            site_count = len(load_public_keys(args.keys))
    require(site_count is not None, "Say with --sites how many sites to wait for.")
    listen = partial(listen_for_sites, insecure=args.insecure)
    coordinator = Coordinator(
        address, site_count, args.keys, args.timeout, args.max_reply_mb, listen
    )
    flags = [*stored_config_flags(fit_flags), *fit_flags]
    flags = with_secure_default(flags, not has_begun_unmasked(stated_option(flags, "run_dir")))
    experiment = Experiment(["--data.source", SOURCE_AT_SITES, *flags, "--trainer.devices", "1"])
    method, data, network = experiment.parts
    config = experiment.config
    require(not config.from_run, "--from_run does not work between sites.")
    run_dir = Path(config.run_dir or new_run_dir(method))
    print(f"The run is in {run_dir}", flush=True)
    run = coordinator.serve(
        experiment.trainer, method, data, network, config.seed_everything, run_dir, config.init_from
    )
    print_run(run)
    print_ending(run)
