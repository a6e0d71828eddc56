"""From a name or a path to the reader that suits it."""

from pathlib import Path

from fedbeat.data.readers.named import NAMES, read_named
from fedbeat.data.readers.npz import read_npz
from fedbeat.data.readers.texts import read_texts
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require


def read(
    place: str, root: str | None = None, encoding: str | None = None, train: bool = True
) -> Source:
    """Read a named set, a file, or a folder of Parquet shards. `train` picks the part of a set."""
    if _known_name(place) in NAMES:
        return read_named(_known_name(place), root, train)
    path = Path(place).expanduser()
    require(
        path.exists(),
        f"There is no file or folder {place}, and it is none of the named sets: "
        f"{', '.join(NAMES)}.",
    )
    if path.is_dir():
        shards = _shards(path, train)
        require(shards, f"The folder {place} holds no {'train' if train else 'test'}*.parquet.")
        return _read_parquet(shards)
    name = path.name.lower()
    if name.endswith(".npz"):
        return read_npz(path)
    if name.endswith(".parquet"):
        return _read_parquet([path])
    if name.removesuffix(".gz").endswith((".csv", ".tsv")):
        return read_texts(path, encoding)
    raise UserError(f"Cannot read {place}: expected .npz, .parquet, .csv, .tsv or .csv.gz.")


def has_test_part(place: str) -> bool:
    return _known_name(place) in NAMES or bool(_shards(Path(place).expanduser(), train=False))


def _known_name(place: str) -> str:
    return place.lower().replace("-", "_").replace("cifar_", "cifar")


def _shards(folder: Path, train: bool) -> list[Path]:
    return sorted(folder.glob("train*.parquet" if train else "test*.parquet"))


def _read_parquet(shards: list[Path]) -> Source:
    from fedbeat.data.readers.parquet import read_parquet  # Spares other sources pyarrow's import.

    return read_parquet(shards)
