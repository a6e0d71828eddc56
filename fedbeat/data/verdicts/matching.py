"""Which row of today's source each fingerprint stands for.

Twins are rows with equal content. Content does not tell them apart, and an id does not once the
rows are numbered anew. So a review's fingerprints are first taken together, as evidence of how the
source has changed. A fingerprint that could still mean either of two rows gets none.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from fedbeat.data.verdicts.fingerprints import Fingerprint

# Ids are trusted if at least this share of the reviewed ids that remain has the same content.
MIN_STABLE_ID_SHARE = 0.8
# Rows were renumbered, and not replaced, if over this share of the reviewed rows is found.
MIN_FOUND_SHARE = 0.25
# A row has not moved up if so many reviewed rows after it are still in their places.
MIN_LATER_ROWS = 3


class Matcher:
    """Finds the rows of one review in today's source.

    Args:
        reviewed: Each fingerprint in the review, with the row at which it stood, if that exists.
        current: The fingerprint of each row of the source, over the same columns.
        has_running_ids: Whether the source's ids count its rows.
    """

    def __init__(
        self,
        reviewed: Sequence[tuple[Fingerprint, int | None]],
        current: Sequence[Fingerprint],
        has_running_ids: bool,
    ) -> None:
        self._current, self._has_running_ids = current, has_running_ids
        self._clients = {candidate.client for candidate in current} - {0}
        self._row_by_fingerprint: dict[Fingerprint, int] = {}
        self._index = defaultdict(list)
        reviewed_contents = {recorded.content for recorded, _ in reviewed}
        for row, candidate in enumerate(current):
            if candidate.content in reviewed_contents:
                self._row_by_fingerprint[candidate] = row
                for part in ("content", "id", "label"):
                    for client in (candidate.client, None):
                        self._index[
                            part, getattr(candidate, part), candidate.content, client
                        ].append(row)

        # Do the reviewed ids still stand beside the same content?
        ids = {
            (candidate.id, client)
            for candidate in current
            if candidate.id
            for client in (candidate.client, None)
        }
        with_known_id = [
            recorded for recorded, _ in reviewed if (recorded.id, self._client(recorded)) in ids
        ]
        stable_count = sum(bool(self._rows_with_same("id", recorded)) for recorded in with_known_id)
        self._trusts_ids = stable_count >= MIN_STABLE_ID_SHARE * len(with_known_id) > 0
        self._has_reused_ids = stable_count < len(with_known_id)

        # Is more of the reviewed content found than chance would explain?
        twins = {candidate.content: candidate.twins for candidate in current}
        found_count = sum(twins.get(recorded.content) == recorded.twins for recorded, _ in reviewed)
        # The share of rows that have a twin estimates the chance that a stranger equals some row.
        twin_share = sum(candidate.twins > 1 for candidate in current) / len(current)
        self._trusts_content = found_count > min(10 * twin_share, 0.75) * len(reviewed)
        if has_running_ids:
            self._is_renumbered = found_count > MIN_FOUND_SHARE * len(reviewed)
        else:
            self._is_renumbered = found_count - stable_count > max(1, len(reviewed) / 2)

        # Do all reviewed rows still stand where they stood?
        by_position = {row: recorded for recorded, row in reviewed if row is not None}
        self._is_unmoved = all(
            current[row].content == recorded.content for row, recorded in by_position.items()
        )
        self._last_unmoved_rows = sorted(by_position)[-MIN_LATER_ROWS:] if self._is_unmoved else []

    def find(self, recorded: Fingerprint, position: int | None) -> int | None:
        """Return the one row that the fingerprint can mean, or None."""
        needs_id = recorded.id and recorded.twins > 1
        is_trusted = self._trusts_ids or (self._trusts_content and not needs_id)
        if is_trusted and recorded in self._row_by_fingerprint:
            return self._row_by_fingerprint[recorded]
        if (
            recorded.twins > 1
            and recorded.client
            and self._clients
            and self._client(recorded) is None
        ):
            return None  # Its client has left, so a twin that remains is another client's.
        row = (
            self._find_by_id(recorded, position)
            if recorded.id
            else self._find_in_place(recorded, position)
        )
        return self._find_by_content(recorded) if row is None else row

    def _find_by_id(self, recorded: Fingerprint, position: int | None) -> int | None:
        rows = self._rows_with_same("id", recorded)
        if len(rows) != 1 or not self._trusts_ids:
            return None
        # Where ids shift, a twin may inherit one. It then has another rank, or fewer twins.
        candidate = self._current[rows[0]]
        may_be_twin = candidate.rank != recorded.rank or candidate.twins < recorded.twins
        may_shift = self._has_reused_ids or (
            self._has_running_ids and self._may_have_moved(position)
        )
        return None if may_shift and may_be_twin else rows[0]

    def _find_in_place(self, recorded: Fingerprint, position: int | None) -> int | None:
        if position is None or not self._is_unmoved:
            return None
        candidate = self._current[position]
        is_alike = candidate.twins >= recorded.twins and (candidate.client, candidate.label) == (
            recorded.client,
            recorded.label,
        )
        return position if is_alike or not self._may_have_moved(position) else None

    def _find_by_content(self, recorded: Fingerprint) -> int | None:
        rows = self._rows_with_same("content", recorded)
        if recorded.twins > 1 or len(rows) > 1:
            rows = self._rows_with_same("label", recorded) if recorded.copies == 1 else []
        if len(rows) != 1 or not self._trusts_content:
            return None
        candidate = self._current[rows[0]]
        has_other_id = recorded.id and candidate.id and recorded.id != candidate.id
        return rows[0] if self._is_renumbered or not has_other_id else None

    def _may_have_moved(self, position: int | None) -> bool:
        if position is None:
            return True
        return sum(row > position for row in self._last_unmoved_rows) < MIN_LATER_ROWS

    def _rows_with_same(
        self, part: Literal["content", "id", "label"], recorded: Fingerprint
    ) -> list[int]:
        """Return the rows that share a fingerprint's content, its client, and this part of it."""
        return self._index.get(
            (part, getattr(recorded, part), recorded.content, self._client(recorded)), []
        )

    def _client(self, recorded: Fingerprint) -> int | None:
        """Return the fingerprint's client if the source has it, or else None for any client."""
        return recorded.client if recorded.client in self._clients else None
