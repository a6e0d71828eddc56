"""What is odd about a source's labels and clients, and is worth a notice."""

import numpy as np

from fedbeat.data.source import Source, encode, look_alikes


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
