"""Keeping an output away from the data and the run that it comes from."""

from pathlib import Path

from fedbeat.errors import require
from fedbeat.results.run import Run

RUN_FILES = (
    "metrics.csv",
    "data.json",
    "summary.json",
    "site.json",
    "sites.json",
    "*/figures.json",
)


def require_harmless(output: Path, run: Run, *also_read: str | Path | None) -> None:
    """Refuse a path that would replace data, or that would be read as data the next time."""
    data, target = run.config["data"], output.resolve()
    read = [*also_read, *(data[key] for key in ("source", "test", "public", "corrections"))]
    for path in (Path(each).expanduser().resolve() for each in read if each):
        require(target != path, f"{output} holds data that this run reads. Give another --output.")
        require(
            not target.is_relative_to(path) or target.suffix.lower() == ".onnx",
            f"{output} is inside {path}, where it would be taken for data. Give another --output.",
        )
    own = (each.resolve() for pattern in RUN_FILES for each in run.path.glob(pattern))
    require(target not in own, f"{output} is part of the run. Choose another name.")
