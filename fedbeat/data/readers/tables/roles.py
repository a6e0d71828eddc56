"""Which column of a table is what: the label, the client, the id, and the input."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow.compute as pc

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import with_cells
from fedbeat.data.readers.layout import USUAL_NAMES, Layout, key
from fedbeat.data.readers.tables.features import read_features
from fedbeat.data.readers.tables.groups import group_by_agreement, group_by_name
from fedbeat.data.readers.tables.nesting import spread_out
from fedbeat.data.readers.tables.non_features import IS_ID, TO_USE, is_named_id
from fedbeat.data.readers.tables.pictures import ImageFinder
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source
from fedbeat.errors import require

# Ends the sentence about a column that is no feature because of what it holds.
SET_ASIDE = ": not used"


def source_of(name: str, table: Table, layout: Layout, has_images: bool = False) -> Source:
    """`has_images` says that the table lies among images, which it may name by their ids."""
    named = {role: found for role in USUAL_NAMES if (found := _find(table, layout, role))}
    table = Table([spread_out(sheet, but=named.values()) for sheet in table.sheets])
    table.require((layout.is_private and layout.ignore) or (), "--data.ignore names")
    roles, inputs = _roles_and_inputs(table, layout, named, has_images)
    notices = [notice for sheet in table.sheets for notice in sheet.notices]
    if layout.is_private:
        unused = [
            each for each in (roles.unasked | inputs.unused).items() if each[0] != inputs.column
        ]
        notices += [*inputs.notices, *(_notice(each) for each in unused if each[0] != roles.group)]
    source = Source(
        name,
        inputs.x,
        labels=None,
        classes=(),
        fields=roles.fields(with_others=inputs.column is not None),
        keys={title: table.written(column) for title, column in inputs.keys.items()},
        notices=tuple(notices),
        locate=table.where,
        paths=tuple(sheet.path for sheet in table.sheets),
        roles=roles.sentences(inputs),
        beside_text=inputs.records if inputs.column else None,
        id_column=named.get("id"),
        found_group=roles.group,
    )
    return _labelled(source, table, named.get("label"), layout)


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


@dataclass(frozen=True)
class Roles:
    """Sorts a table's columns into roles.

    Args:
        named: The column of each role that has one by its name.
        group: A column that was found to identify a person, and is therefore no feature.
    """

    table: Table
    layout: Layout
    named: dict[str, str]
    group: str | None = None

    def inputs(self, has_images: bool) -> Inputs:
        return self.images(has_images) or self.texts() or self.features()

    def images(self, has_images: bool) -> Inputs | None:
        layout, finder = self.layout, ImageFinder(self.table)
        has_text = "text" in self.named and not (layout.image_column or has_images)
        if has_text or layout.features or layout.expected:
            return None
        if layout.image_column:
            image: str | None = self.named["image"]
        else:
            # Ids name images if the table lies among some, or has no other input.
            by_id = has_images or set(self._others) <= set(self._keys)
            usual = [self.named["image"]] if "image" in self.named else self._others
            tried = [(each, False) for each in usual]
            tried += [(each, True) for each in (*self._keys, *usual) if by_id]
            image = next((each[0] for each in tried if finder.holds_images(*each)), None)
        if image is None:
            return None
        is_path = not self.table.is_nested(image) and image not in self._keys
        unused = {each: "stands beside images" for each in self._others if each != image}
        keys = self._keys | ({"file": image} if is_path else {})
        return Inputs(finder.pictures(image), image, keys, unused)

    def texts(self) -> Inputs | None:
        """Test data and new rows may lack the columns beside the text. They have gaps there."""
        layout, table, text = self.layout, self.table, self.named.get("text")
        listed = table.named(layout.features or ())
        require(text or not layout.expects_text, f"{table.sheets[0].path} has no column of texts.")
        is_wanted = layout.expects_text or text in listed
        if text is None or ((listed or layout.expected) and not is_wanted):
            return None
        unused = {}
        if not layout.is_private:
            names = [each.name for each in layout.expected if each.name in table.sheets[0].columns]
        elif listed:
            table.require(
                names := [each for each in listed if each != text], "--data.features names"
            )
        else:
            names = [each for each in self._others if each not in (*self._keys, self.group)]
            unused = {each: IS_ID for each in self._others if each in self._keys}
        is_chosen = bool(listed or layout.expected)
        found = read_features(table, layout, names, "all" if is_chosen else "sound")
        x, records = with_cells(table.texts(text), found.records), found.records
        unused |= found.unused
        return Inputs(
            x, text, self._keys, unused, records if records.columns else None, found.notices
        )

    def features(self) -> Inputs:
        layout, table = self.layout, self.table
        expected = [column.name for column in layout.expected]
        table.require(expected, "the model was trained on")
        table.require([] if expected else layout.features or (), "--data.features names")
        table.require([] if expected else layout.categorical or (), "--data.categorical names")
        chosen = expected or table.named(layout.features or ())
        free = [n for n in table.names if n not in self._aside or n == self.named.get("image")]
        free = [name for name in free if name != self.group]
        found = read_features(table, layout, chosen or free, "all" if chosen else "fitting")
        require(
            found.records.columns,
            f"{table.sheets[0].path} has no column to learn from. It has: {', '.join(table.names)}"
            ". Name one with --data.text_column or --data.image_column, or list --data.features.",
        )
        ids = [each for each, reason in found.unused.items() if reason == IS_ID]
        keys = self._keys or {each: each for each in [*ids, self.group][:1] if each}
        return Inputs(found.records, None, keys, found.unused, found.records, found.notices)

    def fields(self, with_others: bool) -> dict[str, Any]:
        """The columns that a split or a noise model may read."""
        table, wanted = self.table, [*self._others * with_others, *map(key, self.layout.fields)]
        wanted += [self.group] if self.group else []
        columns = {n: n for n in wanted if n in table.sheets[0].columns and not table.is_nested(n)}
        columns |= {"client": self.named["client"]} if "client" in self.named else {}
        return {title: table.texts(column) for title, column in columns.items()}

    def sentences(self, inputs: Inputs) -> dict[str, str]:
        """For each column that is no feature, the rest of a sentence about it."""
        used = {each.name for each in inputs.records.columns} if inputs.records else set()
        known = self._aside | {
            n: f"{r.partition('.')[0]}{SET_ASIDE}" for n, r in inputs.unused.items()
        }
        known |= {self.group: "identifies a person, and groups rows"} if self.group else {}
        known |= {inputs.column: "is the input"} if inputs.column else {}
        return {n: known.get(n, "is not used") for n in self.table.names if n not in used}

    @property
    def unasked(self) -> dict[str, str]:
        """The columns that were set aside for their names alone, with the reasons."""
        layout, reasons = self.layout, {}
        if "id" in self.named and not layout.id_column:
            reasons[self.named["id"]] = "is the id"
        if "user" in self.table.names and key(layout.group_column) != "user":
            reasons["user"] = f"is taken to name users. {TO_USE}"
        ignored = self.table.named(layout.ignore or ())
        return {} if layout.features else {n: r for n, r in reasons.items() if n not in ignored}

    @cached_property
    def _aside(self) -> dict[str, str]:
        ignored = (*self.table.named(self.layout.ignore or ()), *self.table.sheets[0].ignored)
        return {
            **dict.fromkeys(map(key, self.layout.fields), "groups rows, or serves the simulation"),
            **dict.fromkeys(ignored, "is ignored"),
            **{name: f"is the {role}" for role, name in self.named.items()},
        }

    @cached_property
    def _others(self) -> list[str]:
        return [each for each in self.table.names if each not in self._aside]

    @cached_property
    def _keys(self) -> dict[str, str]:
        ids = (each for each in self._others if is_named_id(self.table, each))
        name = self.named.get("id") or next(ids, None)
        return {name: name} if name else {}


def _roles_and_inputs(
    table: Table, layout: Layout, named: dict[str, str], has_images: bool
) -> tuple[Roles, Inputs]:
    """Read the inputs, without a column that identifies a person unless the user asks for it."""
    roles = Roles(table, layout, named)
    if layout.group_column or not (layout.find_groups and layout.is_private):
        return roles, roles.inputs(has_images)
    taken = {column for role, column in named.items() if role != "id"}
    taken.update(table.named([*(layout.features or ()), *(layout.categorical or ())]))
    free = [name for name in table.names if name not in taken and not table.is_nested(name)]
    roles = replace(roles, group=group_by_name(table, free, named.get("client")))
    inputs = roles.inputs(has_images)
    if roles.group or inputs.records is None:
        return roles, inputs
    features = [column.name for column in inputs.records.columns if column.name not in taken]
    roles = replace(roles, group=group_by_agreement(inputs.records, features))
    return roles, roles.inputs(has_images) if roles.group else inputs


def _notice(unused: tuple[str, str]) -> str:
    name, (finding, _, advice) = unused[0], unused[1].partition(". ")
    return f"The column '{name}' {finding}, and is no feature." + f" {advice}." * bool(advice)


def _labelled(source: Source, table: Table, name: str | None, layout: Layout) -> Source:
    if name is None or layout.is_new_input:
        return source
    require(
        not table.is_nested(name),
        f"The column '{name}' holds lists: several labels in a row. Keep one label in each.",
    )
    cells, names = table.written(name), table.sheets[0].class_names.get(name, ())
    if names:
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
