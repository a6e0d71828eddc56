"""Refusing an output path that would damage a run or its data, even with `--overwrite`."""

from pathlib import Path

from fedbeat.errors import require
from fedbeat.runs.run import Run

RUN_FILES = (
    "metrics.csv",
    "data.json",
    "summary.json",
    "site.json",
    "sites.json",
    "verdicts.json",
    "trained-rows.npy",
    "public-data.*",
    "*/figures.json",
    "privacy/**/*",
    "adapted/**/*",
    "revisions.json",
    "earlier/[0-9]*/**/*",
)


def require_safe_output(output: Path, run: Run, *other_inputs: str | Path | None) -> None:
    """Refuse a path that would replace data, or that would be read as data the next time."""
    data = run.config["data"]
    target = output.resolve()
    inputs = [*other_inputs, *(data[key] for key in ("source", "test", "public", "corrections"))]
    for path in (Path(name).expanduser().resolve() for name in inputs if name):
        require(
            not _is_same_file(target, path),
            f"{output} holds data that this run reads. Give another --output.",
        )
        require(
            not target.is_relative_to(path) or target.suffix.lower() == ".onnx",
            f"{output} is inside {path}, where it would be taken for data. Give another --output.",
        )
    run_files = (path for pattern in RUN_FILES for path in run.path.glob(pattern))
    require(
        not any(_is_same_file(target, path) for path in run_files),
        f"{output} is part of the run. Choose another name.",
    )


def _is_same_file(first: Path, second: Path) -> bool:
    """Ask the file system, since on Windows and macOS names may differ in case."""
    return first.samefile(second) if first.exists() and second.exists() else first == second
