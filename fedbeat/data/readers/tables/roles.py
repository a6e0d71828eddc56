"""Which column of a table is what: the label, the client, the id, and the input."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedbeat.data.inputs.images import SUFFIXES, Pictures
from fedbeat.data.readers.layout import USUAL_NAMES, Layout, key
from fedbeat.data.readers.tables.features import is_named_id, read_features
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source


def source_of(name: str, table: Table, layout: Layout) -> Source:
    role = {each: _find(table, layout, each) for each in USUAL_NAMES}
    table.require((layout.is_private and layout.ignore) or (), "--data.ignore names")
    aside = {*role.values(), *map(key, (*layout.fields, *(layout.ignore or ())))}
    others = [each for each in table.names if each not in aside]
    key_name = role["id"] or next((each for each in others if is_named_id(table, each)), None)
    keys = {key_name: table.texts(key_name)} if key_name else {}
    notices = [notice for sheet in table.sheets for notice in sheet.notices]
    has_features = bool(layout.features or layout.expected)
    image = role["image"] or next((each for each in others if _holds_images(table, each)), None)
    text = None if layout.image_column else role["text"]

    if (
        image
        and not (text or has_features)
        and (layout.image_column or _holds_images(table, image))
    ):
        x: object = _pictures(table, image)
        keys |= {} if table.is_nested(image) else {"file": table.texts(image)}
        read = [each for each in others if each != image]
    elif text and not has_features:
        x, read = table.texts(text), others
    else:
        candidates = [each for each in table.names if each not in aside or each == role["image"]]
        x, ids, found = read_features(table, layout, candidates)
        is_new_id = bool(role["id"]) and not has_features and not layout.id_column
        keys = keys or {each: table.texts(each) for each in ids[:1]}
        notices += found + [f"The column '{role['id']}' is the id, and no feature."] * is_new_id
        read = []
    wanted = [*read, *map(key, layout.fields)]
    fields = {n: table.texts(n) for n in wanted if n in table.names and not table.is_nested(n)}
    if role["client"]:
        fields["client"] = table.texts(role["client"])
    source = Source(name, x, None, (), fields, keys, tuple(notices), table.where)  # type: ignore[arg-type]
    if role["label"] is None or layout.is_new_input:
        return source
    source = source.with_labels(table.texts(role["label"]))
    known = {
        str(n): each for n, each in enumerate(table.sheets[0].class_names.get(role["label"], ()))
    }
    return replace(source, classes=tuple(known.get(each, each) for each in source.classes))


def _find(table: Table, layout: Layout, role: str) -> str | None:
    given = getattr(layout, f"{role}_column")
    if given and (layout.is_private or role in ("text", "image")):
        table.require([given], f"--data.{role}_column names")
    return next((name for name in layout.names(role) if name in table.names), None)


def _holds_images(table: Table, name: str) -> bool:
    column = table.sheets[0].columns[name]
    if table.is_nested(name):
        return not column.type.num_fields or "bytes" in (each.name for each in _fields(column.type))
    cells = [str(cell).strip().lower() for cell in column[:20].to_pylist() if cell]
    return 2 * sum(cell.endswith(SUFFIXES) for cell in cells) > len(cells)


def _fields(kind: pa.DataType) -> list[pa.Field]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _pictures(table: Table, name: str) -> Pictures:
    items = [
        _item(cell, s.path.parent) for s in table.sheets for cell in s.columns[name].to_pylist()
    ]

    def where(row: int) -> str:
        item = items[row]
        return f"{item} ({table.where(row)})" if isinstance(item, Path) else table.where(row)

    return Pictures(items, where)


def _item(cell: Any, folder: Path) -> Path | bytes:
    """A cell holds a path from the table's folder, an image's bytes, or `{bytes, path}`."""
    if isinstance(cell, dict):
        cell = cell["bytes"] or cell.get("path")
    return folder / cell.strip().replace("\\", "/") if isinstance(cell, str) else cell or b""
