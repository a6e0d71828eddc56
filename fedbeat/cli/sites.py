"""`serve`, `join` and `keys`."""

import argparse
import json
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedbeat.cli.main import COMMANDS
from fedbeat.errors import require
from fedbeat.extras import install_command
from fedbeat.sites.address import DEFAULT_ADDRESS, Address

if TYPE_CHECKING:
    from fedbeat.blueprint import Blueprint
    from fedbeat.federation.stage import Method


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"fedbeat {command}", description=COMMANDS[command][1], allow_abbrev=False
    )
    if command == "keys":
        parser.add_argument("sites", metavar="SITE", nargs="+", help="The sites' names.")
        parser.add_argument("--output", type=Path, default="keys", help="A new folder.")
        parser.add_argument(
            "--host",
            action="append",
            default=["127.0.0.1", "localhost"],
            help="A name or IP address by which sites reach the coordinator. May be repeated.",
        )
        _keys(parser.parse_args(arguments))
        return
    parser.epilog = "Flags of `fit` may follow, such as --config, --run_dir and --data.source."
    parser.add_argument("--address", default=DEFAULT_ADDRESS, help="The coordinator's HOST:PORT.")
    parser.add_argument("--keys", type=Path, help="This end's folder from `fedbeat keys`.")
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="Use no TLS and no keys, and trust anyone. Both ends need it.",
    )
    if command == "serve":
        parser.add_argument("--sites", type=int, help="How many to wait for. By default one a key.")
        parser.add_argument(
            "--timeout", type=float, default=600, help="Seconds that a site has for a reply."
        )
        parser.add_argument(
            "--max_reply_mb", type=float, default=1024, help="The largest reply to take, in MiB."
        )
    else:
        parser.add_argument("--name", help="By default the `client` value in this site's data.")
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
            "--ledger",
            type=Path,
            default="~/.fedbeat/ledger.sqlite",
            help="The file that keeps the ε of all this site's runs. [%(default)s]",
        )
        parser.epilog += " Those under --trainer.privacy are this site's limits."
    given, rest = parser.parse_known_args(arguments)
    given.address = Address.parse(given.address)
    if getattr(given, "dry_run", None) != "true":
        given.address.protection(given.keys is not None, given.insecure)
    _require_extra()
    (_serve if command == "serve" else _join)(given, rest)


def _require_extra() -> None:
    require(
        find_spec("websockets") and find_spec("python_socks"),
        f"Running between sites needs more packages: {install_command('sites')}",
    )


def _keys(given: argparse.Namespace) -> None:
    _require_extra()
    from fedbeat.sites.keys import COORDINATOR, make_keys

    make_keys(given.output, given.sites, given.host)
    print(f"Wrote {given.output / COORDINATOR}, and beside it a folder to give to each site.")


def _serve(given: argparse.Namespace, rest: list[str]) -> None:
    from fedbeat.cli.experiment import Experiment
    from fedbeat.cli.training import stored_config
    from fedbeat.federation.trainer import new_run_dir
    from fedbeat.reports.terminal import print_run
    from fedbeat.sites import keys
    from fedbeat.sites.coordinator import AT_SITES, Coordinator
    from fedbeat.sites.link import listening

    if given.keys:
        keys.coordinator_tls(given.keys)  # A wrong certificate shows before a run is begun.
    sites = (
        len(keys.registered_keys(given.keys)) if given.keys and given.sites is None else given.sites
    )
    require(sites is not None, "Say with --sites how many sites to wait for.")
    listen = partial(listening, insecure=given.insecure)
    coordinator = Coordinator(
        given.address, sites, given.keys, given.timeout, given.max_reply_mb, listen
    )
    flags = ["--data.source", AT_SITES, *stored_config(rest), *rest, "--trainer.devices", "1"]
    experiment = Experiment(flags)
    config = experiment.config
    require(not config.from_run, "--from_run does not work between sites.")
    path = Path(config.run_dir or new_run_dir(experiment.parts[0]))
    print(f"The run is in {path}", flush=True)
    seed, earlier = config.seed_everything, config.init_from
    print_run(coordinator.serve(experiment.trainer, *experiment.parts, seed, path, earlier))


def _join(given: argparse.Namespace, rest: list[str]) -> None:
    from fedbeat.cli.experiment import DEFAULT_METHOD, Experiment, make_trainer
    from fedbeat.cli.updating import finish_site_update
    from fedbeat.federation.transport.devices import torch_threads
    from fedbeat.runs.lock import locked
    from fedbeat.runs.run import client_folder
    from fedbeat.settings import plain
    from fedbeat.sites.consent import Consent
    from fedbeat.sites.dialing import Route
    from fedbeat.sites.node import attend
    from fedbeat.sites.rehearsal import rehearsed
    from fedbeat.sites.site import Site, introduce
    from fedbeat.sites.site_folder import SiteFolder

    is_dry_run = given.dry_run == "true"
    route = None if is_dry_run else Route.of(given.address, given.keys, given.insecure)
    # The method in a site's folder is the coordinator's, and must not pass for the site's own.
    experiment = Experiment([*rest, "--trainer.devices", "1"], DEFAULT_METHOD)
    method, data, network = experiment.parts
    limits, options = experiment.trainer.privacy, experiment.trainer_options
    name, classes = introduce(data, given.name, limits)

    def site_of(folder: SiteFolder, consent: Consent) -> Site:
        own = plain({"method": method, "network": network})

        def trainer(**shared: Any) -> Any:
            return make_trainer({**options, **shared})

        earlier = experiment.config.init_from
        return Site(folder, classes, data, trainer, own, given.allow, _built, consent, earlier)

    def stand_in(path: Path, name: str) -> Site:
        return site_of(SiteFolder(path, name), Consent(limits, None, path / "ledger.sqlite"))

    if route is None:
        trainer = make_trainer({**options, "progress": False, "logger": None})
        seed = experiment.config.seed_everything
        print(
            "A dry run: nothing is sent or kept. Copies of this site stand in for the others, "
            "without keys. It takes as long as training does.\n",
            flush=True,
        )
        print(rehearsed(name, stand_in, trainer, experiment.parts, seed))
        return
    path = Path(experiment.config.run_dir or f"runs/site-{client_folder(Path(), name).name}")
    with locked(path):
        folder = SiteFolder(path, name)
        site = site_of(folder, Consent(limits, given.keys, given.ledger.expanduser()))
        if not folder.is_finished:
            with torch_threads(experiment.trainer.devices.layout(1)[1]):
                attend(site, route)
    print(f"The run is done. Site {name} has the model in {path}")
    print(f"What left this site is listed in {site.record.path}")
    if experiment.config.init_from:
        finish_site_update(path, experiment.config.init_from)


def _built(
    method: Mapping[str, Any], network: Mapping[str, Any] | None
) -> "tuple[Method, Blueprint | None]":
    from fedbeat.cli.experiment import Experiment

    flags = ["--data.source", "none", "--method", json.dumps(method)]
    parts = Experiment([*flags, *(["--network", json.dumps(network)] if network else [])]).parts
    return parts[0], parts[2]
