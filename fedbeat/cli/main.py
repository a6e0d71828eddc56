"""The `fedbeat` command. It imports a command's code only once that command is chosen."""

import argparse
import errno
import sys
from collections.abc import Sequence
from importlib import import_module

import fedbeat
from fedbeat.cli.command import COMMANDS, INTERRUPTED, STAGES, USER_MISTAKE
from fedbeat.cli.terminal import prepare_output
from fedbeat.errors import UserError
from fedbeat.sites.connection.proxy_settings import normalize_proxy_variables

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    prepare_output()
    normalize_proxy_variables()
    command = _make_parser().parse_args(arguments[:1]).command
    module = "fit" if command in STAGES else command
    try:
        import_module(f"fedbeat.cli.{module}").main(command, arguments[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(USER_MISTAKE)
    except PermissionError as error:
        print(
            f"error: {error}. Files that hold rows or secrets are for the user who made them.",
            file=sys.stderr,
        )
        sys.exit(USER_MISTAKE)
    except OSError as error:
        if error.errno not in DISK_FULL_ERRORS:
            raise
        print(f"error: {error.strerror}. Make room, and run the command again.", file=sys.stderr)
        sys.exit(USER_MISTAKE)
    except KeyboardInterrupt as interrupt:
        print(f"\nStopped. {interrupt}", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedbeat",
        description=fedbeat.__doc__,
        epilog="`fedbeat COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"fedbeat {fedbeat.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
