"""`fedbeat compare`."""

import inspect
import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedbeat.cli.command import FAILED, OVERWRITE_HELP, make_parser
from fedbeat.cli.comparison_file import ComparisonFile
from fedbeat.cli.configs import find_config
from fedbeat.errors import UserError, require
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.terminal import print_comparison


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(
        command,
        epilog="Flags of `fit`, such as --data.source PATH, may follow. They apply to every run.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", "-c", required=True, help="A comparison file, or its name.")
    parser.add_argument("--run_dir", type=Path, help="By default runs/ and the file's name.")
    parser.add_argument("--seeds", type=int, nargs="+", help="Instead of those in the file.")
    parser.add_argument("--workers", type=int, help="Runs at once. By default one a GPU or core.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    args, overrides = parser.parse_known_args(arguments)
    try:
        comparison = run_file(
            args.config, args.run_dir, args.seeds, args.workers, overrides, args.overwrite
        )
    except KeyboardInterrupt:
        resume_command = shlex.join(["fedbeat", command, *arguments])
        raise KeyboardInterrupt(
            f"Every finished round is kept. To go on:\n  {resume_command}"
        ) from None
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
    """Run a comparison file. `overrides` are flags of `fit`, for every run."""
    path = find_config(name)
    file = ComparisonFile.read(path)
    require(
        not any(flag.startswith(("--seed_everything", "--from_run")) for flag in overrides),
        "A comparison takes --seeds, and finds the stages that runs share by itself.",
    )
    # Only now, so that help and a mistake in the file need not wait for Lightning.
    from fedbeat.cli.experiment import Experiment, make_trainer
    from fedbeat.comparing.compare import run_cells
    from fedbeat.comparing.trial import Cell

    # A row that names no method must mean the same one in every release.
    parse = partial(Experiment, method="JointTransition")
    cells = {}
    unused_flags = {flag for flags in file.method_grid_flags.values() for flag in flags}
    for (method_name, setting), flags in file.flags.items():
        try:
            experiment = parse([*flags, *overrides])
            grid_flags = _accepted_flags(experiment.parts[0], file.method_grid_flags[setting])
            if grid_flags:
                experiment = parse([*flags, *grid_flags, *overrides])
        except UserError as error:
            cell_name = ", ".join(filter(None, (method_name, setting)))
            raise UserError(f"{cell_name}: {error}") from error
        trainer_factory = partial(make_trainer, experiment.trainer_options)
        cells[method_name, setting] = Cell(*experiment.parts, trainer_factory)
        unused_flags -= set(grid_flags)
    unused = sorted({flag.partition("=")[0] for flag in unused_flags})
    require(not unused, f"{path}: no method has the grid's option {', '.join(unused)}.")
    run_dir = run_dir or Path("runs") / path.stem
    return run_cells(cells, seeds or file.seeds, run_dir, file.figures, workers, overwrite)


def _accepted_flags(method: object, flags: Sequence[str]) -> list[str]:
    """Return those of the flags `--method.X=...` for which the method has an option."""
    options = inspect.signature(type(method)).parameters
    return [
        flag for flag in flags if re.split("[.=]", flag.replace(".init_args", ""))[1] in options
    ]
