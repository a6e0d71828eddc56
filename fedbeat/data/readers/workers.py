"""CIFAR-10N's table of which worker labelled which block of images."""

import re
from pathlib import Path

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.delimited import read_delimited
from fedbeat.errors import require


def read_workers(path: Path, label_set: int, rows: int) -> np.ndarray:
    """The worker of each of the source's rows."""
    require(path.is_file(), f"There is no file {path}.")
    wanted = ("image-batch", f"worker{label_set}-id")
    sheet = read_delimited(path, Layout(features=wanted))
    require(set(wanted) <= set(sheet.columns), f"{path} needs the columns {' and '.join(wanted)}.")
    workers = np.full(rows, "", dtype=object)
    for block, worker in zip(*map(sheet.texts, wanted), strict=True):
        ends = [int(each) for each in re.findall(r"\d+", block)]
        require(
            len(ends) == 2 and ends[0] <= ends[1] < rows,
            f"{path} has the block {block}. Expected one like 0--9, below row {rows:,}.",
        )
        workers[ends[0] : ends[1] + 1] = worker.strip()
    missing = np.flatnonzero(workers == "")
    require(len(missing) == 0, f"{path} names no worker for rows such as {missing[:3].tolist()}.")
    return workers
