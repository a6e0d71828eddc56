"""One source from one or several tables or .npz files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.npz import read_npz
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.roles import source_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, listed
from fedbeat.errors import require

FORMATS = ".csv, .tsv, .txt, .data, .json, .jsonl, .xlsx, .parquet or .npz"
DATA_FILE = re.compile(r".*\.((csv|tsv|jsonl|ndjson)(\.gz)?|xls[xm]|parquet|npz)", re.IGNORECASE)
# These may as well be notes, so in a folder they count only if it holds nothing else.
LOOSE_FILE = re.compile(r"(?!readme|licen[cs]e).*\.((txt|data|json)(\.gz)?)", re.IGNORECASE)


def read_files(
    name: str,
    paths: Sequence[Path],
    layout: Layout,
    owners: Sequence[str] = (),
    has_images: bool = False,
    partitions: Mapping[Path, Mapping[str, str]] | None = None,
) -> Source:
    """Read several files as one source.

    Args:
        owners: Each file belongs to the client of that name, unless a column says so.
        partitions: For each table, the cells that all of its rows have beside those in the file.
    """
    archives = [path for path in paths if path.suffix.lower() == ".npz"]
    if archives:
        require(len(archives) == len(paths), f"{name} mixes .npz files with tables.")
        parts = [read_npz(path, labelled=not layout.is_new_input) for path in paths]
        source, sizes = parts[0] if len(parts) == 1 else _joined(name, parts), list(map(len, parts))
    else:
        sheets = (read_sheet(path, layout) for path in paths)
        table = Table(
            [sheet.with_cells((partitions or {}).get(sheet.path, {})) for sheet in sheets]
        )
        source, sizes = source_of(name, table, layout, has_images), list(map(len, table.sheets))
    if len(set(owners)) < 2 or "client" in source.fields:
        return source
    files = np.array([path.relative_to(name).as_posix() for path in paths], object)
    fields = {**source.fields, "client": np.array(owners, object).repeat(sizes)}
    return replace(source, fields=fields, keys={"file": files.repeat(sizes), **source.keys})


def without_format(path: Path) -> str:
    return re.sub(r"\.\w+(\.gz)?$", "", path.as_posix())


def noting_strays(source: Source, paths: set[Path]) -> Source:
    notice = f"Skipped, not part of the data: {listed(map(str, sorted(paths)), len(paths))}."
    return replace(source, notices=(notice, *source.notices)) if paths else source


def _joined(name: str, parts: Sequence[Source]) -> Source:
    first, arrays = parts[0], [np.asarray(part.x) for part in parts]
    for part, x in zip(parts, arrays, strict=True):
        require(
            (x.shape[1:], x.dtype, part.labels is None, set(part.fields))
            == (arrays[0].shape[1:], arrays[0].dtype, first.labels is None, set(first.fields)),
            f"{part.name} and {first.name} differ in their arrays, or in x's shape or type.",
        )
    fields = {n: np.concatenate([part.fields[n] for part in parts]) for n in first.fields}
    source = Source(
        name, np.concatenate(arrays), None, (), fields, {n: fields[n] for n in first.keys}
    )
    if first.labels is None:
        return source
    return source.with_labels(np.concatenate([np.array([*p.classes, ""])[p.y] for p in parts]))
