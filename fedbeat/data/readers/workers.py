"""CIFAR-10N's table of which worker labelled which block of images."""

import re
from pathlib import Path

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.delimited import read_delimited
from fedbeat.data.readers.tables.table import Table
from fedbeat.errors import require


def read_workers(path: Path, label_set: int, row_count: int) -> np.ndarray:
    """Return each row's worker, as strings [row_count], for one of the label sets."""
    require(path.is_file(), f"There is no file {path}.")
    columns = ("image-batch", f"worker{label_set}-id")
    sheet = read_delimited(path, Layout(features=columns))
    require(
        set(columns) <= set(sheet.columns), f"{path} needs the columns {' and '.join(columns)}."
    )
    workers = np.full(row_count, "", dtype=object)
    for block, worker in zip(*map(Table([sheet]).texts, columns), strict=True):
        bounds = [int(digits) for digits in re.findall(r"\d+", block)]
        require(
            len(bounds) == 2 and bounds[0] <= bounds[1] < row_count,
            f"{path} has the block {block}. Expected one like 0--9, below row {row_count:,}.",
        )
        workers[bounds[0] : bounds[1] + 1] = worker.strip()
    missing = np.flatnonzero(workers == "")
    require(len(missing) == 0, f"{path} names no worker for rows such as {missing[:3].tolist()}.")
    return workers
