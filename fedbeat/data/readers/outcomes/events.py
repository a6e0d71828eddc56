"""A column that says whether each row's event happened, or whether its time is censored."""

import re

import numpy as np

from fedbeat.data.inputs.tabular import NO, YES
from fedbeat.data.readers.checks import NO_LABEL
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import encode, name_of
from fedbeat.errors import UserError, require
from fedbeat.listing import format_list

EVENT, NO_EVENT = "1", "0"
# The last of each is how cBioPortal writes it.
EVENT_WORDS = (*YES, "dead", "died", "death", "deceased", "event", "1:deceased")
NO_EVENT_WORDS = (*NO, "alive", "living", "survived", "censored", "no event", "0:living")
# In a column of such a name, 1 may well mean that there was no event.
REVERSED_NAME = re.compile(r"(is[\W_]?)?(cens\w*|cnsr|alive|survived)")
HOW_TO_NAME = "Say which code is the event with --data.event_value. All others are then censored"


def normalize_code(cell: object) -> str:
    """Return a code in the form in which codes are compared. Yes and dead, for example, are 1."""
    code = name_of(cell).lower()
    return EVENT if code in EVENT_WORDS else NO_EVENT if code in NO_EVENT_WORDS else code


def event_code(event_value: object) -> str:
    """Return the code that marks an event, given the option `event_value`."""
    return EVENT if event_value is None else normalize_code(event_value)


def read_events(table: Table, name: str, layout: Layout) -> tuple[np.ndarray, str | None]:
    """Return 1 for an event, 0 for none and NaN for a gap, [N], and any notice on the codes."""
    positions, cells = encode(table.strings(name))
    codes = np.array([normalize_code(cell) for cell in cells], object)
    is_event = codes == event_code(layout.event_value)
    is_gap = ~is_event & [_is_gap(code, layout) for code in codes]
    events = np.where(is_gap, np.nan, is_event)[positions]

    def list_cells(is_chosen: np.ndarray) -> str:
        chosen = np.flatnonzero(is_chosen)
        return format_list(chosen, lambda index: f"'{cells[index]}'")

    if layout.event_value is None:
        is_unclear = (~is_gap & ~np.isin(codes, (EVENT, NO_EVENT)))[positions]
        if is_unclear.any():
            row = int(is_unclear.argmax())
            raise UserError(
                f"The column '{name}' has the codes {list_cells(~is_gap)}, such as "
                f"'{cells[positions[row]]}' in {table.where(row)}. {HOW_TO_NAME}. If that cell is "
                "a mistake, correct or empty it."
            )
        require(
            not REVERSED_NAME.fullmatch(name),
            f"By its name, the column '{name}' may mark the rows without an event. {HOW_TO_NAME}.",
        )
        return events, None
    require(
        is_event.any() or len(set(codes[~is_gap])) < 2,
        f"--data.event_value is {layout.event_value}, but the column '{name}' of "
        f"{table.sheets[0].path} has only {list_cells(~is_gap)}.",
    )
    censored = list_cells(~is_gap & ~is_event) or "nothing"
    return events, (
        f"In the column '{name}', {layout.event_value} is the event ({np.sum(events == 1):,} "
        f"rows), and {censored} is censored ({np.sum(events == 0):,} rows)."
    )


def _is_gap(code: str, layout: Layout) -> bool:
    """Return whether a code marks a missing value. `None` may mean that nothing happened."""
    return code != "none" and (code in layout.gap_codes or bool(NO_LABEL.fullmatch(code)))
