"""Test data and public data, read just as the clients' own data was."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedbeat.data.inputs.images import Pictures
from fedbeat.data.options import FederatedData
from fedbeat.data.preparing import (
    announced,
    decoded,
    inputs_of,
)
from fedbeat.data.readers.checks import (
    without_markers,
)
from fedbeat.data.readers.dispatch import other_parts, read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.parts import Part
from fedbeat.data.rules import ReadingRules
from fedbeat.data.source import Source, likeness
from fedbeat.errors import require
from fedbeat.seeding import numpy_generator

log = logging.getLogger(__name__)

# A source, and the rows of it that serve one purpose.
Selection = tuple[Source, np.ndarray]


def read_part(data: FederatedData, place: object, layout: Layout, part: Part = "train") -> Source:
    """Without the rows that are marked as having no label."""
    source = read(place, data.root, layout, part)
    return source if source.labels is None else without_markers(source, data.classes)


def read_test(data: FederatedData, rules: ReadingRules, source: Source) -> Selection | None:
    """`--data.test`, else the source's test part, else its validation part, if it has labels."""
    if data.test is not None:
        return aligned(data, _read_like(data, rules, source, data.test, "test"), source.classes)
    found = None
    for part in other_parts(data.source, source):
        if found:
            log.warning(
                "The %s part of %s is not used. --data.test can name it.", part, source.name
            )
        elif _has_labels(test := _read_like(data, rules, source, data.source, part), source):
            found = aligned(data, test, source.classes)
            if part != "test":
                log.warning("The %s part of %s serves as the test data.", part, source.name)
        else:
            log.warning("The %s part of %s has no labels, so it is not scored.", part, source.name)
    return found


def aligned(data: FederatedData, test: Source, classes: Sequence[str]) -> Selection:
    """The test data with the training data's classes."""
    test = _respelled(test, classes)
    relabelled = test.labelled_as(classes)
    rows = np.flatnonzero(relabelled.y >= 0)
    strangers = [test.classes[label] for label in np.unique(test.y[relabelled.y < 0]) if label >= 0]
    require(
        len(rows),
        f"The test data in {test.name} has none of the training data's classes. It has "
        f"{strangers[:10]}, and training has {list(classes[:10])}.",
    )
    require(
        data.classes or not strangers,
        f"The test data in {test.name} has classes that the training data lacks: "
        f"{strangers[:10]}. Name the classes to keep with --data.classes.",
    )
    return relabelled, rows


def read_public(
    data: FederatedData, rules: ReadingRules, source: Source
) -> tuple[Selection | None, tuple[str, ...]]:
    """The public data, labelled for one head over both sets of classes, and its own classes."""
    if data.public is None:
        return None, ()
    public = _read_like(data, rules, source, data.public, "train")
    rows = np.arange(len(public)) if public.labels is None else np.flatnonzero(public.y >= 0)
    if public.labels is None or not data.public_labels:
        return (public, rows), ()
    same_names = set(public.classes) == set(source.classes)
    if same_names if data.shared_classes is None else data.shared_classes:
        extra = tuple(name for name in public.classes if name not in source.classes)
        return (public.labelled_as(source.classes + extra), rows), extra
    return (replace(public, labels=public.y + len(source.classes)), rows), public.classes


def at_most(part: Selection, limit: int | None, seed: int) -> Selection:
    source, rows = part
    return source, np.sort(numpy_generator(seed, "limit").permutation(rows)[:limit])


def _read_like(
    data: FederatedData, rules: ReadingRules, source: Source, place: object, part: Part
) -> Source:
    """Other data, with the source's columns or at the size of its images."""
    columns = source.records.columns if source.records else ()
    other = read_part(data, place, rules.layout_for(data).expecting(columns, source.is_text), part)
    is_resized = isinstance(other.x, Pictures) or data.image_size
    shape = inputs_of(source, None).shape if is_resized and not source.is_text else None
    if place is data.source and not other.classes:
        return other  # Its images need not be decoded.
    news = tuple(each for each in other.notices if each not in source.notices)
    other, unreadable = decoded(replace(other, notices=news), shape, rules.resampling)
    require(
        other.labels is not None or not unreadable,
        f"{' '.join(other.notices[-1:])} Data without labels must be readable throughout.",
    )
    return announced(other)


def _has_labels(test: Source, source: Source) -> bool:
    """Images without labels often lie in one folder, such as `unknown`."""
    known = set(map(likeness, source.classes))
    return len(test.classes) > 1 or any(likeness(each) in known for each in test.classes)


def _respelled(test: Source, classes: Sequence[str]) -> Source:
    """`Low.` is the class `low`, if no other class looks like that."""
    alike = Counter(map(likeness, classes))
    known = {likeness(name): name for name in classes if alike[likeness(name)] == 1}
    names = tuple(known.get(likeness(name), name) for name in test.classes)
    for old, new in zip(test.classes, names, strict=True):
        if old != new:
            log.warning("The label '%s' in %s is taken for '%s'.", old, test.name, new)
    return replace(test, classes=names)
