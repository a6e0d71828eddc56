"""A site's way from its own file to the study's columns. It is data, and stays at that site."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedbeat.data.study.document import suggest
from fedbeat.errors import UserError


@dataclass(frozen=True)
class ColumnMapping:
    """How one of the study's columns is made from a site's file, in the order of these fields.

    Args:
        source: The column's name in the file, if that is another. The file's key is `from`.
        gaps: The cells that stand for a missing value.
        values: What to read in place of each of these cells.
        scale, shift: A number x becomes scale·x + shift.
        format: day_first or month_first, for a date.
        absent: Whether the site lacks the column, so that all its cells are gaps.
        accept: Whether a difference from the other sites is real, and no reason to stop.
        where: The file and line that say so.
    """

    source: str | None = None
    gaps: Sequence[str] = ()
    values: Mapping[str, str] = field(default_factory=dict)
    scale: float = 1.0
    shift: float = 0.0
    format: str | None = None
    absent: bool = False
    accept: bool = False
    where: str = ""

    @property
    def is_linear(self) -> bool:
        """Whether numbers are scaled or shifted."""
        return (self.scale, self.shift) != (1, 0)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")


@dataclass(frozen=True)
class SiteMapping:
    """The content of one mapping file, by the study's normalised names of columns."""

    columns: Mapping[str, ColumnMapping] = field(default_factory=dict)
    path: str = ""

    @classmethod
    def from_plain(cls, content: Mapping[str, Any]) -> "SiteMapping":
        columns = {name: ColumnMapping(**entry) for name, entry in content["columns"].items()}
        return cls(columns, content["path"])

    def accepts(self, column: str) -> bool:
        """Return whether the site knows that this column differs, or that it lacks the column."""
        entry = self.columns.get(column)
        return entry is not None and (entry.accept or entry.absent)


@dataclass(frozen=True)
class Mappings:
    """The mappings of one party: one for all its rows, or one for each client that needs it.

    Args:
        is_settled: Whether they have been matched with the clients of the training data.
    """

    for_all: SiteMapping = field(default_factory=SiteMapping)
    by_client: Mapping[str, SiteMapping] = field(default_factory=dict)
    is_settled: bool = True

    @classmethod
    def from_plain(cls, content: Mapping[str, Any] | None) -> "Mappings":
        if not content:
            return cls()
        by_client = {name: SiteMapping.from_plain(m) for name, m in content["by_client"].items()}
        return cls(SiteMapping.from_plain(content["for_all"]), by_client)

    def of(self, client: str) -> SiteMapping:
        return self.by_client.get(client, self.for_all)

    def only_of(self, client: str) -> "Mappings":
        """Return the mappings for rows that all are this client's, whatever their cells say."""
        return Mappings(self.of(client))

    def for_each(self, clients: Collection[str]) -> "Mappings":
        """Return the same mappings, with one that is for all as each client's own."""
        return (
            Mappings(by_client=dict.fromkeys(clients, self.for_all))
            if self.for_all.columns
            else self
        )

    def source_names(self, columns: Collection[str]) -> set[str]:
        """Return the other names that these columns have in any client's file."""
        return {
            entry.source
            for site in (self.for_all, *self.by_client.values())
            for name, entry in site.columns.items()
            if entry.source and name in columns
        }

    def settled_among(self, clients: Collection[str]) -> "Mappings":
        """Match files with clients. One file is for the client of its name, or else for all."""
        if self.is_settled:
            return self
        if len(clients) > 1:
            for client, site in self.by_client.items():
                if client not in clients:
                    hint = suggest(client, sorted(clients))
                    raise UserError(f"{site.path} is for '{client}', which is no client. {hint}")
            if self.for_all.path and (namesake := Path(self.for_all.path).stem) in clients:
                return Mappings(by_client={namesake: self.for_all})
        return replace(self, is_settled=True)

    def names_only(self) -> "Mappings":
        """Return the mappings without any change to a cell."""

        def strip(site: SiteMapping) -> SiteMapping:
            columns = {
                name: ColumnMapping(entry.source, absent=entry.absent, where=entry.where)
                for name, entry in site.columns.items()
            }
            return replace(site, columns=columns)

        by_client = {client: strip(site) for client, site in self.by_client.items()}
        return replace(self, for_all=strip(self.for_all), by_client=by_client)
