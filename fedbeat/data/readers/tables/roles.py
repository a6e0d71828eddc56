"""Which column of a table is what: the label, the client, the id, and the input."""

from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from fedbeat.data.inputs.text import with_cells
from fedbeat.data.readers.layout import USUAL_NAMES, Layout, key
from fedbeat.data.readers.tables.features import Features, read_features
from fedbeat.data.readers.tables.nesting import spread_out
from fedbeat.data.readers.tables.non_features import IS_ID, TO_USE, is_named_id
from fedbeat.data.readers.tables.pictures import ImageFinder
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source
from fedbeat.errors import require


def source_of(name: str, table: Table, layout: Layout, has_images: bool = False) -> Source:
    """`has_images` says that the table lies among images, which it may name by their ids."""
    role = {each: _find(table, layout, each) for each in USUAL_NAMES}
    if layout.edition > 1:
        but = set(filter(None, role.values()))
        table = Table([spread_out(sheet, but) for sheet in table.sheets])
    aside = _set_aside(table, layout, role)
    others = [each for each in table.names if each not in aside]
    named_ids = (each for each in others if is_named_id(table, each, layout.edition))
    key_name = role["id"] or next(named_ids, None)
    keys = {key_name: table.written(key_name)} if key_name else {}
    notices = [notice for sheet in table.sheets for notice in sheet.notices]
    finder, found = ImageFinder(table), None
    text, image = _input_columns(table, layout, role, others, finder, has_images)

    if image:
        x: Any = finder.pictures(image)
        keys |= {} if table.is_nested(image) or image in keys else {"file": table.texts(image)}
        unused = {each: "stands beside images" for each in others if each != image}
    elif text:
        found = _beside_text(table, layout, text, [each for each in others if each != key_name])
        x = with_cells(table.texts(text), found.records)
        unused = found.unused | (
            {key_name: IS_ID} if key_name in others and not layout.features else {}
        )
    else:
        candidates = [each for each in table.names if each not in aside or each == role["image"]]
        found = _features(table, layout, candidates)
        x, unused = found.records, found.unused
        require(
            x.columns,
            f"{table.sheets[0].path} has no column to learn from. It has: {', '.join(table.names)}"
            ". Name one with --data.text_column or --data.image_column, or list --data.features.",
        )
        ids = [each for each, reason in unused.items() if reason == IS_ID]
        keys = keys or {each: table.written(each) for each in ids[:1]}
    columns = found.records.columns if found else ()
    used = {text, image, *(each.name for each in columns)}
    roles = {name: aside.get(name) or "is not used" for name in table.names if name not in used}
    if layout.is_private:
        notices += [*(found.notices if found else ()), *_unused(unused, role, roles, layout)]
    wanted = [*(others if text or image else ()), *map(key, layout.fields)]
    fields = {
        n: table.texts(n) for n in wanted if n in table.sheets[0].columns and not table.is_nested(n)
    }
    fields |= {"client": table.texts(role["client"])} if role["client"] else {}
    roles |= {name: f"{reason.partition('.')[0]}: not used" for name, reason in unused.items()}
    roles |= {each: f"is the {'text' if text else 'image'}" for each in (text, image) if each}
    source = Source(name, x, None, (), fields, keys, tuple(notices), table.where, roles)
    beside_text = found.records if text and found and columns else None
    source = replace(source, beside_text=beside_text, id_column=role["id"])
    return _labelled(source, table, role["label"], layout)


def _set_aside(table: Table, layout: Layout, role: dict[str, str | None]) -> dict[str, str]:
    """The columns that are no features, each with the rest of a sentence about it."""
    table.require((layout.is_private and layout.ignore) or (), "--data.ignore names")
    return {
        **dict.fromkeys(map(key, layout.fields), "groups the rows, or serves the simulation"),
        **dict.fromkeys(
            (*table.named(layout.ignore or ()), *table.sheets[0].ignored), "is ignored"
        ),
        **{name: f"is the {each}" for each, name in role.items() if name},
    }


def _input_columns(
    table: Table,
    layout: Layout,
    role: dict[str, str | None],
    others: list[str],
    finder: ImageFinder,
    has_images: bool,
) -> tuple[str | None, str | None]:
    """The column of texts or that of images. With neither, the table is one of features."""
    text = None if layout.image_column else role["text"]
    if layout.features or layout.expected:
        is_listed = layout.edition > 1 and text in [key(each) for each in layout.features or ()]
        if layout.expects_text or (is_listed and not layout.expected):
            require(text, f"{table.sheets[0].path} has no column of texts. See --data.text_column.")
            return text, None
        return None, None
    if text or layout.image_column:
        return text, None if text else role["image"]
    by_id = layout.edition > 1 and (has_images or len(others) + bool(role["id"]) == 1)
    names = [role["image"]] if role["image"] else [*others, *filter(None, [by_id and role["id"]])]
    return None, next((each for each in names if each and finder.holds_images(each, by_id)), None)


def _features(table: Table, layout: Layout, candidates: list[str]) -> Features:
    expected = [column.name for column in layout.expected]
    table.require(expected, "the model was trained on")
    table.require([] if expected else layout.features or (), "--data.features names")
    table.require([] if expected else layout.categorical or (), "--data.categorical names")
    chosen = expected or table.named(layout.features or ())
    return read_features(table, layout, chosen or candidates, all_of=bool(chosen))


def _beside_text(table: Table, layout: Layout, text: str, others: list[str]) -> Features:
    """Other data may lack these columns. It then has gaps there."""
    if layout.edition == 1 or not layout.is_private:
        names = [each.name for each in layout.expected if each.name in table.sheets[0].columns]
        return read_features(table, layout, names, all_of=True)
    listed = [each for each in table.named(layout.features or ()) if each != text]
    table.require(listed, "--data.features names")
    return read_features(
        table, layout, listed if layout.features else others, bool(layout.features)
    )


def _unused(
    unused: dict[str, str], role: dict[str, str | None], roles: dict[str, str], layout: Layout
) -> list[str]:
    """A notice for each column that was left out without the user's saying so."""
    if role["id"] in roles and not (layout.id_column or layout.features):
        unused = {str(role["id"]): "is the id", **unused}
    if "user" in roles and key(layout.group_column) != "user" and not layout.features:
        unused = {"user": f"is taken to name users. {TO_USE}", **unused}
    notices = []
    for name, reason in unused.items():
        finding, _, advice = reason.partition(". ")
        notices.append(
            f"The column '{name}' {finding}, and is no feature." + f" {advice}." * bool(advice)
        )
    return notices


def _labelled(source: Source, table: Table, name: str | None, layout: Layout) -> Source:
    if name is None or layout.is_new_input:
        return source
    require(
        not table.is_nested(name),
        f"The column '{name}' holds lists: several labels in a row. Keep one label in each.",
    )
    cells, names = table.written(name), table.sheets[0].class_names.get(name, ())
    if names and layout.edition > 1:
        cells = pc.if_else(pc.equal(cells, "-1"), "", cells)  # Hugging Face's mark for no label.
    source, known = source.with_labels(cells), {str(n): each for n, each in enumerate(names)}
    return replace(source, classes=tuple(known.get(each, each) for each in source.classes))


def _find(table: Table, layout: Layout, role: str) -> str | None:
    given = getattr(layout, f"{role}_column")
    if given and (layout.is_private or role in ("text", "image")):
        table.require([given], f"--data.{role}_column names")
    if role == "label" and not (given or layout.header or layout.is_new_input):
        return table.names[-1]
    return next((name for name in layout.names(role) if name in table.names), None)
