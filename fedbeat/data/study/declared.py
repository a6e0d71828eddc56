"""What a study declares about its table, in the file that `--data.schema` names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedbeat.data.inputs.tabular import Column
from fedbeat.errors import require

# At most one column has each of these roles. The option `ROLE_column` names it too.
SINGLE_ROLES = (
    *("label", "client", "id", "group", "text", "image", "item", "annotator"),
    *("time", "event"),
)


@dataclass(frozen=True)
class DeclaredColumn:
    """One column of a study. What is None is inferred from the data.

    Args:
        role: feature, ignore, or one of `SINGLE_ROLES`.
        type: number, category, yes/no, date or time.
        unit: The unit of a number. Its cells may be written with or without it.
        format: day_first or month_first, for a date.
        range: The least and the greatest value. Dates are in days since 1970, times in hours.
        gaps: The cells that stand for a missing value, besides the usual ones.
    """

    role: str = "feature"
    type: str | None = None
    unit: str | None = None
    format: str | None = None
    range: Sequence[float] | None = None
    categories: Sequence[str] | None = None
    gaps: Sequence[str] = ()

    def as_written(self) -> dict[str, Any]:
        """Return the column's entry in a schema's file, without the keys that say nothing."""
        entry = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in vars(self).items()
            if value and value != DeclaredColumn().role
        }
        if self.range and self.type in ("date", "time"):
            entry["range"] = list(map(Column("", type=self.type).format_value, self.range))
        elif self.range:
            entry["range"] = [
                int(end) if end % 1 == 0 and abs(end) < 1e15 else end for end in self.range
            ]
        return entry


@dataclass(frozen=True)
class StudySchema:
    """The content of a schema's file. Without one, a run has the empty schema.

    Args:
        columns: By normalised name, in the order of a network's inputs.
        target: The kind of outcome, as in `--data.target`.
        event_value: The code of the event, as in `--data.event_value`.
        inferred: Whether it was written from data, by `inspect --write_schema`.
        public: Whether a person has declared that it may be known all the same.
    """

    classes: Sequence[str] = ()
    columns: Mapping[str, DeclaredColumn] = field(default_factory=dict)
    inferred: bool = False
    public: bool = False
    target: str | None = None
    event_value: str | None = None

    def as_written(self) -> dict[str, Any]:
        """Return the dicts and lists of the file, which a run's config holds too."""
        columns = {name: column.as_written() for name, column in self.columns.items()}
        content = {
            "inferred": self.inferred,
            "public": self.public,
            "target": self.target,
            "event_value": self.event_value,
            "classes": list(self.classes),
            "columns": columns,
        }
        return {key: value for key, value in content.items() if value}

    def names_with_role(self, role: str) -> list[str]:
        return [name for name, column in self.columns.items() if column.role == role]

    @property
    def outcome_range(self) -> Sequence[float] | None:
        """The least and the greatest value of a number, or of a time, if they are declared."""
        names = self.names_with_role("time") or self.names_with_role("label")
        return self.columns[names[0]].range if names else None

    @property
    def implied_options(self) -> dict[str, Any]:
        """The options under `--data` that this schema takes the place of."""
        features = self.names_with_role("feature")
        options: dict[str, Any] = {
            f"{column.role}_column": name
            for name, column in self.columns.items()
            if column.role in SINGLE_ROLES
        }
        options |= {"target": self.target, "event_value": self.event_value}
        options["classes"] = list(self.classes)
        options["features"] = self.names_with_role("text") + features
        options["categorical"] = [
            name for name in features if self.columns[name].type == "category"
        ]
        return {name: value for name, value in options.items() if value}

    def require_public(self) -> None:
        """Refuse, for a run under ε, a schema that holds what was seen in the data."""
        require(
            self.public or not self.inferred,
            "The schema was inferred from data, and ε would not cover its classes, categories and "
            "ranges. Read it, and remove what may not be known to all. Then declare it public, "
            "by adding the line `public: true` to its file.",
        )
