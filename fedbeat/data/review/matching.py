"""Which row of today's source each fingerprint stands for.

Twins are rows with equal content. Content alone does not tell them apart, and an id does not if
the rows were numbered anew. So the fingerprints of a review are first taken together, as evidence
of how the source has changed. A fingerprint that could still mean two rows gets none.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedbeat.data.review.fingerprints import Fingerprint

# Ids still name their rows if at most this share of them now stands beside other content.
MOST_IDS_REUSED = 0.2
# With fewer fingerprints, ids may have been given anew although none is seen to be reused.
ENOUGH_EVIDENCE = 10
# Rows were numbered anew, and not replaced by other rows, if over this share of them is found.
LEAST_FOUND = 0.25


class Matcher:
    """Finds the rows of one review in today's source.

    Args:
        reviewed: The fingerprints in the review.
        positions: For each, the row at which it stood, if that is known and still exists.
        current: The fingerprint of each row of the source, over the same columns.
        has_running_ids: Whether the source's ids count its rows.
    """

    def __init__(
        self,
        reviewed: Sequence[Fingerprint],
        positions: Sequence[int | None],
        current: Sequence[Fingerprint],
        has_running_ids: bool,
    ) -> None:
        self._current, self._rows = current, defaultdict[tuple[object, ...], list[int]](list)
        self._clients = {row.client for row in current} - {0}
        wanted = {then.content for then in reviewed}
        for row, now in enumerate(current):
            if now.content in wanted:
                for key in (now, *self._keys(now, now.client), *self._keys(now, None)):
                    self._rows[key].append(row)

        ids = {(now.id, client) for now in current if now.id for client in (now.client, None)}
        present = [then for then in reviewed if (then.id, self._client(then)) in ids]
        kept = sum(bool(self._rows_by("id", then)) for then in present)
        self._ids_hold = kept >= (1 - MOST_IDS_REUSED) * len(present) > 0
        self._may_be_shifted = kept < len(present) or (has_running_ids and kept < ENOUGH_EVIDENCE)

        twins = {now.content: now.twins for now in current}
        found = sum(twins.get(then.content) == then.twins for then in reviewed)
        # The share of rows that have a twin estimates the chance that a stranger equals some row.
        chance = sum(now.twins > 1 for now in current) / len(current)
        self._content_holds = found > min(10 * chance, 0.75) * len(reviewed)
        self._is_renumbered = (
            found > LEAST_FOUND * len(reviewed)
            if has_running_ids
            else found - kept > max(1, len(reviewed) / 2)
        )
        placed = (pair for pair in zip(reviewed, positions, strict=True) if pair[1] is not None)
        self._is_unmoved = all(self._stands_at(*pair) for pair in placed)

    def find(self, then: Fingerprint, position: int | None) -> int | None:
        """Return the one row that the fingerprint can mean, or None."""
        if self._is_unmoved and self._stands_at(then, position):
            return position
        if then in self._rows and (self._ids_hold or self._content_holds):
            return self._rows[then][0]
        if then.twins > 1 and then.client and self._clients and self._client(then) is None:
            return None  # Its client has left, and the twin that remains is another client's.
        rows = self._rows_by("id", then) if then.id and self._ids_hold else []
        if len(rows) == 1:
            now = self._current[rows[0]]
            # Where ids shift, a twin may inherit one. Then it has another rank, or fewer twins.
            is_heir = now.rank != then.rank or now.twins < then.twins
            if not (self._may_be_shifted and is_heir):
                return rows[0]
        rows = self._rows_by("content", then)
        if then.twins > 1 or len(rows) > 1:
            rows = self._rows_by("label", then) if then.copies == 1 else []
        if len(rows) != 1 or not self._content_holds:
            return None
        now = self._current[rows[0]]
        has_other_id = then.id and now.id and then.id != now.id
        return rows[0] if self._is_renumbered or not has_other_id else None

    def _stands_at(self, then: Fingerprint, position: int | None) -> bool:
        """Tell whether a row without an id is still in its place. It may have gained twins."""
        if position is None or then.id:
            return False
        now = self._current[position]
        return (
            now.content == then.content
            and now.twins >= then.twins
            and (
                then.twins == now.twins == 1 or (now.client, now.label) == (then.client, then.label)
            )
        )

    def _rows_by(self, part: str, then: Fingerprint) -> list[int]:
        keys = {key[0]: key for key in self._keys(then, self._client(then))}
        return self._rows.get(keys[part], [])

    def _client(self, then: Fingerprint) -> int | None:
        return then.client if then.client in self._clients else None

    @staticmethod
    def _keys(row: Fingerprint, client: int | None) -> list[tuple[object, ...]]:
        shared = client, row.content
        return [("content", *shared), ("id", *shared, row.id), ("label", *shared, row.label)]
