"""Naming each client whose outcomes all seem coded in another way, with a mapping to mend them."""

from collections.abc import Mapping
from dataclasses import replace

from fedbeat.data.population import Population
from fedbeat.data.readers.outcomes.events import EVENT, NO_EVENT
from fedbeat.data.source import name_of
from fedbeat.data.study.mapping import ColumnMapping, SiteMapping
from fedbeat.data.study.mapping_file import format_column
from fedbeat.inference.label_scores import ScoredOutcomes, ScoredRows
from fedbeat.runs.run import Run


def describe_miscodings(
    run: Run, population: Population, scored: Mapping[str, ScoredRows]
) -> dict[str, str]:
    """Return, by client, what was measured and the remedy. That takes several clients."""
    if len(run.data["description"]["sizes"]) < 2:
        return {}
    verb, texts = "join" if run.data["role"] == "site" else "fit", {}
    for client, rows in scored.items():
        if not isinstance(rows, ScoredOutcomes):
            continue
        if not (miscoding := rows.target.find_miscoding(rows.logits, rows.labels)):
            continue
        mapping = population.rules.mappings.of(client)
        if miscoding.scale is None:
            fault, line = (
                "its event coded the other way round",
                _swap_events(population, rows, mapping),
            )
        else:
            fault = "its numbers in another unit"
            line = _rescale(population.source.label_name, miscoding.scale, mapping)
            line += "  # A guess. Put in the exact factor between the units."
        remedy = f"save this as maps/{client}.yaml, and {verb} anew with --data.mapping maps"
        if mapping.path:
            remedy = f"set the column in {mapping.path} as follows, and {verb} anew"
        texts[client] = (
            f"Client {client} may have {fault}. {miscoding.finding} If so, {remedy}:\n"
            f"columns:\n  {line}"
        )
    return texts


def _rescale(name: str, factor: float, mapping: SiteMapping) -> str:
    """Return a mapping's line that multiplies a column, after what the mapping does already."""
    column = mapping.columns.get(name, ColumnMapping())
    scaled = replace(column, scale=factor * column.scale, shift=factor * column.shift)
    return format_column(name, scaled)


def _swap_events(population: Population, rows: ScoredOutcomes, mapping: SiteMapping) -> str:
    """Return a mapping's line that reverses the meaning of a client's codes for the event."""
    source = population.source
    assert population.fingerprinter is not None and source.event_code is not None
    name = next(name for name, role in source.roles.items() if role == "is the event")
    cells = population.fingerprinter.written_cells(name)
    is_event = source.numbers_and_events[1][source.y]
    censored_code = EVENT if source.event_code == NO_EVENT else NO_EVENT
    values = {
        name_of(cells[row]): censored_code if is_event[row] else source.event_code
        for row in rows.rows.tolist()
    }
    column = mapping.columns.get(name, ColumnMapping())
    return format_column(name, replace(column, values=dict(sorted(values.items()))))
