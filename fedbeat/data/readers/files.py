"""One source from one or several tables or .npz files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.npz import add_npz_labels, read_npz
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.to_source import table_to_source
from fedbeat.data.source import Source
from fedbeat.data.study.translation import client_of_file, to_study_table
from fedbeat.errors import require

FORMATS = ".csv, .tsv, .txt, .data, .json, .jsonl, .xlsx, .parquet, .dta, .sav, .sas7bdat or .npz"
DATA_FILE = re.compile(
    r".*\.((csv|tsv|jsonl|ndjson)(\.gz)?|xls[xm]|parquet|npz|dta|z?sav|por|sas7bdat|xpt)",
    re.IGNORECASE,
)
# Such files may also be notes, so they count as data only in a folder without other data.
LOOSE_FILE = re.compile(r"(?!readme|licen[cs]e).*\.((txt|data|json)(\.gz)?)", re.IGNORECASE)


def is_data_file(path: Path) -> bool:
    return bool(DATA_FILE.fullmatch(path.name) or LOOSE_FILE.fullmatch(path.name))


def read_files(
    name: str,
    paths: Sequence[Path],
    layout: Layout,
    clients: Sequence[str] = (),
    has_images: bool = False,
    partitions: Mapping[Path, Mapping[str, str]] | None = None,
) -> Source:
    """Read several files as one source.

    Args:
        name: The path of the only file, or of the folder that holds the files.
        clients: Each file's client, which applies unless the files have a column of clients.
        has_images: Whether the tables lie among images, which they may name by their ids.
        partitions: For each table, the cells that all of its rows have beside those in the file.
    """
    is_archive = [path.suffix.lower() == ".npz" for path in paths]
    if any(is_archive):
        require(all(is_archive), f"{name} mixes .npz files with tables.")
        archives = list(map(read_npz, paths))
        source = archives[0] if len(archives) == 1 else _concatenate(name, archives)
        source = add_npz_labels(source, layout)
        row_counts = list(map(len, archives))
    else:
        partitions = partitions or {}
        sheets = [read_sheet(path, layout).with_cells(partitions.get(path, {})) for path in paths]
        owners = [
            partitions.get(path, {}).get("client", client)
            for path, client in zip(paths, clients or map(client_of_file, paths), strict=True)
        ]
        source = table_to_source(name, to_study_table(sheets, layout, owners), layout, has_images)
        source = replace(source, file_clients=tuple(owners))
        row_counts = list(map(len, sheets))
    if len(set(clients)) < 2 or "client" in source.fields:
        return source
    files = np.array([path.relative_to(name).as_posix() for path in paths], object)
    fields = {**source.fields, "client": np.array(clients, object).repeat(row_counts)}
    return replace(source, fields=fields, keys={"file": files.repeat(row_counts), **source.keys})


def _concatenate(name: str, archives: Sequence[Source]) -> Source:
    def structure(archive: Source) -> tuple[object, ...]:
        x = np.asarray(archive.x)
        return (
            x.shape[1:],
            x.dtype,
            {field: cells.shape[1:] for field, cells in archive.fields.items()},
        )

    first = archives[0]
    for archive in archives:
        require(
            structure(archive) == structure(first),
            f"{archive.name} and {first.name} differ in their arrays, or in x's shape or type.",
        )
    x = np.concatenate([np.asarray(archive.x) for archive in archives])
    fields = {
        field: np.concatenate([archive.fields[field] for archive in archives])
        for field in first.fields
    }
    return Source(name, x, None, (), fields, {field: fields[field] for field in first.keys})
