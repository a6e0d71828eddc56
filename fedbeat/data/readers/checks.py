"""What is odd about a source's labels and clients, and is worth a notice."""

import re
from collections.abc import Sequence

import numpy as np

from fedbeat.data.source import Source, encode, look_alikes
from fedbeat.errors import UserError, require

# In any letter case, these say that a row has no label.
NO_LABEL = re.compile(r"nan|null|#?n/a|\?|--?|un-?labell?ed|no[-_ ]?labels?", re.IGNORECASE)
# So do these among numbers. Among words they may be classes, as in a severity of None.
NO_NUMBER = re.compile(r"na|none|\.", re.IGNORECASE)
NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?")
QUANTITY = re.compile(r"-?[$€£]? ?-?\d[\d.,]*(e[+-]?\d+)?( ?[%€]| [a-zA-Z/]{1,6})?")
LIST = re.compile(r"[\[{].*,.*[\]}]")
BETWEEN_LABELS = re.compile(r"\s*[,;|]\s*")
# With fewer different numbers than this, a label is never taken for a quantity.
MANY_VALUES = 20


def without_markers(source: Source, wanted: Sequence[int | str] | None) -> Source:
    """Skip the rows whose label says that there is none, unless that is wanted as a class."""
    names = [name for name in source.classes if name not in (wanted or ())]
    markers = [name for name in names if NO_LABEL.fullmatch(name)]
    rest = [
        name for name in source.classes if name not in markers and not NO_NUMBER.fullmatch(name)
    ]
    if len(rest) > 1 and all(map(NUMBER.fullmatch, rest)):
        markers += filter(NO_NUMBER.fullmatch, names)
    if not markers:
        return source
    rows = np.flatnonzero(np.isin(source.y, [source.classes.index(each) for each in markers]))
    reason = f"{len(rows):,} rows whose label says that there is none ({', '.join(markers)})"
    return source.without(reason, rows).labelled_as([c for c in source.classes if c not in markers])


def require_classes(source: Source) -> None:
    """Refuse a label that is a quantity, or that holds several labels."""
    names, known = source.classes, set(source.classes)
    if len(names) > MANY_VALUES and all(map(QUANTITY.fullmatch, names)):
        numerals = (re.sub(r",(?=\d{3}\b)", "", name) for name in names)
        values = np.array([float(NUMBER.findall(each)[0].replace(",", ".")) for each in numerals])
        is_spread = np.any(values % 1) or np.ptp(values) > 10 * len(values)
        require(
            not is_spread or np.count_nonzero(source.y >= 0) >= 3 * len(names),
            f"The label of {source.name} looks like a quantity: it has {len(names):,} different "
            f"numbers, from {values.min():g} to {values.max():g}. fedbeat predicts classes. Cut it "
            "into ranges, or name another column with --data.label_column.",
        )
    for label, name in enumerate(names):
        parts = set(BETWEEN_LABELS.split(name))
        if LIST.fullmatch(name) or (
            len(parts) > 1 and parts <= known and not NUMBER.fullmatch(name)
        ):
            raise UserError(
                f"{source.where(int(np.argmax(source.y == label)))} has several labels: {name}. "
                "fedbeat predicts one class for each row. Keep one label in each, or list the "
                "classes to learn in --data.classes, which skips all other rows."
            )


def without_ownerless(source: Source) -> Source:
    if "client" not in source.fields:
        return source
    owners, names = encode(source.fields["client"])
    if "" not in names:
        return source
    return source.without(
        "no client", np.flatnonzero((owners == names.index("")) & (source.y >= 0))
    )


def with_label_notices(source: Source) -> Source:
    """Note classes and clients that look like one another, and classes with one sample."""
    source = _with_look_alikes(source, source.y, source.classes, "classes")
    if "client" in source.fields:
        source = _with_look_alikes(source, *encode(source.fields["client"]), "clients")
    if "-1" in source.classes and {"0", "1", "2"} <= set(source.classes):
        finding = "The label -1 is a class. If it means none, list the others in --data.classes"
        source = source.noting(finding, np.flatnonzero(source.y == source.classes.index("-1")))
    labels, firsts, counts = np.unique(source.y, return_index=True, return_counts=True)
    alone = (counts == 1) & (labels >= 0)
    names = ", ".join(f"'{source.classes[label]}'" for label in labels[alone][:10])
    return source.noting(f"The only sample of its class ({names})", firsts[alone])


def _with_look_alikes(
    source: Source, codes: np.ndarray, names: tuple[str, ...], what: str
) -> Source:
    for group in look_alikes(names):
        spelled = " and ".join(f"'{name}'" for name in group)
        rows = [int(np.argmax(codes == names.index(name))) for name in group]
        source = source.noting(f"{spelled} look alike, but count as different {what}", rows)
    return source
