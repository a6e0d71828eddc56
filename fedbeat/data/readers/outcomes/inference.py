"""Which kind of outcome a column of labels holds, where no option says so."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from fedbeat.data.readers.checks import NUMBER
from fedbeat.data.readers.layout import SURVIVAL_ROLES, Layout
from fedbeat.data.readers.measurements import MAX_SURE_CLASSES, MIN_MEASUREMENTS, are_measurements
from fedbeat.data.readers.outcomes.tags import are_indicators, is_list, split_tags
from fedbeat.data.readers.tables.cells import Cells
from fedbeat.data.readers.tables.column_types import TYPES, infer_type
from fedbeat.data.readers.tables.table import Table
from fedbeat.notices import Minor
from fedbeat.targets.target import TargetKind

# With more different words among numbers, in more of the rows, all are codes. Fewer are mistakes.
MAX_WORDS, MAX_SHARE_OF_WORDS = 3, 0.02
# With fewer rows of several labels than this, those rows may be mistakes.
MIN_LISTS, MIN_SHARE_OF_LISTS = 2, 0.05


def settle_target(name: str, table: Table, layout: Layout) -> tuple[Layout, list[str]]:
    """Return the layout with a target, and a notice if that was inferred and may surprise."""
    if layout.target:
        return layout, []
    label = next((column for column in layout.names("label") if column in table.names), None)
    if not (layout.header or layout.label_column):
        label = table.names[-1]
    target: TargetKind | None = "classes"
    if layout.is_private and not (layout.is_new_input or layout.classes):
        if label:
            target = _infer_target(table, label, layout)
        elif not layout.label_column and {*SURVIVAL_ROLES} <= {*table.names}:
            target = "survival"
    notices = {
        None: f"Each of the many numbers in the column '{label}' of {name} is taken as a class. If "
        "they are measurements, give --data.target number, and otherwise --data.target classes.",
        "number": f"The column '{label}' of {name} holds measurements, so a number is predicted "
        "(--data.target number). To take each value as a class, give --data.target classes.",
        "labels": f"The column '{label}' of {name} holds lists, so several labels are predicted "
        "for each row (--data.target labels).",
        "survival": f"{name} has the columns 'time' and 'event' and no 'label', so the time to "
        "that event is predicted (--data.target survival).",
    }
    settled = replace(layout, target=target or "classes")
    rank = Minor if target else str  # The result shows which target was taken.
    return settled, [rank(notices[target])] if target in notices else []


def _infer_target(table: Table, name: str, layout: Layout) -> TargetKind | None:
    """Return what the column holds, or None if many numbers may be classes or measurements."""
    if table.is_nested(name):
        return "labels"
    counted = pc.value_counts(table.strings(name))
    cells, counts = counted.field("values"), counted.field("counts").to_numpy()
    if pc.any(pc.match_substring_regex(cells, r"\||^\s*([\[{]|c?\(.*,)")).as_py():
        return "labels" if _are_lists(cells.to_pylist(), counts) else "classes"
    if table.sheets[0].class_names.get(name):
        return "classes"
    is_few = len(cells) <= MAX_SURE_CLASSES and len(table) >= 1.5 * len(cells)
    if is_few or len(cells) < MIN_MEASUREMENTS:
        return "classes"
    cells_by_file = [Cells(sheet, name, layout) for sheet in table.sheets]
    kind = infer_type(cells_by_file, None)
    if kind not in ("number", "amount"):
        return "classes"
    parsed = [TYPES[kind].read(cells) for cells in cells_by_file]
    values = np.concatenate([part.values for part in parsed])
    words = table.strings(name).filter(np.concatenate([part.is_invalid for part in parsed]))
    if len(words.unique()) > MAX_WORDS and len(words) > MAX_SHARE_OF_WORDS * len(values):
        return "classes"
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    return "number" if are_measurements(distinct, counts) else None


def _are_lists(cells: list[str], counts: np.ndarray) -> bool:
    """Return whether enough rows have several labels. Paths such as `animal|cat` are classes."""
    cells = [cell.strip() for cell in cells]
    tag_lists = [split_tags(cell) for cell in cells]
    has_several = np.array([len(tags) > 1 for tags in tag_lists])
    if counts[list(map(is_list, cells))].sum() > counts.sum() / 2:
        if are_indicators(tag_lists):  # With exactly one 1 in each row, they are classes.
            return any(
                sum(mark.lower() in ("1", "true") for mark in marks) != 1 for marks in tag_lists
            )
        # Pairs such as (245, 1) are no labels.
        are_pairs = all(len(tags) == 2 and NUMBER.fullmatch(tags[0]) for tags in tag_lists)
        return bool(has_several.any()) and not are_pairs
    single_tags = {tags[0] for tags in tag_lists if len(tags) == 1}
    joins_classes = any(len(tags) > 1 and single_tags.issuperset(tags) for tags in tag_lists)
    places = {(tag, place) for tags in tag_lists for place, tag in enumerate(tags)}
    has_moving_tag = len(places) > len({tag for tag, _ in places})
    has_repeats = any(len(set(tags)) < len(tags) for tags in tag_lists)  # As in the genotype A|A.
    are_sets = joins_classes or (has_moving_tag and not has_repeats)
    return are_sets and counts[has_several].sum() >= max(
        MIN_LISTS, MIN_SHARE_OF_LISTS * counts.sum()
    )
