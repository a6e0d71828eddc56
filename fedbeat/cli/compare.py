"""`fedbeat compare`."""

import argparse
import inspect
import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedbeat.cli.comparison_file import ComparisonFile
from fedbeat.cli.configs import find_config
from fedbeat.cli.main import COMMANDS, FAILED, OVERWRITE_HELP
from fedbeat.errors import UserError, require
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.terminal import print_comparison


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"fedbeat {command}",
        description=COMMANDS[command][1],
        epilog="Flags of `fit`, such as --data.source PATH, may follow. They apply to every run.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", "-c", required=True, help="A comparison file, or its name.")
    parser.add_argument("--run_dir", type=Path, help="By default runs/ and the file's name.")
    parser.add_argument("--seeds", type=int, nargs="+", help="Instead of those in the file.")
    parser.add_argument("--workers", type=int, help="Runs at once. By default one a GPU or core.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    given, overrides = parser.parse_known_args(arguments)
    try:
        comparison = run_file(
            given.config, given.run_dir, given.seeds, given.workers, overrides, given.overwrite
        )
    except KeyboardInterrupt:
        again = shlex.join(["fedbeat", command, *arguments])
        raise KeyboardInterrupt(f"Every finished round is kept. To go on:\n  {again}") from None
    print_comparison(comparison)
    print(f"The runs, tables and plots are in {comparison.path}. For all on one page:")
    print(f"  {shlex.join(['fedbeat', 'report', str(comparison.path), '--output', 'report.html'])}")
    for entry in comparison.failed:
        print(f"failed: {entry.path}\n{entry.error}", file=sys.stderr)
    if comparison.failed:
        sys.exit(FAILED)


def run_file(
    name: str,
    run_dir: Path | None = None,
    seeds: Sequence[int] | None = None,
    workers: int | None = None,
    overrides: Sequence[str] = (),
    overwrite: bool = False,
) -> Comparison:
    path = find_config(name)
    file = ComparisonFile.read(path)
    require(
        not any(each.startswith(("--seed_everything", "--from_run")) for each in overrides),
        "A comparison takes --seeds, and finds the stages that runs share by itself.",
    )
    # Only now, so that help and a mistake in the file need not wait for Lightning.
    from fedbeat.cli.experiment import Experiment, make_trainer
    from fedbeat.comparing.compare import run_cells
    from fedbeat.comparing.trial import Cell

    # A row that names no method must mean the same one in every release.
    parse = partial(Experiment, method="JointTransition")
    cells, used = {}, set[str]()
    for names, flags in file.flags.items():
        try:
            experiment = parse([*flags, *overrides])
            if own := _taken_by(experiment.parts[0], file.swept[names[1]]):
                experiment = parse([*flags, *own, *overrides])
        except UserError as error:
            raise UserError(f"{', '.join(filter(None, names))}: {error}") from error
        cells[names] = Cell(*experiment.parts, partial(make_trainer, experiment.trainer_options))
        used.update(own)
    unused = {flag.partition("=")[0] for own in file.swept.values() for flag in set(own) - used}
    require(not unused, f"{path}: no method has the grid's option {', '.join(sorted(unused))}.")
    run_dir = run_dir or Path("runs") / path.stem
    return run_cells(cells, seeds or file.seeds, run_dir, file.figures, workers, overwrite)


def _taken_by(method: object, flags: Sequence[str]) -> list[str]:
    """Those of the flags `--method.X=...` for which the method has an option."""
    options = inspect.signature(type(method)).parameters
    return [f for f in flags if re.split("[.=]", f.replace(".init_args", ""))[1] in options]
