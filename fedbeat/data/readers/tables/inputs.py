"""What a table gives a model: images, texts with the cells beside them, or features."""

from dataclasses import dataclass, field
from typing import Any

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import with_cells
from fedbeat.data.readers.tables.features import read_features
from fedbeat.data.readers.tables.image_columns import ImageFinder
from fedbeat.data.readers.tables.non_features import ID_REASON
from fedbeat.data.readers.tables.roles import Roles
from fedbeat.errors import require


@dataclass(frozen=True)
class Inputs:
    """What a table gives a model.

    Args:
        column: The column of texts or of images, if there is one.
        keys: The columns by which a user knows a row again, by their titles in outputs.
        unused: The reason for each column that could have been a feature, and is none.
    """

    x: Any
    column: str | None
    keys: dict[str, str]
    unused: dict[str, str]
    records: Records | None = None
    notices: list[str] = field(default_factory=list)


def read_inputs(roles: Roles, has_images: bool) -> Inputs:
    """Read the table's images, or else its texts, or else its features."""
    return _read_images(roles, has_images) or _read_texts(roles) or _read_features(roles)


def _read_images(roles: Roles, has_images: bool) -> Inputs | None:
    layout, finder = roles.layout, ImageFinder(roles.table)
    has_text = "text" in roles.by_role and not (layout.image_column or has_images)
    if has_text or layout.features or layout.expected:
        return None
    image = (
        roles.by_role["image"] if layout.image_column else _find_images(roles, finder, has_images)
    )
    if image is None:
        return None
    is_path = not roles.table.is_nested(image) and image not in roles.keys
    unused = {name: "stands beside images" for name in roles.unassigned if name != image}
    keys = roles.keys | ({"file": image} if is_path else {})
    return Inputs(finder.read_column(image), image, keys, unused)


def _find_images(roles: Roles, finder: ImageFinder, has_images: bool) -> str | None:
    """Return the first column that holds images or their paths, or else their ids."""
    candidates = [roles.by_role["image"]] if "image" in roles.by_role else roles.unassigned
    for name in candidates:
        if finder.holds_images(name):
            return name
    # Ids name images if the table lies among some, or has no other input.
    if has_images or set(roles.unassigned) <= set(roles.keys):
        for name in (*roles.keys, *candidates):
            if finder.holds_images(name, by_id=True):
                return name
    return None


def _read_texts(roles: Roles) -> Inputs | None:
    """Read the texts and the columns beside them, which test data and new rows may lack."""
    layout, table, text = roles.layout, roles.table, roles.by_role.get("text")
    listed = table.expand_names(layout.features or ())
    require(text or not layout.expects_text, f"{table.sheets[0].path} has no column of texts.")
    is_chosen = bool(listed or layout.expected)
    if text is None or (is_chosen and not layout.expects_text and text not in listed):
        return None
    unused = {}
    if not layout.is_private:
        names = [
            column.name for column in layout.expected if column.name in table.sheets[0].columns
        ]
    elif listed:
        names = [name for name in listed if name != text]
        table.require_columns(names, "--data.features names")
    else:
        names = [name for name in roles.unassigned if name not in (*roles.keys, roles.group)]
        unused = {name: ID_REASON for name in roles.unassigned if name in roles.keys}
    names = roles.without_giveaways(names)
    features = read_features(
        table, layout, names, "all" if is_chosen else "readable", is_beside_text=True
    )
    x = with_cells(table.texts(text), features.records)
    records = features.records if features.records.columns else None
    return Inputs(x, text, roles.keys, unused | features.unused, records, features.notices)


def _read_features(roles: Roles) -> Inputs:
    layout, table = roles.layout, roles.table
    names = [column.name for column in layout.expected]
    if names:
        table.require_columns(names, "the model was trained on")
    else:
        table.require_columns(layout.features or (), "--data.features names")
        table.require_columns(layout.categorical or (), "--data.categorical names")
        names = table.expand_names(layout.features or ())
    # A column named `image` holds no images here, so it may be a feature.
    excluded = (roles.assigned.keys() - {roles.by_role.get("image")}) | {roles.group}
    candidates = [name for name in table.names if name not in excluded]
    usable = roles.without_giveaways(names or candidates)
    features = read_features(table, layout, usable, "all" if names else "suitable")
    records = features.records
    require(
        records.columns,
        f"{table.sheets[0].path} has no column to learn from. It has: {', '.join(table.names)}"
        ". Name one with --data.text_column or --data.image_column, or list --data.features.",
    )
    ids = (name for name, reason in features.unused.items() if reason == ID_REASON)
    declared_group = layout.group_column if layout.group_column in layout.declared else None
    id_column = next(ids, roles.group or (declared_group if layout.is_private else None))
    keys = roles.keys or ({id_column: id_column} if id_column else {})
    return Inputs(records, None, keys, features.unused, records, features.notices)
