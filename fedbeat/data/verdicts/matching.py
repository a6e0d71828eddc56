"""Which row of today's source each fingerprint stands for.

Twins are rows with equal content. Content does not tell them apart, and an id does not once the
rows are numbered anew. So a review's fingerprints are first taken together, as evidence of how the
source has changed. A fingerprint that could still mean either of two rows gets none.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from fedbeat.data.verdicts.fingerprints import Fingerprint

# Ids still name their rows if at least this share of those that remain has the same content.
LEAST_IDS_KEPT = 0.8
# Rows were numbered anew, and not replaced by other rows, if over this share of them is found.
LEAST_FOUND = 0.25
# A row has not moved up if so many reviewed rows after it are still in their places.
LATER_WITNESSES = 3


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
        self._clients = {now.client for now in current} - {0}
        self._exact, self._index = dict[Fingerprint, int](), defaultdict(list)
        wanted = {then.content for then, _ in reviewed}
        for row, now in enumerate(current):
            if now.content in wanted:
                self._exact[now] = row
                for part in ("content", "id", "label"):
                    for client in (now.client, None):
                        self._index[part, getattr(now, part), now.content, client].append(row)

        ids = {(now.id, client) for now in current if now.id for client in (now.client, None)}
        remaining = [then for then, _ in reviewed if (then.id, self._client(then)) in ids]
        kept = sum(bool(self._rows_with_same("id", then)) for then in remaining)
        self._ids_hold = kept >= LEAST_IDS_KEPT * len(remaining) > 0
        self._has_reused_ids = kept < len(remaining)

        twins = {now.content: now.twins for now in current}
        found = sum(twins.get(then.content) == then.twins for then, _ in reviewed)
        # The share of rows that have a twin estimates the chance that a stranger equals some row.
        chance = sum(now.twins > 1 for now in current) / len(current)
        self._content_holds = found > min(10 * chance, 0.75) * len(reviewed)
        if has_running_ids:
            self._is_renumbered = found > LEAST_FOUND * len(reviewed)
        else:
            self._is_renumbered = found - kept > max(1, len(reviewed) / 2)

        placed = {row: then for then, row in reviewed if row is not None}
        self._is_unmoved = all(current[row].content == then.content for row, then in placed.items())
        self._witnesses = sorted(placed)[-LATER_WITNESSES:] if self._is_unmoved else []

    def find(self, then: Fingerprint, position: int | None) -> int | None:
        """Return the one row that the fingerprint can mean, or None."""
        needs_id = then.id and then.twins > 1
        if then in self._exact and (self._ids_hold or (self._content_holds and not needs_id)):
            return self._exact[then]
        if then.twins > 1 and then.client and self._clients and self._client(then) is None:
            return None  # Its client has left, so a twin that remains is another client's.
        row = self._find_by_id(then, position) if then.id else self._find_in_place(then, position)
        return self._find_by_content(then) if row is None else row

    def _find_by_id(self, then: Fingerprint, position: int | None) -> int | None:
        rows = self._rows_with_same("id", then)
        if len(rows) != 1 or not self._ids_hold:
            return None
        # Where ids shift, a twin may inherit one. It then has another rank, or fewer twins.
        now = self._current[rows[0]]
        may_be_heir = now.rank != then.rank or now.twins < then.twins
        may_shift = self._has_reused_ids or (
            self._has_running_ids and self._may_have_moved(position)
        )
        return None if may_shift and may_be_heir else rows[0]

    def _find_in_place(self, then: Fingerprint, position: int | None) -> int | None:
        if position is None or not self._is_unmoved:
            return None
        now = self._current[position]
        is_alike = now.twins >= then.twins and (now.client, now.label) == (then.client, then.label)
        return position if is_alike or not self._may_have_moved(position) else None

    def _find_by_content(self, then: Fingerprint) -> int | None:
        rows = self._rows_with_same("content", then)
        if then.twins > 1 or len(rows) > 1:
            rows = self._rows_with_same("label", then) if then.copies == 1 else []
        if len(rows) != 1 or not self._content_holds:
            return None
        now = self._current[rows[0]]
        has_other_id = then.id and now.id and then.id != now.id
        return rows[0] if self._is_renumbered or not has_other_id else None

    def _may_have_moved(self, position: int | None) -> bool:
        return position is None or sum(row > position for row in self._witnesses) < LATER_WITNESSES

    def _rows_with_same(
        self, part: Literal["content", "id", "label"], then: Fingerprint
    ) -> list[int]:
        """Return the rows that share a fingerprint's content, its client, and this part of it."""
        return self._index.get((part, getattr(then, part), then.content, self._client(then)), [])

    def _client(self, then: Fingerprint) -> int | None:
        """Return None, which stands for any client, if the source does not know this one."""
        return then.client if then.client in self._clients else None
