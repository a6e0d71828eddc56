"""`fedbeat join`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedbeat.cli.command import BOOLEAN_FLAG
from fedbeat.cli.sites import (
    build_method,
    has_begun_unmasked,
    make_connection_parser,
    require_sites_extra,
    stated_secure,
    with_secure_default,
)
from fedbeat.errors import UserError
from fedbeat.sites.address import Address


def main(command: str, arguments: list[str]) -> None:
    parser = make_connection_parser(command)
    parser.epilog = f"{parser.epilog} Those under --trainer.privacy are this site's limits."
    parser.add_argument(
        "--name", help="By default that of this site's key, or the `client` value in its data."
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CLASS_PATH",
        help="A class of your own that the coordinator may ask for. May be repeated.",
    )
    parser.add_argument(
        "--dry_run",
        choices=["true", "false"],
        type=str.lower,
        help="Connect to nobody. Play the run that these flags describe, and show what would "
        "leave this site.",
    )
    parser.add_argument(
        "--labels_are_right",
        **BOOLEAN_FLAG,
        help="Go on with this site's labels, although they contradict the other sites'.",
    )
    parser.add_argument(
        "--reopen",
        **BOOLEAN_FLAG,
        help="Take part again in a finished run, which the coordinator has given more rounds.",
    )
    parser.add_argument(
        "--ledger",
        type=Path,
        default="~/.fedbeat/ledger.sqlite",
        help="The file that keeps the ε of all this site's runs. [%(default)s]",
    )
    parser.add_argument(
        "--max_order_mb", type=float, default=4096, help="The largest message to take, in MiB."
    )
    args, fit_flags = parser.parse_known_args(arguments)
    address = Address.parse(args.address)
    if args.dry_run != "true":
        address.protection(args.keys is not None, args.insecure)  # This refuses wrong flags.
    require_sites_extra()
    _join(address, args, fit_flags)


def _join(address: Address, args: argparse.Namespace, fit_flags: list[str]) -> None:
    from fedbeat.cli.ending import print_ending
    from fedbeat.cli.experiment import DEFAULT_METHOD, Experiment, make_trainer
    from fedbeat.cli.update_output import finish_site_update
    from fedbeat.data.pipeline import read_labelled
    from fedbeat.data.readers.dispatch import is_available
    from fedbeat.federation.tracking.progress import ProgressDisplay
    from fedbeat.federation.transport.devices import torch_threads
    from fedbeat.inference.adapting.pending import adapt_pending
    from fedbeat.methods.stages.outvoting import set_insistence
    from fedbeat.reports.terminal import print_result
    from fedbeat.runs.lock import locked
    from fedbeat.runs.run import client_folder
    from fedbeat.settings import plain
    from fedbeat.sites.connection.dialing import Route
    from fedbeat.sites.connection.reconnecting import answer_coordinator
    from fedbeat.sites.consent import Consent
    from fedbeat.sites.dry_run import dry_run
    from fedbeat.sites.keys import load_public_keys, name_of_site_key
    from fedbeat.sites.outcome_kind import SiteOutcome
    from fedbeat.sites.site import Site, introduce, name_in_data
    from fedbeat.sites.site_folder import SiteFolder
    from fedbeat.sites.status import Activity, publish_status

    route = (
        None
        if args.dry_run == "true"
        else Route.of(address, args.keys, args.insecure, args.max_order_mb)
    )
    # The method in a site's folder is the coordinator's, and must not pass for the site's own.
    flags = with_secure_default([*fit_flags, "--trainer.devices", "1"])
    experiment = Experiment(flags, DEFAULT_METHOD)
    method, data, network = experiment.parts
    config, limits = experiment.config, experiment.trainer.privacy
    key_name = name_of_site_key(args.keys) if args.keys else None
    name, data_error = args.name or key_name, None
    outcome: SiteOutcome | None = None
    try:
        name, outcome = introduce(data, name, limits)
    except UserError as error:
        if data.schema or route is None or not is_available(data.source):
            raise
        name, data_error = name or name_in_data(read_labelled(data)), error
        print(
            f"Unless the coordinator has a schema or an outcome that settles it: {error}",
            flush=True,
        )

    def trainer_with(**overrides: Any) -> Any:
        return make_trainer({**experiment.trainer_options, **overrides})

    def make_site(folder: SiteFolder, consent: Consent) -> Site:
        specs = plain({"method": method, "network": network})
        return Site(
            folder,
            outcome,
            data,
            trainer_with,
            specs,
            args.allow,
            build_method,
            consent,
            config.init_from,
        )

    def make_stand_in(path: Path, name: str) -> Site:
        return make_site(SiteFolder(path, name), Consent(limits, None, path / "ledger.sqlite"))

    run_dir = Path(config.run_dir or f"runs/site-{client_folder(Path(), name).name}")
    goes_on_unmasked = stated_secure(fit_flags) is None and has_begun_unmasked(run_dir)
    if route is None:
        if goes_on_unmasked:
            print(f"{run_dir} holds a run without secure sums, so this dry run has none either.")
            limits = replace(limits, secure=False) if limits and limits.epsilon else None
        trainer = trainer_with(progress=False, logger=None, privacy=limits)
        print(
            "A dry run: nothing is sent or kept. Copies of this site stand in for the others, "
            "without keys. It takes as long as training does. The output holds private data.\n",
            flush=True,
        )
        site_count = len(load_public_keys(args.keys)) if key_name else None
        seed = config.seed_everything
        print(dry_run(name, make_stand_in, trainer, experiment.parts, seed, site_count))
        return
    activity = Activity()
    with locked(run_dir), publish_status(run_dir, f"Site {name}", activity):
        folder = SiteFolder(run_dir, name)
        if args.labels_are_right:
            set_insistence(run_dir, name, args.labels_are_right == "true")
        unmasked_run = folder.run.data["run_id"] if goes_on_unmasked else None
        consent = Consent(limits, args.keys, args.ledger.expanduser(), unmasked_run)
        site = make_site(folder, consent)
        if args.reopen == "true" or not folder.is_finished:
            display = ProgressDisplay()
            site.display = display if experiment.trainer.progress else None
            try:
                with torch_threads(experiment.trainer.devices.layout(1)[1]):
                    answer_coordinator(site, route, activity, data_error)
            finally:
                display.teardown()
    print(f"The run is done. Site {name} has the model in {run_dir}")
    print(f"What left this site is listed in {site.record.path}")
    print_result(folder.run)
    if config.init_from:
        finish_site_update(run_dir, config.init_from)
    else:
        adapt_pending(folder.run)
    print_ending(folder.run)
