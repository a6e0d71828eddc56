"""Checks of a source's labels and clients, which skip rows, add notices or refuse the data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fedbeat.data.readers.layout import ERROR_VALUES
from fedbeat.data.readers.measurements import cannot_be_classes, may_be_rare_measurements
from fedbeat.data.source import Source, encode, look_alikes, name_of
from fedbeat.errors import UserError, require

# Markers for a row without a label.
NO_LABEL = re.compile(
    rf"nan|null|n/a|\?|--?|un-?labell?ed|no[-_ ]?labels?|{ERROR_VALUES}", re.IGNORECASE
)
# Markers among numeric labels only. Among words they may be classes, such as a severity of None.
NO_NUMBER = re.compile(r"na|none|\.", re.IGNORECASE)
NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?")
QUANTITY = re.compile(r"-?[$€£]? ?-?\d[\d.,]*(e[+-]?\d+)?( ?[%€]| [a-zA-Z/]{1,6})?")
LIST = re.compile(r"[\[{].*,.*[\]}]")
BETWEEN_LABELS = re.compile(r"\s*[,;|]\s*")


def skip_unlabelled_rows(source: Source, wanted: Sequence[int | str] | None) -> Source:
    """Skip the rows with a label such as `n/a`, unless that label is among the `wanted` classes."""
    candidates = [name for name in source.classes if name not in (wanted or ())]
    markers = [name for name in candidates if NO_LABEL.fullmatch(name)]
    classes = [
        name for name in source.classes if not (name in markers or NO_NUMBER.fullmatch(name))
    ]
    if len(classes) > 1 and all(map(NUMBER.fullmatch, classes)):
        markers += filter(NO_NUMBER.fullmatch, candidates)
    if not markers:
        return source
    rows = np.flatnonzero(np.isin(source.y, [source.classes.index(name) for name in markers]))
    reason = f"{len(rows):,} rows whose label says that there is none ({', '.join(markers)})"
    remaining = [name for name in source.classes if name not in markers]
    return source.without(reason, rows).labelled_as(remaining)


def require_classes(source: Source, is_certain: bool, is_site: bool) -> None:
    """Refuse a label that holds several labels or, unless it `is_certain`, may be a quantity."""
    names, class_set = source.classes, set(source.classes)
    if not is_certain:
        _require_no_quantity(source, is_site)
    for label, name in enumerate(names):
        parts = set(BETWEEN_LABELS.split(name))
        joins_classes = len(parts) > 1 and parts <= class_set and not NUMBER.fullmatch(name)
        if LIST.fullmatch(name) or joins_classes:
            raise UserError(
                f"{source.where(int(np.argmax(source.y == label)))} has several labels: {name}. "
                "To predict several for each row, give --data.target labels. Otherwise keep one "
                "label in each, or list the classes to learn in --data.classes, which skips all "
                "other rows."
            )


def _require_no_quantity(source: Source, is_site: bool) -> None:
    """Refuse numbers that few rows share. A site would send them as the names of its classes."""
    is_number = np.array([bool(QUANTITY.fullmatch(name)) for name in source.classes], bool)
    if is_number.sum() < 2 or is_number.mean() < (0.5 if is_site else 1):
        return
    numerals = (re.sub(r",(?=\d{3}\b)", "", name) for name in compress(source.classes, is_number))
    values = np.array([float(NUMBER.findall(text)[0].replace(",", ".")) for text in numerals])
    counts = np.bincount(source.y[source.y >= 0], minlength=len(is_number))[is_number]
    is_doubtful = is_site and may_be_rare_measurements(values, counts)
    require(
        not (is_doubtful or cannot_be_classes(values, counts)),
        f"The label of {source.name} looks like a quantity: it has {len(values):,} different "
        f"numbers, from {values.min():g} to {values.max():g}. To predict a number, give "
        "--data.target number. If they are classes, give --data.target classes.",
    )


def skip_rows_without_client(source: Source) -> Source:
    """Skip the labelled rows whose client is empty."""
    if "" not in _client_names(source):
        return source
    codes, names = encode(source.fields["client"])
    rows = np.flatnonzero((codes == names.index("")) & (source.y >= 0))
    # A spreadsheet that is saved as text writes a merged cell in its first row alone.
    is_named_once = len(source) - len(rows) == len(names) - 1 and len(rows) > len(source) / 2
    require(
        not is_named_once or rows[0] == 0,
        f"{source.name} names each client in one row only, and {len(rows):,} rows have none. If "
        "those cells were merged, give the .xlsx file itself. Otherwise fill them in.",
    )
    return source.without("no client", rows)


def add_label_notices(source: Source) -> Source:
    """Note empty rows, classes and clients that look alike, and classes with one sample."""
    if not source.is_text:  # Empty texts are noted as they are read.
        rows = source.empty_rows[source.y[source.empty_rows] >= 0]
        source = source.with_notice(
            f"Kept, although empty but for the label, {len(rows):,} rows", rows
        )
    if source.target == "classes":
        source = _note_look_alikes(source, source.y, source.classes, "classes")
    if look_alikes(_client_names(source)):
        source = _note_look_alikes(source, *encode(source.fields["client"]), "clients")
    if source.target != "classes":
        notices = (
            f"{' and '.join(map(repr, group))} look alike, but count as different labels."
            for group in look_alikes(source.tags)
        )
        return replace(source, notices=(*source.notices, *notices))
    if "-1" in source.classes and {"0", "1", "2"} <= set(source.classes):
        finding = "The label -1 is a class. If it means none, list the others in --data.classes"
        source = source.with_notice(finding, np.flatnonzero(source.y == source.classes.index("-1")))
    labels, first_rows, counts = np.unique(source.y, return_index=True, return_counts=True)
    is_single = (counts == 1) & (labels >= 0)
    names = ", ".join(f"'{source.classes[label]}'" for label in labels[is_single][:10])
    return source.with_notice(f"The only sample of its class ({names})", first_rows[is_single])


def _client_names(source: Source) -> list[str]:
    """Return the distinct clients, which is quicker than numbering each row's."""
    return list({name_of(cell) for cell in set(source.fields.get("client", ()))})


def _note_look_alikes(
    source: Source, codes: np.ndarray, names: tuple[str, ...], noun: str
) -> Source:
    for group in look_alikes(names):
        spellings = " and ".join(f"'{name}'" for name in group)
        rows = [int(np.argmax(codes == names.index(name))) for name in group]
        source = source.with_notice(f"{spellings} look alike, but count as different {noun}", rows)
    return source
