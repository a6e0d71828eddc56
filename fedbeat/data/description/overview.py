"""What was understood of the data, in a few lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from fedbeat.data.description.description import Description
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.population import Population
from fedbeat.data.source import Source
from fedbeat.listing import format_list


def overview(population: Population, description: Description) -> str:
    source, clients = population.source, population.clients
    sizes = {name: len(client.train) + len(client.holdout) for name, client in clients.items()}
    held_out = sum(len(client.holdout) for client in clients.values())
    skipped = int((source.y < 0).sum())
    lines = {
        "Rows": f"{len(source):,} in {source.name}; {skipped:,} skipped, "
        f"{sum(sizes.values()) - held_out:,} to train on, {held_out:,} held out",
        "Input": _format_input(description),
        "Clients": _format_counts(sizes),
        **_describe_outcomes(population, description),
        "Test": "none",
    }
    if population.test:
        lines["Test"] = f"{len(population.test):,} samples"
    if population.public:
        lines["Public"] = f"{len(population.public):,} samples"
    return "\n".join(f"{title:<8} {text}" for title, text in lines.items())


def _describe_outcomes(population: Population, description: Description) -> dict[str, str]:
    """Return a title and a line on the outcomes of the training and held-out rows."""
    source, clients = population.source, population.clients.values()
    parts = [part for client in clients for part in (client.train, client.holdout)]
    if source.target == "classes":
        labels = np.concatenate([part.labels for part in parts])
        counts = np.bincount(labels, minlength=description.num_classes)
        return {"Classes": _format_counts(dict(zip(description.classes, counts, strict=True)))}
    positions = population.checks.labels[torch.cat([part.rows for part in parts])].numpy()
    if source.target == "labels":
        has_tag = description.target.encode(source.classes).double().numpy()
        sizes = np.bincount(positions, minlength=len(has_tag))
        by_tag = dict(zip(description.classes, (sizes @ has_tag).astype(int), strict=True))
        untagged = sizes[~has_tag.any(1)].sum()
        return {"Labels": f"{_format_counts(by_tag)}; {untagged:,} rows have none"}
    values, events = (part[positions] for part in source.numbers_and_events)
    low, median, high = np.quantile(values, [0, 0.5, 1])
    extent = f"{low:g} to {high:g} {source.unit or ''}".strip() + f", median {median:g}"
    if source.target == "number":
        return {"Number": extent}
    return {"Survival": f"{events.sum():,} events, {(~events).sum():,} censored; times {extent}"}


def column_table(source: Source) -> list[list[str]]:
    """Return a row for each column of a table: name, type, number of gaps, and range or role."""
    by_name = defaultdict(list)
    for column in source.records.columns if source.records else ():
        by_name[re.sub(r"\[\d+\]$", "", column.name)].append(column)  # A list is shown as one.
    rows = []
    for name, (column, *more) in by_name.items():
        assert source.records is not None
        parts = [source.records.column(part.name)[1] for part in (column, *more)]
        values = np.concatenate(parts) if more else parts[0]
        gap_count = np.count_nonzero(np.isnan(values))
        if names := column.categories:
            extent = f"{len(names):,}: {format_list(names)}"
        else:
            extent = " to ".join(map(column.format_value, column.with_span_of(values).span or ()))
        kind = f"{1 + len(more)} numbers" if more else column.type
        rows.append([name, kind, f"{gap_count:,}", extent])
    return rows + [[name, "", "", role] for name, role in source.roles.items()]


def _format_types(columns: Sequence[Column]) -> str:
    counts = Counter(column.type for column in columns)
    return "columns of the types " + ", ".join(f"{kind} ({n:,})" for kind, n in counts.items())


def _format_counts(counts: dict[str, int]) -> str:
    entries = [f"{name} ({count:,})" for name, count in counts.items()]
    return f"{len(counts):,}: {format_list(entries)}"


def _format_input(description: Description) -> str:
    encoder = description.encoder
    if description.columns:
        return _format_types(description.columns)
    shape = encoder.shape if encoder else description.shape
    if len(shape) == 3:
        kind = f"images of {shape[2]}×{shape[1]} pixels, {'grey' if shape[0] == 1 else 'colour'}"
    else:
        kind = f"vectors of {shape[0]:,} numbers" if shape else "texts"
    if description.beside_text:
        kind += f" and {_format_types(description.beside_text)}"
    if encoder is None:
        return kind
    return f"{kind}, through {encoder.name} ({'frozen' if encoder.digest else 'fine-tuned'})"
