"""The `fedbeat` command. It imports a command's code only once that command is chosen."""

import argparse
import errno
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

import fedbeat
from fedbeat.cli.command import COMMANDS, INTERRUPTED, STAGES, TERMINATED, TRY_AGAIN, USER_MISTAKE
from fedbeat.cli.terminal import prepare_output
from fedbeat.errors import TemporaryError, UserError
from fedbeat.sites.connection.proxy_settings import normalize_proxy_variables

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The commands that run as services. Others may fork workers, which must not inherit a handler.
SERVICES = ("serve", "join")


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds the program as Ctrl-C does."""


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    prepare_output()
    normalize_proxy_variables()
    command = _make_parser().parse_args(arguments[:1]).command
    module = "fit" if command in STAGES else command
    try:
        with _stopping_on_sigterm() if command in SERVICES else nullcontext():
            import_module(f"fedbeat.cli.{module}").main(command, arguments[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(TRY_AGAIN if isinstance(error, TemporaryError) else USER_MISTAKE)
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
    except Terminated:
        print("Stopped. The same command resumes the run.", file=sys.stderr)
        sys.exit(TERMINATED)
    except KeyboardInterrupt as interrupt:
        print(f"\nStopped. {interrupt}", file=sys.stderr)
        sys.exit(INTERRUPTED)


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Raise `Terminated` at the first SIGTERM. A second one ends the process at once."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise Terminated

    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    former_handler = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, former_handler)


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
