"""What `serve`, `join` and `keys` share. They import the extra `sites` only after their checks."""

import argparse
import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedbeat.cli.command import make_parser
from fedbeat.errors import require
from fedbeat.extras import install_command
from fedbeat.sites.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from fedbeat.blueprint import Blueprint
    from fedbeat.federation.stage import Method

SECURE = "trainer.privacy.secure"


def make_connection_parser(command: str) -> argparse.ArgumentParser:
    epilog = (
        "Flags of `fit` may follow, such as --config, --run_dir and --data.source. Sums are "
        f"secure, unless the coordinator and every site give --{SECURE} false."
    )
    parser = make_parser(command, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--address", default=DEFAULT_ADDRESS, help="The coordinator's HOST:PORT.")
    parser.add_argument("--keys", type=Path, help="This end's folder from `fedbeat keys`.")
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="Use no TLS and no keys, and trust anyone. Both ends need it.",
    )
    return parser


def require_sites_extra() -> None:
    require(
        find_spec("websockets") and find_spec("python_socks"),
        f"Running between sites needs more packages: {install_command('sites')}",
    )


def stated_secure(flags: list[str]) -> Any:
    """Return what the user says of secure sums, or None. A run's stored config opts nobody out."""
    from fedbeat.cli.arguments import stated_option

    return stated_option(flags, SECURE, stored_default=False)


def with_secure_default(flags: list[str], is_secure: bool = True) -> list[str]:
    """Return the flags of `fit`, with secure sums as they state them, or else as `is_secure`."""
    stated = stated_secure(flags)
    return [*flags, f"--{SECURE}", str(is_secure if stated is None else stated).lower()]


def has_begun_unmasked(run_dir: str | Path | None) -> bool:
    """Return whether this folder holds a run without secure sums, which goes on as it began."""
    from fedbeat.runs.run import Run

    if not (run_dir and all(Path(run_dir, name).exists() for name in ("data.json", "config.yaml"))):
        return False
    return not (Run(run_dir).config["trainer"]["privacy"] or {}).get("secure")


def build_method(
    method: Mapping[str, Any], network: Mapping[str, Any] | None
) -> "tuple[Method, Blueprint | None]":
    """Instantiate the method and the network that a coordinator has sent as plain options."""
    from fedbeat.cli.experiment import Experiment

    flags = ["--data.source", "none", "--method", json.dumps(method)]
    if network:
        flags += ["--network", json.dumps(network)]
    built_method, _, built_network = Experiment(flags).parts
    return built_method, built_network
