"""Which column of a table is what: the label, the client, the id, and the input."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import with_cells
from fedbeat.data.readers.layout import USUAL_NAMES, Layout, normalize_name
from fedbeat.data.readers.tables.features import read_features
from fedbeat.data.readers.tables.giveaways import (
    EARLIER_REASON,
    TWIN_REASON,
    find_log_columns,
    match_label,
)
from fedbeat.data.readers.tables.groups import group_by_agreement, group_by_name
from fedbeat.data.readers.tables.image_columns import ImageFinder
from fedbeat.data.readers.tables.label_column import add_labels, number_labels
from fedbeat.data.readers.tables.nesting import flatten_columns
from fedbeat.data.readers.tables.non_features import HOW_TO_USE, ID_REASON, is_named_id
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, encode, format_list
from fedbeat.errors import require

# Ends the sentence about a column that is no feature because of what it holds.
SET_ASIDE = ": not used"


def table_to_source(name: str, table: Table, layout: Layout, has_images: bool = False) -> Source:
    """Give each column its role. A table that `has_images` around it may name them by their ids."""
    by_role = {
        role: column for role in USUAL_NAMES if (column := _find_column(table, layout, role))
    }
    for sheet in table.sheets:
        sheet.require_unrepeated(by_role.get(role, "") for role in ("label", "text", "image"))
    table = Table([flatten_columns(sheet, except_for=by_role.values()) for sheet in table.sheets])
    if layout.is_private:
        table.require_columns(layout.ignore or (), "--data.ignore names")
        table.require_columns(layout.vote_columns, "--data.item_column or annotator_column names")
    roles, inputs = _assign_roles(table, layout, by_role, has_images)
    if inputs.records and "label" in by_role and layout.is_private and not layout.expected:
        roles, inputs = _leave_out_twins(roles, inputs, has_images)
    notices = [notice for sheet in table.sheets for notice in sheet.notices]
    notices += inputs.notices
    if layout.is_private:
        for column, reason in (roles.excluded_by_name | inputs.unused | roles.giveaways).items():
            if column not in (inputs.column, roles.group):
                notices.append(_exclusion_notice(column, reason))
    source = Source(
        name,
        inputs.x,
        labels=None,
        classes=(),
        fields=roles.read_fields(with_unassigned=inputs.column is not None),
        keys={title: table.strings(column) for title, column in inputs.keys.items()},
        notices=tuple(notices),
        locate=table.where,
        paths=tuple(sheet.path for sheet in table.sheets),
        roles=roles.describe(inputs),
        beside_text=inputs.records if inputs.column else None,
        id_column=by_role.get("id"),
        found_group=roles.group,
        giveaways=tuple(roles.giveaways),
    )
    if "label" not in by_role or layout.is_new_input:
        return source
    return add_labels(source, table, by_role["label"], layout)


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
        by_role: The column of each role, such as "label", that an option or a usual name gives.
        group: A column that was found to identify a person, and is therefore no feature.
        twins: The columns that were found to repeat the label.
    """

    table: Table
    layout: Layout
    by_role: dict[str, str]
    group: str | None = None
    twins: tuple[str, ...] = ()

    def read_inputs(self, has_images: bool) -> Inputs:
        return self._read_images(has_images) or self._read_texts() or self._read_features()

    def _read_images(self, has_images: bool) -> Inputs | None:
        layout, finder = self.layout, ImageFinder(self.table)
        has_text = "text" in self.by_role and not (layout.image_column or has_images)
        if has_text or layout.features or layout.expected:
            return None
        image = (
            self.by_role["image"] if layout.image_column else self._find_images(finder, has_images)
        )
        if image is None:
            return None
        is_path = not self.table.is_nested(image) and image not in self._keys
        unused = {name: "stands beside images" for name in self._unassigned if name != image}
        keys = self._keys | ({"file": image} if is_path else {})
        return Inputs(finder.read_column(image), image, keys, unused)

    def _find_images(self, finder: ImageFinder, has_images: bool) -> str | None:
        """Return the first column that holds images or their paths, or else their ids."""
        candidates = [self.by_role["image"]] if "image" in self.by_role else self._unassigned
        for name in candidates:
            if finder.holds_images(name):
                return name
        # Ids name images if the table lies among some, or has no other input.
        if has_images or set(self._unassigned) <= set(self._keys):
            for name in (*self._keys, *candidates):
                if finder.holds_images(name, by_id=True):
                    return name
        return None

    def _read_texts(self) -> Inputs | None:
        """Read the texts and the columns beside them, which test data and new rows may lack."""
        layout, table, text = self.layout, self.table, self.by_role.get("text")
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
            names = [name for name in self._unassigned if name not in (*self._keys, self.group)]
            unused = {name: ID_REASON for name in self._unassigned if name in self._keys}
        names = self._usable(names)
        features = read_features(table, layout, names, "all" if is_chosen else "readable")
        x = with_cells(table.texts(text), features.records)
        records = features.records if features.records.columns else None
        return Inputs(x, text, self._keys, unused | features.unused, records, features.notices)

    def _read_features(self) -> Inputs:
        layout, table = self.layout, self.table
        names = [column.name for column in layout.expected]
        if names:
            table.require_columns(names, "the model was trained on")
        else:
            table.require_columns(layout.features or (), "--data.features names")
            table.require_columns(layout.categorical or (), "--data.categorical names")
            names = table.expand_names(layout.features or ())
        # A column named `image` holds no images here, so it may be a feature.
        excluded = (self._assigned.keys() - {self.by_role.get("image")}) | {self.group}
        candidates = [name for name in table.names if name not in excluded]
        usable = self._usable(names or candidates)
        features = read_features(table, layout, usable, "all" if names else "suitable")
        records = features.records
        require(
            records.columns,
            f"{table.sheets[0].path} has no column to learn from. It has: {', '.join(table.names)}"
            ". Name one with --data.text_column or --data.image_column, or list --data.features.",
        )
        ids = (name for name, reason in features.unused.items() if reason == ID_REASON)
        declared_group = layout.group_column if layout.group_column in layout.declared else None
        id_column = next(ids, self.group or (declared_group if layout.is_private else None))
        keys = self._keys or ({id_column: id_column} if id_column else {})
        return Inputs(records, None, keys, features.unused, records, features.notices)

    def _usable(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self.giveaways]

    @cached_property
    def giveaways(self) -> dict[str, str]:
        """The reason for each column that is left out because it may give the label away."""
        layout = self.layout
        if not layout.is_private or layout.expected or layout.settled_features is not None:
            return {}
        reasons = dict.fromkeys(layout.giveaways, EARLIER_REASON)
        reasons |= find_log_columns(self.table.names) | dict.fromkeys(self.twins, TWIN_REASON)
        asked_for = set(self.table.expand_names([*layout.declared, *(layout.categorical or ())]))
        candidates = set() if layout.features else set(self._unassigned) - asked_for - {self.group}
        return {name: reason for name, reason in reasons.items() if name in candidates}

    def read_fields(self, with_unassigned: bool) -> dict[str, Any]:
        """Return the columns that a split or a noise model may read, as strings [rows]."""
        table = self.table
        names = [
            *(self._unassigned if with_unassigned else ()),
            *map(normalize_name, self.layout.fields),
            *self.layout.vote_columns,
        ]
        if self.group:
            names.append(self.group)
        columns = {
            name: name
            for name in names
            if name in table.sheets[0].columns and not table.is_nested(name)
        }
        if "client" in self.by_role:
            columns["client"] = self.by_role["client"]
        return {title: table.texts(column) for title, column in columns.items()}

    def describe(self, inputs: Inputs) -> dict[str, str]:
        """Return, for each column that is no feature, the rest of a sentence about it."""
        features = {column.name for column in inputs.records.columns} if inputs.records else set()
        roles = dict(self._assigned)
        for name, reason in (inputs.unused | self.giveaways).items():
            roles[name] = reason.partition(".")[0] + SET_ASIDE
        if self.group:
            roles[self.group] = "identifies a person, and groups rows"
        if inputs.column:
            roles[inputs.column] = "is the input"
        return {
            name: roles.get(name, "is not used")
            for name in self.table.names
            if name not in features
        }

    @property
    def excluded_by_name(self) -> dict[str, str]:
        """The reason for each column that is no feature because of its name, not of an option."""
        layout, reasons = self.layout, dict[str, str]()
        if layout.features:
            return reasons
        if "id" in self.by_role and not layout.id_column:
            reasons[self.by_role["id"]] = "is the id"
        if "user" in self.table.names and normalize_name(layout.group_column) != "user":
            reasons["user"] = f"is taken to name users. {HOW_TO_USE}"
        ignored = (*self.table.expand_names(layout.ignore or ()), *layout.vote_columns)
        return {name: reason for name, reason in reasons.items() if name not in ignored}

    @cached_property
    def _assigned(self) -> dict[str, str]:
        """The columns whose names or options settle their roles, with a phrase for each role."""
        ignored = (
            *self.table.expand_names(self.layout.ignore or ()),
            *self.table.sheets[0].ignored,
        )
        return {
            **dict.fromkeys(
                map(normalize_name, self.layout.fields), "groups rows, or serves the simulation"
            ),
            **dict.fromkeys(ignored, "is ignored"),
            **dict.fromkeys(self.layout.vote_columns, "says who voted, or on which item"),
            **{name: f"is the {role}" for role, name in self.by_role.items()},
        }

    @cached_property
    def _unassigned(self) -> list[str]:
        return [name for name in self.table.names if name not in self._assigned]

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The id column, if there is one, in the form of `Inputs.keys`."""
        ids = (name for name in self._unassigned if is_named_id(self.table, name))
        id_column = self.by_role.get("id") or next(ids, None)
        return {id_column: id_column} if id_column else {}


def _assign_roles(
    table: Table, layout: Layout, by_role: dict[str, str], has_images: bool
) -> tuple[Roles, Inputs]:
    """Read the inputs, without a column that identifies a person unless the user asks for it."""
    roles = Roles(table, layout, by_role)
    if layout.group_column or not (layout.find_groups and layout.is_private):
        return roles, roles.read_inputs(has_images)
    reserved = {column for role, column in by_role.items() if role != "id"}
    reserved.update(layout.vote_columns)
    reserved.update(table.expand_names([*(layout.features or ()), *(layout.categorical or ())]))
    candidates = [
        name for name in table.names if name not in reserved and not table.is_nested(name)
    ]
    roles = replace(roles, group=group_by_name(table, candidates, by_role.get("client")))
    inputs = roles.read_inputs(has_images)
    if roles.group or inputs.records is None:
        return roles, inputs
    features = [column.name for column in inputs.records.columns if column.name not in reserved]
    roles = replace(roles, group=group_by_agreement(inputs.records, features))
    return roles, roles.read_inputs(has_images) if roles.group else inputs


def _leave_out_twins(roles: Roles, inputs: Inputs, has_images: bool) -> tuple[Roles, Inputs]:
    """Read the inputs without copies of the label, and name any other feature that settles it."""
    table, label, records = roles.table, roles.by_role["label"], inputs.records
    if not records or not records.columns or table.is_nested(label):
        return roles, inputs
    group = normalize_name(roles.layout.group_column or roles.group or "")
    groups = encode(table.strings(group))[0] if group in table.names else None
    matches = match_label(records, label, number_labels(table, label), groups)
    if matches.twins and (inputs.column or len(matches.twins) < len(records.columns)):
        roles = replace(roles, twins=tuple(matches.twins))
        inputs = roles.read_inputs(has_images)
    kept = [name for name in (*matches.twins, *matches.predictors) if name not in roles.giveaways]
    if not kept:
        return roles, inputs
    notice = (
        f"Kept, although it settles the label on its own: {format_list(map(repr, kept), len(kept))}"
        ". If it is known only once the label is, list it in --data.ignore."
    )
    return roles, replace(inputs, notices=[*inputs.notices, notice])


def _exclusion_notice(column: str, reason: str) -> str:
    finding, _, advice = reason.partition(". ")
    notice = f"The column '{column}' {finding}, and is no feature."
    return f"{notice} {advice}." if advice else notice


def _find_column(table: Table, layout: Layout, role: str) -> str | None:
    """Return a role's column. Without a header, the last column is the label."""
    option = getattr(layout, f"{role}_column")
    # A site's own file, or each file in a folder of clients, need not name its client.
    is_optional = role == "client" and option in layout.declared
    if option and not is_optional and (layout.is_private or role in ("text", "image")):
        table.require_columns([option], f"--data.{role}_column names")
    if role == "label" and not (option or layout.header or layout.is_new_input):
        return table.names[-1]
    return next((name for name in layout.names(role) if name in table.names), None)
