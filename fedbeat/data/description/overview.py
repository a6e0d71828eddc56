"""What was understood of the data, in a few lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from fedbeat.data.description.agreed import Description
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.population import Population
from fedbeat.data.source import Source, listed


def overview(population: Population, description: Description) -> str:
    sizes = {name: len(own.train) + len(own.holdout) for name, own in population.clients.items()}
    labels = [
        part.labels for own in population.clients.values() for part in (own.train, own.holdout)
    ]
    counts = sum(each.bincount(minlength=description.num_classes) for each in labels)
    classes = dict(zip(description.classes, counts.tolist(), strict=True))  # type: ignore[union-attr]
    source, held_out = population.source, sum(len(each) for each in labels[1::2])
    skipped = int((source.y < 0).sum())
    lines = {
        "Rows": f"{len(source):,} in {source.name}; {skipped:,} skipped, "
        f"{sum(sizes.values()) - held_out:,} to train on, {held_out:,} held out",
        "Input": _input(description),
        "Clients": _counted(sizes),
        "Classes": _counted(classes),
        "Test": f"{len(population.test):,} samples"
        if population.test
        else "none, so the figure is agreement with held-out labels, which may be wrong",
    }
    if population.public:
        lines["Public"] = f"{len(population.public):,} samples"
    return "\n".join(f"{title:<8} {text}" for title, text in lines.items())


def column_table(source: Source) -> list[list[str]]:
    """For every column of a table: its name, its type, its gaps, and its range or its role."""
    found = defaultdict(list)
    for column in source.records.columns if source.records else ():
        found[re.sub(r"\[\d+\]$", "", column.name)].append(column)  # A list is shown as one.
    rows = []
    for name, (column, *more) in found.items():
        assert source.records is not None
        values = np.concatenate([source.records.column(c.name)[1] for c in (column, *more)])
        known = values[~np.isnan(values)]
        if names := column.categories:
            extent = f"{len(names):,}: {listed(names, len(names))}"
        else:
            extent = " to ".join(column.written(f(known)) for f in (np.min, np.max) if len(known))
        kind = f"{1 + len(more)} numbers" if more else column.type
        rows.append([name, kind, f"{len(values) - len(known):,}", extent])
    return rows + [[name, "", "", role] for name, role in source.roles.items()]


def _by_type(columns: Sequence[Column]) -> str:
    counts = Counter(column.type for column in columns)
    return "columns of the types " + ", ".join(f"{kind} ({n:,})" for kind, n in counts.items())


def _counted(counts: dict[str, int]) -> str:
    return f"{len(counts):,}: " + listed((f"{n} ({c:,})" for n, c in counts.items()), len(counts))


def _input(description: Description) -> str:
    encoder = description.encoder
    if description.columns:
        return _by_type(description.columns)
    shape = encoder.shape if encoder else description.shape
    if len(shape) == 3:
        kind = f"images of {shape[2]}×{shape[1]} pixels, {'grey' if shape[0] == 1 else 'colour'}"
    else:
        kind = f"vectors of {shape[0]:,} numbers" if shape else "texts"
    if description.beside_text:
        kind += f" and {_by_type(description.beside_text)}"
    if encoder is None:
        return kind
    return f"{kind}, through {encoder.name} ({'frozen' if encoder.digest else 'fine-tuned'})"
