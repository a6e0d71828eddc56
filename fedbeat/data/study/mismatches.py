"""All that differs between files, in one message, with the lines of mappings that would mend it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedbeat.data.study.document import escape_unprintable
from fedbeat.data.study.mapping import ColumnMapping, Mappings, SiteMapping
from fedbeat.data.study.mapping_file import format_column
from fedbeat.errors import UserError

MAX_FINDINGS = 60
FOLDER = "mappings"


@dataclass(frozen=True)
class Mismatch:
    """One way in which a client's file differs from the others' or from the schema.

    Args:
        column: The study's name of the column.
        finding: A sentence that names the client and the column.
        remedy: What the client's mapping should add for this column, or None if no mapping helps.
        stops: Whether it would make the model wrong.
    """

    client: str
    column: str
    finding: str
    remedy: ColumnMapping | None = None
    stops: bool = True

    @property
    def changes_values(self) -> bool:
        """Whether it is about a column's cells, and not about its name or its absence."""
        return self.remedy is None or not (self.remedy.source or self.remedy.absent)


class MismatchError(UserError):
    """Files that differ. The message has each finding, and a whole mapping for each client."""

    def __init__(
        self, mismatches: Sequence[Mismatch], mappings: Mappings, is_one_site: bool = False
    ) -> None:
        super().__init__(format_mismatches(mismatches, mappings, is_one_site))
        self.mismatches, self.mappings, self.is_one_site = mismatches, mappings, is_one_site

    def __reduce__(self) -> tuple[type[UserError], tuple[str]]:
        return UserError, (str(self),)  # Another process needs the message alone.


def format_mismatches(
    mismatches: Sequence[Mismatch], mappings: Mappings, is_one_site: bool = False
) -> str:
    """Return the findings and the mended mappings. `is_one_site` means that each has its own."""
    findings = list(dict.fromkeys(mismatch.finding for mismatch in mismatches))
    count = len(findings)
    lines = [f"The data differs in {count} {'way' if count == 1 else 'ways'}:"]
    lines += [f"- {finding}" for finding in findings[:MAX_FINDINGS]]
    lines += [f"- And {count - MAX_FINDINGS} more."] * (count > MAX_FINDINGS)
    mended = with_remedies(mismatches, mappings)
    clients = [mismatch.client for mismatch in mismatches if mismatch.remedy]
    lines = list(map(escape_unprintable, lines))
    if not clients:
        return "\n".join(lines)
    if not is_one_site:  # A folder replaces a single file, so it must hold that too.
        clients += [name for name, site in mappings.by_client.items() if _is_elsewhere(site, name)]
    option = "FILE at its site" if is_one_site else FOLDER
    lines.append(
        "The lines below are guesses. Check them, save them under these names, and give "
        f"--data.mapping {option}. Where a difference is real, write `{{accept: true}}` instead."
    )
    for client in dict.fromkeys(clients):
        columns = mended.of(client).columns.items()
        path = f"{'' if is_one_site else f'{FOLDER}/'}{client}.yaml"
        lines += ["", f"# {escape_unprintable(path)}", "columns:"]
        lines += [f"  {format_column(name, column)}" for name, column in columns]
    return "\n".join(lines)


def _is_elsewhere(site: SiteMapping, client: str) -> bool:
    return Path(site.path).absolute() != Path(FOLDER, f"{client}.yaml").absolute()


def with_remedies(mismatches: Sequence[Mismatch], mappings: Mappings) -> Mappings:
    """Return the mappings with each remedy added to what they do already."""
    by_client = dict(mappings.by_client)
    for mismatch in mismatches:
        if remedy := mismatch.remedy:
            columns = dict(by_client.get(mismatch.client, mappings.for_all).columns)
            earlier = columns.pop(remedy.source or mismatch.column, ColumnMapping())
            columns[mismatch.column] = _compose(earlier, remedy)
            by_client[mismatch.client] = SiteMapping(columns)
    return Mappings(mappings.for_all, by_client)


def _compose(first: ColumnMapping, second: ColumnMapping) -> ColumnMapping:
    if second.absent:
        return second
    values = {cell: second.values.get(new, new) for cell, new in first.values.items()}
    return replace(
        first,
        source=first.source or second.source,
        gaps=list(dict.fromkeys([*first.gaps, *second.gaps])),
        values={**second.values, **values},
        scale=first.scale * second.scale,
        shift=first.shift * second.scale + second.shift,
        format=second.format or first.format,
        accept=first.accept or second.accept,
    )
