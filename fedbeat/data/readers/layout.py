"""The options that say how a table is laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedbeat.data.inputs.tabular import Column
from fedbeat.data.study.declared import DeclaredColumn
from fedbeat.data.study.mapping import Mappings
from fedbeat.targets.target import TargetKind

# For each role, the names that a column is found by, in any letter case.
USUAL_NAMES = {
    "label": ("label", "labels", "fine_label"),
    "client": ("client",),
    "text": ("text",),
    "image": ("image", "img"),
    "id": ("id",),
}
# Columns have these roles only where the target is survival. Each role is its usual name too.
SURVIVAL_ROLES = ("time", "event")
# In lower case. In a column of categories, each of these is a name like any other.
GAP_CODES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "?", "-", "--", ".")
# What Excel and LibreOffice show for a formula that fails, also in German, French and Spanish, and
# for a value that is too wide. These are gaps in any column.
ERROR_VALUES = (
    r"#[¡¿]?(?:div/0|value|ref|name|num|null|spill|calc|field|blocked|wert|bezug|zahl|valeur|nom"
    r"|nombre|valor)[!?]|#n/[ad]|#nv|#{4,}|err:\d{3}"
)
# A per cent sign that is not quoted, escaped, a padding character or within brackets.
PERCENT_FORMATS = r'(?:"[^"]*"|[\\_*].|\[[^\]]*\]|[^"\\_*\[%])*%'


@dataclass(frozen=True)
class ColumnRoles:
    """The columns' roles. With None, a role's column has its usual name.

    Args:
        target: The kind of outcome. With None, the readers tell it from the labels.
        giveaways: Columns that gave the label away in a stored run, and so stay left out.
        settled_features: The features of a stored run whose columns were chosen by other rules.
    """

    label_column: str | None = None
    client_column: str | None = None
    text_column: str | None = None
    image_column: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    ignore: Sequence[str] | None = None
    item_column: str | None = None
    annotator_column: str | None = None
    giveaways: Sequence[str] = ()
    settled_features: Sequence[str] | None = None
    target: TargetKind | None = None
    time_column: str | None = None
    event_column: str | None = None
    event_value: str | int | None = None


@dataclass(frozen=True)
class TableFormat:
    """How a table is written.

    Args:
        gap_codes: The cells that stand for a missing number.
        percent_formats: A regular expression that matches the start of the Excel formats which
            show 0.125 as 12.5%. With None, cells are read as they are stored, in any format.
        error_values: A regular expression for the lower-case cells that mark a failed formula.
        reads_limits: Whether a cell such as <0.5 is the number 0.5.
        rescales_percentages: Whether 0.8 may stand for 80%, and the other way round.
        two_digit_years: `excel` reads them as 1930 to 2029, unless only another century fits the
            column's known range. `posix` reads them as 1969 to 2068.
        is_plain_grid: Whether a header is always one row, and a merged cell fills only its first.
    """

    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    decimal: str | None = None
    date_order: str | None = None
    gap_codes: Sequence[str] = GAP_CODES
    percent_formats: str | None = PERCENT_FORMATS
    error_values: str = ERROR_VALUES
    reads_limits: bool = True
    rescales_percentages: bool = True
    two_digit_years: str = "excel"
    is_plain_grid: bool = False


@dataclass(frozen=True)
class Layout(ColumnRoles, TableFormat):
    """All that readers need. `FederatedData` explains the fields that are options.

    Args:
        fields: Columns that a split or a noise model reads, and that are no features.
        declared: The columns of the study's schema, by normalised name. Without one it is empty.
        judges_declared: Whether a declared column is left out too, if it looks like an id or text.
        mappings: How the clients' files become the study's columns.
        expected: The features that a model was trained on. The table must have them.
        expects_text: Whether the expected features stood beside a text.
        outcome_unit: The unit of the training data's values or times, if their cells name one.
        reads_cells_alone: Whether no cell may decide how other cells are read, as under ε.
        is_private: Whether this is the clients' own data. Other data needs no clients or ids.
        is_new_input: Whether this is data to predict on. Its folders then mean nothing.
    """

    features: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    find_groups: bool = False
    header: bool = True
    classes: Sequence[int | str] | None = None
    fields: Sequence[str] = ()
    declared: Mapping[str, DeclaredColumn] = field(default_factory=dict)
    judges_declared: bool = False
    mappings: Mappings = field(default_factory=Mappings)
    expected: Sequence[Column] = ()
    expects_text: bool = False
    outcome_unit: str | None = None
    reads_cells_alone: bool = False
    is_private: bool = True
    is_new_input: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any], **more: Any) -> "Layout":
        """Build a layout from the options that are fields of this class and are not None."""
        names = options.keys() & cls.__dataclass_fields__
        return cls(**{name: options[name] for name in names if options[name] is not None}, **more)

    def expecting(self, columns: Sequence[Column], is_text: bool) -> "Layout":
        """Return the layout for test data, public data or new rows with a model's features."""
        expects_text = is_text and bool(columns or self.features)
        return replace(self, expected=columns, expects_text=expects_text, is_private=False)

    def names(self, role: str) -> tuple[str, ...]:
        """Return the names that the column of a role, such as "label", may have."""
        column = getattr(self, f"{role}_column")
        return (normalize_name(column),) if column else USUAL_NAMES.get(role, (role,))

    @property
    def outcome_roles(self) -> tuple[str, ...]:
        """The roles of the columns that hold the outcome."""
        return SURVIVAL_ROLES if self.target == "survival" else ("label",)

    @property
    def outcome_names(self) -> list[str]:
        """The names that the columns of the outcome may have."""
        return [name for role in self.outcome_roles for name in self.names(role)]

    @property
    def vote_columns(self) -> list[str]:
        """The columns of items and of annotators, where options name them."""
        return [normalize_name(name) for name in (self.item_column, self.annotator_column) if name]

    @property
    def known_names(self) -> set[str]:
        """The column names by which a header row is told from a title."""
        features = [*(self.features or ()), *(column.name for column in self.expected)]
        roles = {*USUAL_NAMES, *self.outcome_roles}
        names = {name for role in roles for name in self.names(role)}
        names |= set(map(normalize_name, features))
        return names | self.mappings.source_names(names)


def normalize_name(name: object) -> str:
    """Return a column's name in the form in which names are compared."""
    return str(name).strip().lower()
