"""Which column of a table is what: the label, the client, the id, and the input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedbeat.data.readers.layout import USUAL_NAMES, Layout, normalize_name
from fedbeat.data.readers.tables.giveaways import (
    EARLIER_REASON,
    OTHER_LABEL_REASON,
    TWIN_REASON,
    find_log_columns,
)
from fedbeat.data.readers.tables.non_features import HOW_TO_USE, is_named_id
from fedbeat.data.readers.tables.table import Table
from fedbeat.errors import require

# Ends the sentence about a column that is no feature because of what it holds.
SET_ASIDE = ": not used"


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

    def without_giveaways(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self.giveaways]

    @cached_property
    def giveaways(self) -> dict[str, str]:
        """The reason for each column that is left out because it may give the label away."""
        layout = self.layout
        if not layout.is_private or layout.expected or layout.settled_features is not None:
            return {}
        reasons = dict.fromkeys(layout.giveaways, EARLIER_REASON)
        if layout.target == "survival":
            reasons |= dict.fromkeys(layout.names("label"), OTHER_LABEL_REASON)
        reasons |= find_log_columns(self.table.names) | dict.fromkeys(self.twins, TWIN_REASON)
        asked_for = set(self.table.expand_names([*layout.declared, *(layout.categorical or ())]))
        candidates = set() if layout.features else set(self.unassigned) - asked_for - {self.group}
        return {name: reason for name, reason in reasons.items() if name in candidates}

    def read_fields(self, with_unassigned: bool) -> dict[str, Any]:
        """Return the columns that a split or a noise model may read, as strings [rows]."""
        table = self.table
        names = [
            *(self.unassigned if with_unassigned else ()),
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

    @property
    def excluded_by_name(self) -> dict[str, str]:
        """The reason for each column whose name unexpectedly makes it no feature."""
        layout, reasons = self.layout, dict[str, str]()
        if layout.features:
            return reasons
        if "user" in self.table.names and normalize_name(layout.group_column) != "user":
            reasons["user"] = f"is taken to name users. {HOW_TO_USE}"
        ignored = (*self.table.expand_names(layout.ignore or ()), *layout.vote_columns)
        return {name: reason for name, reason in reasons.items() if name not in ignored}

    @cached_property
    def assigned(self) -> dict[str, str]:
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
    def unassigned(self) -> list[str]:
        return [name for name in self.table.names if name not in self.assigned]

    @cached_property
    def keys(self) -> dict[str, str]:
        """The id column, if there is one, in the form of `Inputs.keys`."""
        ids = (name for name in self.unassigned if is_named_id(self.table, name))
        id_column = self.by_role.get("id") or next(ids, None)
        return {id_column: id_column} if id_column else {}


def find_columns(table: Table, layout: Layout) -> dict[str, str]:
    """Return the column of each role that the table has."""
    roles = dict.fromkeys((*layout.outcome_roles, *USUAL_NAMES))
    if layout.target == "survival":
        del roles["label"]
    by_role = {role: column for role in roles if (column := _find_column(table, layout, role))}
    if layout.target == "survival" and layout.is_private and not layout.is_new_input:
        for role in (role for role in layout.outcome_roles if role not in by_role):
            table.require_columns(
                [role], f"survival needs, unless --data.{role}_column names another"
            )
        require(by_role["time"] != by_role["event"], "The time and the event need a column each.")
        features = table.expand_names(layout.features or ())
        for name in (by_role["time"], by_role["event"]):
            require(name not in features, f"--data.features lists '{name}', which is the outcome.")
    return by_role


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
