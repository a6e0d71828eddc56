"""Reading the test set and the public set in the same way as the clients' own data."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.options import FederatedData
from fedbeat.data.preparing import (
    build_inputs,
    decode_images,
    log_notices,
)
from fedbeat.data.readers.checks import (
    skip_unlabelled_rows,
)
from fedbeat.data.readers.dispatch import other_parts, read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.parts import Part
from fedbeat.data.rules import ReadingRules
from fedbeat.data.source import Source, normalize_label
from fedbeat.data.study.mapping import Mappings
from fedbeat.errors import require
from fedbeat.notices import Minor
from fedbeat.seeding import numpy_generator

log = logging.getLogger(__name__)

# A source, and the rows of it that serve one purpose.
Selection = tuple[Source, np.ndarray]


def read_part(
    data: FederatedData, location: object, layout: Layout, part: Part = "train"
) -> Source:
    """Read one part of a data set, without the rows that are marked as unlabelled."""
    source = read(location, data.root, layout, part)
    if source.labels is None or source.target != "classes":
        return source
    require(
        layout.target in (None, "classes") or (part == "train" and not layout.is_private),
        f"{source.name} has one class for each sample, and data.target is {layout.target}. Give "
        "the outcomes in a table, which may name images by their paths.",
    )
    return skip_unlabelled_rows(source, data.classes)


def read_test(data: FederatedData, rules: ReadingRules, source: Source) -> Selection | None:
    """Read `--data.test`, else the source's test or validation part. Return None if none exists."""
    if data.test is not None:
        test = _read_like(data, rules, source, data.test, "test")
        return align_classes(data, test, source.classes)
    selection = None
    for part in other_parts(data.source, source):
        if selection:
            log.warning(
                "The %s part of %s is not used. --data.test can name it.", part, source.name
            )
            continue
        test = _read_like(data, rules, source, data.source, part)
        if _has_labels(test, source):
            selection = align_classes(data, test, source.classes)
            if part != "test":
                log.warning(Minor("The %s part of %s serves as the test data."), part, source.name)
        else:
            log.warning("The %s part of %s has no labels, so it is not scored.", part, source.name)
    return selection


def align_classes(data: FederatedData, test: Source, classes: Sequence[str]) -> Selection:
    """Return the test data labelled with the training classes, and the rows that have one."""
    if test.target != "classes":
        return test, np.flatnonzero(test.y >= 0)
    test = _match_spellings(test, classes)
    relabelled = test.labelled_as(classes)
    rows = np.flatnonzero(relabelled.y >= 0)
    unknown_classes = [
        test.classes[label] for label in np.unique(test.y[relabelled.y < 0]) if label >= 0
    ]
    require(
        len(rows),
        f"The test data in {test.name} has none of the training data's classes. It has "
        f"{unknown_classes[:10]}, and training has {list(classes[:10])}.",
    )
    require(
        data.classes or not unknown_classes,
        f"The test data in {test.name} has classes that the training data lacks: "
        f"{unknown_classes[:10]}. Name the classes to keep with --data.classes.",
    )
    return relabelled, rows


def read_public(
    data: FederatedData, rules: ReadingRules, source: Source
) -> tuple[Selection | None, tuple[str, ...]]:
    """Return the public data and the classes that it alone has, whose labels follow the others."""
    if data.public is None:
        return None, ()
    # Every site has the same copy, so it is in the study's terms already.
    public = _read_like(data, replace(rules, mappings=Mappings()), source, data.public, "train")
    if public.target != source.target:  # Such as a named set, whose classes are of no use.
        public = replace(public, labels=None)
    rows = np.arange(len(public)) if public.labels is None else np.flatnonzero(public.y >= 0)
    if public.labels is None or not data.public_labels or source.target != "classes":
        return (public, rows), ()
    has_same_classes = set(public.classes) == set(source.classes)
    if has_same_classes if data.shared_classes is None else data.shared_classes:
        extra_classes = tuple(name for name in public.classes if name not in source.classes)
        return (public.labelled_as(source.classes + extra_classes), rows), extra_classes
    return (replace(public, labels=public.y + len(source.classes)), rows), public.classes


def subsample(selection: Selection, limit: int | None, seed: int) -> Selection:
    """Return at most `limit` of the selected rows, drawn at random and sorted."""
    source, rows = selection
    return source, np.sort(numpy_generator(seed, "limit").permutation(rows)[:limit])


def _read_like(
    data: FederatedData, rules: ReadingRules, source: Source, location: object, part: Part
) -> Source:
    """Read other data with the source's columns, or at the size of the source's images."""
    records = source.records
    columns = list(map(Column.with_span_of, records.columns, records.values.T)) if records else []
    layout = rules.with_target(source.target).layout_for(data).expecting(columns, source.is_text)
    layout = replace(layout, classes=source.tags or layout.classes, outcome_unit=source.unit)
    if location is data.public and source.target != "classes" and not data.public_labels:
        layout = replace(layout, is_new_input=True)  # Its labels may be of any kind.
    other = read_part(data, location, layout, part)
    is_resized = isinstance(other.x, ImageFiles) or data.image_size
    shape = build_inputs(source, None).shape if is_resized and not source.is_text else None
    if location is data.source and not other.classes:
        return other  # Its images need not be decoded.
    new_notices = tuple(notice for notice in other.notices if notice not in source.notices)
    other, unreadable = decode_images(replace(other, notices=new_notices), shape, rules.resampling)
    require(
        other.labels is not None or not unreadable,
        f"{' '.join(other.notices[-1:])} Data without labels must be readable throughout.",
    )
    return log_notices(other)


def _has_labels(test: Source, source: Source) -> bool:
    """Return False for unlabelled images, which often lie in one folder such as `unknown`."""
    if source.target != "classes":
        return test.labels is not None
    known = set(map(normalize_label, source.classes))
    return len(test.classes) > 1 or any(normalize_label(name) in known for name in test.classes)


def _match_spellings(test: Source, classes: Sequence[str]) -> Source:
    """Read a label such as `Low.` as the class `low`, if no other class looks like that."""
    counts = Counter(map(normalize_label, classes))
    spellings = {
        normalize_label(name): name for name in classes if counts[normalize_label(name)] == 1
    }
    names = tuple(spellings.get(normalize_label(name), name) for name in test.classes)
    for old, new in zip(test.classes, names, strict=True):
        if old != new:
            log.warning("The label '%s' in %s is taken for '%s'.", old, test.name, new)
    return replace(test, classes=names)
