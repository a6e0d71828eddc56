"""What the commands share: their list, their exit statuses, and common flags."""

import argparse
from pathlib import Path
from typing import Any

from fedbeat.errors import require

# 75 is EX_TEMPFAIL of sysexits.h. The last two are 128 plus the numbers of SIGINT and SIGTERM.
FAILED, USER_MISTAKE, TRY_AGAIN, INTERRUPTED, TERMINATED = 1, 2, 75, 130, 143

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
# What each command does. Its code is `main` in the module of its name, or in `fit` for a stage.
COMMANDS = {
    "inspect": "Print what is understood of the data, and train nothing.",
    "fit": "Run every stage of a method, or resume a run.",
    **{name: f"{method}: {summary}" for name, (method, summary) in STAGES.items()},
    "test": "Score a finished run.",
    "predict": "Label new inputs with a run's model.",
    "explain": "Rank the columns by how much a run's model relies on them.",
    "audit": "Rank a run's labels by the probability that they are wrong.",
    "adapt": "See whether joining helps each client, and keep its best model.",
    "export": "Write a run's model as ONNX.",
    "compare": "Run methods × settings × seeds, and write the table.",
    "report": "Draw runs or comparisons on one HTML page.",
    "dashboard": "Save a W&B workspace that compares methods.",
    "serve": "Coordinate a run between separate sites.",
    "join": "Take part in such a run, with this site's own data.",
    "status": "Say which stage such a run is in, who is connected, and who is waited for.",
    "keys": "Make a site's or a coordinator's keys, and confirm the roster of all.",
    "demo": "Compare JointTransition, FedBeat and FedAvg on noisy digits.",
    "configs": "List the configs that come with fedbeat, or print one.",
}

OVERWRITE_HELP = "Also replace a file that this command did not write, or that has been edited."
CLIENT_HELP = "Whose model: the one that `adapt` has kept, or its own weights."
# For `add_argument`: a flag that takes `true` or `false`, and means `true` on its own.
BOOLEAN_FLAG: dict[str, Any] = {
    "type": str.lower,
    "choices": ["true", "false"],
    "nargs": "?",
    "const": "true",
}


def make_parser(command: str, **options: Any) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"fedbeat {command}", description=COMMANDS[command], **options)


def make_output_parser(command: str, default_output: str) -> argparse.ArgumentParser:
    """Return the parser of a command that reads a run and writes one file."""
    from fedbeat.runs.run import Run  # `fedbeat --help` imports this module, and must not wait.

    parser = make_parser(command)
    parser.add_argument("run", metavar="RUN", type=Run, help="The run's folder.")
    parser.add_argument(
        "--output", type=Path, default=default_output, help=f"By default {default_output}."
    )
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    return parser


def require_writable_output(
    command: str, args: argparse.Namespace, suffixes: list[str], input_path: str | None = None
) -> None:
    """Refuse the `--output` of such a command before any work is done."""
    from fedbeat.inference.output_paths import require_safe_output
    from fedbeat.overwriting import Outputs

    require(
        args.output.suffix.lower() in suffixes, f"--output must end in {' or '.join(suffixes)}."
    )
    require_safe_output(args.output, args.run, input_path)
    Outputs(command, args.overwrite).require_replaceable(args.output)
