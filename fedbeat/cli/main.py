"""The `fedbeat` command. It imports a command's code only once that command is chosen."""

import argparse
import errno
import sys
from collections.abc import Sequence
from importlib import import_module

import fedbeat
from fedbeat.cli.terminal import prepare_output
from fedbeat.errors import UserError
from fedbeat.sites.proxy_settings import normalize_proxy_variables

# The commands that run one stage: its method, and what it does.
STAGES = {
    "warmup": ("FedBeat", "train a first classifier on the noisy labels."),
    "extract": ("FedBeat", "keep the samples that an ensemble labels with confidence."),
    "estimate": ("FedBeat", "learn the transition matrix T(x)."),
    "correct": ("FedBeat", "train the classifier through T(x)."),
    "public": ("FedMD", "each client trains on the public data."),
    "private": ("FedMD", "each client trains on its own data."),
    "collaborate": ("FedMD", "clients learn from the consensus of their scores."),
    "control": ("FedMD", "the same private steps without collaboration."),
    "pooled": ("FedMD", "the upper bound, on all private data together."),
}
# Each command's module in this package, and what it does.
COMMANDS = {
    "inspect": ("inspecting", "Print what is understood of the data, and train nothing."),
    "fit": ("training", "Run every stage of a method, or resume a run."),
    **{name: ("training", f"{method}: {job}") for name, (method, job) in STAGES.items()},
    "test": ("training", "Score a finished run."),
    "predict": ("using", "Label new inputs with a run's model."),
    "audit": ("using", "Rank a run's labels by the probability that they are wrong."),
    "adapt": ("adapting", "See whether joining helps each client, and keep its best model."),
    "export": ("using", "Write a run's model as ONNX."),
    "compare": ("compare", "Run methods × settings × seeds, and write the table."),
    "report": ("report", "Draw runs or comparisons on one HTML page."),
    "dashboard": ("dashboard", "Save a W&B workspace that compares methods."),
    "serve": ("sites", "Coordinate a run between separate sites."),
    "join": ("sites", "Take part in such a run, with this site's own data."),
    "keys": ("sites", "Make certificates and keys for a coordinator and its sites."),
    "demo": ("demo", "Compare JointTransition, FedBeat and FedAvg on noisy digits."),
    "configs": ("configs", "List the configs that come with fedbeat, or print one."),
}

OVERWRITE_HELP = "Also replace a file that this command did not write, or that has been edited."

FAILED, MISTAKE, INTERRUPTED = 1, 2, 130
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    prepare_output()
    normalize_proxy_variables()
    command = _parser().parse_args(arguments[:1]).command
    try:
        import_module(f"fedbeat.cli.{COMMANDS[command][0]}").main(command, arguments[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(MISTAKE)
    except PermissionError as error:
        print(
            f"error: {error}. Files that hold rows or secrets are for the user who made them.",
            file=sys.stderr,
        )
        sys.exit(MISTAKE)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        print(f"error: {error.strerror}. Make room, and run the command again.", file=sys.stderr)
        sys.exit(MISTAKE)
    except KeyboardInterrupt as interrupt:
        print(f"\nStopped. {interrupt}", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedbeat",
        description=fedbeat.__doc__,
        epilog="`fedbeat COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"fedbeat {fedbeat.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
