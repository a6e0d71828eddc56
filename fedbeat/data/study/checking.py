"""Reading the clients' data so that all that is wrong with it comes in one message."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.options import FederatedData
from fedbeat.data.readers.layout import Layout
from fedbeat.data.source import Source, group_rows
from fedbeat.data.study.conformity import differences_from_schema
from fedbeat.data.study.differences import differences_among_clients, without_accepted
from fedbeat.data.study.mapping import Mappings
from fedbeat.data.study.mismatches import Mismatch, MismatchError, with_remedies
from fedbeat.data.study.translation import client_of_file
from fedbeat.errors import UserError, require


def read_checked(
    data: FederatedData, layout: Layout, read: Callable[[Layout], Source], site: str | None
) -> Source:
    """Read the data, and refuse it if its files differ in their columns, or from the schema.

    Files that cannot be joined are read again with the guessed remedies, to find the rest too.
    """
    found: list[Mismatch] = []
    is_one_site = bool(site)
    try:
        source = read(layout)
        given = mended = settle_mappings(layout.mappings, source)
    except MismatchError as error:
        found, given = list(error.mismatches), error.mappings
        mended = with_remedies(found, given)
        if is_one_site := error.is_one_site:
            site, mended = found[0].client, mended.only_of(found[0].client)
        try:
            source = read(replace(layout, mappings=mended))
        except UserError:
            raise error from None
    if source.labels is not None and data.schema:
        rows = split_by_client(source, site)
        is_one_site = is_one_site or len(rows) == 1
        found += without_accepted(list(differences_from_schema(source, data.study, rows)), mended)
    stopping = [mismatch for mismatch in found if mismatch.stops]
    if not stopping:
        return replace(source, notices=(*source.notices, *(notice.finding for notice in found)))
    if not is_one_site:
        # Where the schema has spoken on a column, it is the measure and the other clients are not.
        judged = {mismatch.column for mismatch in stopping if mismatch.changes_values}
        quiet = differences_among_clients(data, source, mended)
        stopping += [other for other in quiet if other.stops and other.column not in judged]
        given = given.for_each(split_by_client(source, None))
    raise MismatchError(stopping, given, is_one_site)


def settle_mappings(mappings: Mappings, source: Source) -> Mappings:
    """Return the mappings as the readers have matched them with the source's clients."""
    if mappings == Mappings():
        return mappings
    require(source.is_table, f"data.mapping applies to tables, and {source.name} is none.")
    return mappings.settled_among(split_by_client(source, None))


def split_by_client(source: Source, site: str | None) -> dict[str, np.ndarray]:
    if site or "client" not in source.fields:
        name = site or client_of_file(Path(source.name))
        return {name: np.arange(len(source))}
    return {name: rows for name, rows in group_rows(source.fields["client"]).items() if name}
