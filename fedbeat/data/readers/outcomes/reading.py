"""A table's outcomes, each as one text, so that rows point to them as they do to classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.outcomes.events import event_code, read_events
from fedbeat.data.readers.outcomes.numbers import format_numbers, read_measurements
from fedbeat.data.readers.outcomes.tags import join_tags, read_tags
from fedbeat.data.readers.tables.cells import ParsedColumn
from fedbeat.data.readers.tables.missing_codes import advise_on_codes, find_missing_codes
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, name_of, natural_order
from fedbeat.errors import UserError, require
from fedbeat.listing import format_list
from fedbeat.targets.survival import CENSORED
from fedbeat.targets.target import TargetKind


@dataclass(frozen=True)
class Outcomes:
    """The outcomes of a table's N rows. `Source` explains the fields that it has too.

    Args:
        positions: Each row's position in `texts`, [N], or -1 if it has no outcome.
        numbers: Each row's value or time, [N], with NaN for a gap.
        events: 1 where the event happened, 0 where it did not, and NaN for a gap, [N].
    """

    target: TargetKind
    positions: np.ndarray
    texts: tuple[str, ...]
    notices: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    unit: str | None = None
    event_code: str | None = None
    numbers: np.ndarray | None = None
    events: np.ndarray | None = None

    def add_to(self, source: Source, layout: Layout) -> Source:
        """Return the source with these outcomes. Test or public data may have none at all."""
        if not self.texts:
            require(
                not layout.is_private,
                f"No row of {source.name} has an outcome to learn from. To have a trained model "
                "predict these rows, use `fedbeat predict`.",
            )
            return source
        source = replace(
            source,
            labels=self.positions,
            classes=self.texts,
            notices=(*source.notices, *self.notices),
            target=self.target,
            tags=self.tags,
            unit=self.unit,
            event_code=self.event_code,
        )
        reason = "no label" if self.events is None else "no time or no event"
        return source.without(reason, np.flatnonzero(self.positions < 0))


def read_outcomes(table: Table, by_role: Mapping[str, str], layout: Layout) -> Outcomes:
    """Read the outcomes of `layout.target` from the columns of the label, or time and event."""
    if layout.target == "survival":
        return _read_survival(table, by_role["time"], by_role["event"], layout)
    read = _read_numbers if layout.target == "number" else _read_labels
    return read(table, by_role["label"], layout)


def _read_numbers(table: Table, name: str, layout: Layout) -> Outcomes:
    parsed = read_measurements(table, name, layout)
    positions, distinct = _index_values(parsed.values)
    texts, notices = tuple(format_numbers(distinct)), _notices(name, parsed, layout)
    unit = parsed.detail or None
    return Outcomes("number", positions, texts, notices, unit=unit, numbers=parsed.values)


def _read_survival(table: Table, time: str, event: str, layout: Layout) -> Outcomes:
    parsed = read_measurements(table, time, layout)
    if (is_negative := parsed.values < 0).any():
        row = int(is_negative.argmax())
        raise UserError(
            f"A time cannot be negative, but {table.where(row)} has '{table.texts(time)[row]}' in "
            f"the column '{time}'. Correct or empty that cell."
        )
    events, notice = read_events(table, event, layout)
    time_positions, times = _index_values(parsed.values)
    # A pair of a time and an event is one whole number, which is odd for an event.
    positions, pairs = _index_values(
        np.where(time_positions < 0, np.nan, 2 * time_positions + events)
    )
    time_texts = format_numbers(times[pairs.astype(int) // 2])
    texts = (
        text if pair % 2 else text + CENSORED for text, pair in zip(time_texts, pairs, strict=True)
    )
    return Outcomes(
        "survival",
        positions,
        tuple(texts),
        (*_notices(time, parsed, layout), *filter(None, [notice])),
        unit=parsed.detail or None,
        event_code=event_code(layout.event_value),
        numbers=parsed.values,
        events=events,
    )


def _read_labels(table: Table, name: str, layout: Layout) -> Outcomes:
    """Read several labels for each row, and keep those of `layout.classes` if it lists any."""
    wanted = list(dict.fromkeys(map(name_of, layout.classes or ())))
    cell_positions, tag_lists = read_tags(table, name, wanted, layout.reads_cells_alone)
    found = sorted({tag for tags in tag_lists for tag in tags or ()}, key=natural_order)
    kept = set(wanted or found)
    notices = []
    if others := [f"'{tag}'" for tag in found if tag not in kept]:
        reason = "--data.classes lacks" if layout.is_private else "the training data lacks"
        notices.append(
            f"Labels of {table.sheets[0].path} that {reason} are left out, and their rows kept: "
            f"{format_list(others)}."
        )
    cell_texts = [
        None if tags is None else join_tags(kept.intersection(tags)) for tags in tag_lists
    ]
    has_labels = bool(found or (wanted and layout.is_private))
    texts = sorted(filter(None, set(cell_texts))) if has_labels else []
    position = {text: index for index, text in enumerate(texts)}
    lookup = np.array([position.get(text or "", -1) for text in cell_texts])
    tags = tuple(wanted or found)
    return Outcomes("labels", lookup[cell_positions], tuple(texts), tuple(notices), tags)


def _index_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's position among the distinct values, or -1 for NaN, and those values."""
    is_known = ~np.isnan(values)
    positions = np.full(len(values), -1)
    distinct, positions[is_known] = np.unique(values[is_known], return_inverse=True)
    return positions, distinct


def _notices(name: str, parsed: ParsedColumn, layout: Layout) -> tuple[str, ...]:
    findings = list(parsed.findings)
    if layout.is_private and (codes := find_missing_codes(parsed.values)):
        shown = format_numbers(np.array(codes))
        findings.append(
            f"has {' or '.join(shown)} in {np.isin(parsed.values, codes).sum():,} rows, far from "
            f"its other values. {advise_on_codes(name, shown)}"
        )
    return tuple(f"The column '{name}' {finding}." for finding in findings)
