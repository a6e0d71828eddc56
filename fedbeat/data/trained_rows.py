"""Hashes of the rows that a run trained on, so that an update can compare models on others.

A row's side follows its id. Once ids are given anew, only its content shows that an earlier model
has trained on it.
"""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.population import Population
from fedbeat.data.row_hashes import content_hashes, is_common
from fedbeat.data.schema import Schema
from fedbeat.files import atomic_write
from fedbeat.runs.run import Run

FILE = "trained-rows.npy"


def hash_trained_rows(population: Population) -> np.ndarray:
    """Return the distinct hashes of the training rows' contents and groups, as uint32.

    A very common content is left out. It is one of a table's few combinations, and no copy.
    """
    rows = population.pooled.rows
    contents = population.contents
    contents = content_hashes(population.source) if contents is None else contents
    distinct, counts = np.unique(contents[rows.numpy()], return_counts=True)
    hashes = [distinct[~is_common(counts)]]
    if (groups := population.groups_of(rows)) is not None:
        hashes.append(groups.view(np.uint64))
    return np.unique(np.concatenate(hashes).astype(np.uint32))


def save_trained_rows(population: Population, run_dir: Path) -> None:
    """Write the hashes for the run's owner alone, unless rows were held out by chance."""
    if population.contents is None:
        return
    content = io.BytesIO()
    np.save(content, hash_trained_rows(population))
    with atomic_write(run_dir / FILE, private=True) as file:
        file.write(content.getvalue())


def load_trained_rows(run: Run) -> np.ndarray | None:
    """Return what `save_trained_rows` wrote, or None if the run has no such file to read."""
    try:
        return np.load(run.path / FILE)
    except (OSError, ValueError, EOFError):
        return None


def find_trained_rows(population: Population, hashes: np.ndarray, schema: Schema) -> np.ndarray:
    """Return for each row of the source whether a run with that schema trained on it, [N]."""
    source = population.source
    if isinstance(records := source.x, Records):
        is_read = [column.name in schema.columns_read for column in records.columns]
        columns = [column for column in records.columns if column.name in schema.columns_read]
        source = replace(source, x=Records(columns, records.values[:, is_read]))
    is_trained = np.isin(content_hashes(source).astype(np.uint32), hashes)
    if population.groups is not None:
        is_trained |= np.isin(population.groups.numpy().astype(np.uint32), hashes)
    return is_trained
