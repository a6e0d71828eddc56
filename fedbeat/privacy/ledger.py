"""The ledger of a site: how much privacy it has spent, and on which data.

An entry outlives any crash or failed round. A run's marks are hashes by which its data is
recognised in other runs.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.torch

from fedbeat.errors import UserError, require
from fedbeat.federation.message import Tensors
from fedbeat.files import create_private_file
from fedbeat.privacy.accountant import Budget, Release
from fedbeat.privacy.data_identity import DataIdentity
from fedbeat.privacy.options import Withheld

# `runs` holds the marks that release 0.2 wrote. No marks are ever replaced or deleted.
TABLES = """
CREATE TABLE IF NOT EXISTS releases (
    run TEXT, question TEXT, round INT, noise REAL, rate REAL, reply BLOB);
CREATE INDEX IF NOT EXISTS releases_by_run ON releases (run, round);
CREATE TABLE IF NOT EXISTS runs (run TEXT PRIMARY KEY, source TEXT, rows BLOB);
CREATE TABLE IF NOT EXISTS marks (
    run TEXT, path TEXT, hashes BLOB, group_column TEXT, largest_group INT);
CREATE TABLE IF NOT EXISTS partners (run TEXT PRIMARY KEY, folders TEXT);
CREATE TABLE IF NOT EXISTS same_data (run TEXT, other TEXT, PRIMARY KEY (run, other));
"""
# A coordinator that resumes goes back by at most so many rounds.
ROUNDS_KEPT = 2


@dataclass(frozen=True)
class Spending:
    """A run's releases, and the unit that they protect.

    Args:
        group_column: The column whose groups are the units, or "" if the units are rows.
        largest_group: The most rows that one unit has.
    """

    releases: list[Release]
    group_column: str
    largest_group: int

    def cost_for(self, unit: "Spending") -> list[Release]:
        """Return what the releases cost the unit that another run protects.

        A group of k rows moves a sum k times as far as a row, and any of them may be sampled.
        One row moves its group's mean by no more than the whole group moves a sum.
        """
        if self.group_column == unit.group_column or unit.largest_group == 1:
            return self.releases
        size = unit.largest_group
        return [(noise / size, 1 - (1 - rate) ** size) for noise, rate in self.releases]


@dataclass
class Ledger:
    """One run's entries in an SQLite file, which several runs and processes may share."""

    path: Path
    run: str
    _marks: DataIdentity | None = None
    _are_marks_stored: bool = False
    # The last row of the table `marks` that has been compared with this run's.
    _last_compared: int = 0
    # The other runs on the same data, each with its group column if release 0.2 wrote it, or "".
    _same_data: dict[str, str] = field(default_factory=dict)

    def register(self, marks: DataIdentity) -> None:
        """Name the data that this run reads. It is written down with the next release.

        So a start that is refused, or that only repeats stored replies, changes nothing.
        """
        self._marks = marks
        self._are_marks_stored = False
        self._last_compared = 0
        self._same_data = {}
        with self._transaction() as connection:
            query = "SELECT group_column FROM marks WHERE run = ?"
            for (earlier_column,) in connection.execute(query, [self.run]).fetchall():
                require(
                    earlier_column == marks.group_column,
                    f"This run began with --data.group_column {earlier_column or 'null'}. "
                    "Give that again, or a new --run_dir.",
                )
            for run, path, hashes in connection.execute("SELECT * FROM runs"):
                group_column = marks.match_mixed(path, np.frombuffer(hashes, np.uint64))
                if group_column is not None:
                    self._same_data[run] = group_column

    def releases(self) -> tuple[list[Release], list[Release]]:
        """Return this run's releases, and what other runs on the same data cost its unit."""
        with self._transaction() as connection:
            this_run, others = self._read_spending(connection)
        return this_run.releases, [cost for other in others for cost in other.cost_for(this_run)]

    def group_columns(self) -> set[str]:
        """Return the units of all runs on this data, with "" for rows."""
        with self._transaction() as connection:
            this_run, others = self._read_spending(connection)
        return {spending.group_column for spending in (this_run, *others)}

    def has_room(
        self, budget: Budget, limit: Budget, is_full_batch: bool, allows_exact_bound: bool = True
    ) -> bool:
        """Return whether the limit holds if this run spends all of its budget.

        Args:
            is_full_batch: Whether the run never samples, so that the exact bound can count it.
            allows_exact_bound: Whether it is then also planned by that bound.
        """
        with self._transaction() as connection:
            this_run, others = self._read_spending(connection)
        plan = budget.exact if is_full_batch and allows_exact_bound else budget
        runs = [replace(this_run, releases=[(plan.noise_for(1.0), 1.0)]), *others]
        if is_full_batch:
            return _is_within(limit, runs)
        return all(limit.share_of(releases) <= 1 for releases in _costs_by_unit(runs))

    def keep_partners(self, folders: str) -> bool:
        """Note the folders that share this run's noise. Return False if others have done so."""
        with self._transaction() as connection:
            has_spent = self._read_releases(connection, self.run)
            verb = "INSERT OR IGNORE" if has_spent else "REPLACE"
            connection.execute(f"{verb} INTO partners VALUES (?, ?)", [self.run, folders])
            query = "SELECT folders FROM partners WHERE run = ?"
            return bool(connection.execute(query, [self.run]).fetchone()[0] == folders)

    def has_dropped_replies(self) -> bool:
        """Return whether the run has gone too far for its start to be played again for free."""
        with self._transaction() as connection:
            query = "SELECT count(*) FROM releases WHERE run = ? AND reply IS NULL"
            return bool(connection.execute(query, [self.run]).fetchone()[0])

    def reply_to(self, question: str, round: int) -> Tensors | None:
        """Return the stored reply to this question, or None. Sending it again costs nothing."""
        with self._transaction() as connection:
            query = "SELECT reply FROM releases WHERE run = ? AND round = ? AND question = ?"
            replies = [row[0] for row in connection.execute(query, [self.run, round, question])]
        return safetensors.torch.load(replies[-1]) if replies and replies[-1] else None

    def spend(
        self,
        question: str,
        round: int,
        release: Release,
        reply: Tensors,
        budget: Budget,
        limit: Budget | None,
    ) -> None:
        """Record a release before it leaves, or raise `Withheld` if it costs too much.

        Args:
            budget: What this run may spend.
            limit: What all runs on the same data may spend together.
        """
        with self._transaction() as connection:
            this_run, others = self._read_spending(connection)
            this_run = replace(this_run, releases=[*this_run.releases, release])
            for ceiling, runs in ((budget, [this_run]), (limit, [this_run, *others])):
                if ceiling and not _is_within(ceiling, runs):
                    raise Withheld(f"would spend more than its ε of {ceiling.epsilon:g}.")
            self._write_marks(connection)
            entry = [self.run, question, round, *release, safetensors.torch.save(dict(reply))]
            connection.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?)", entry)
            connection.execute(
                "UPDATE releases SET reply = NULL "
                "WHERE run = ? AND round BETWEEN 1 AND ? AND reply IS NOT NULL",
                [self.run, round - ROUNDS_KEPT - 1],
            )
        self._are_marks_stored = True

    def _write_marks(self, connection: sqlite3.Connection) -> None:
        """Store this run's marks once, and link the run to the others on the same data."""
        if self._marks and not self._are_marks_stored:
            marks = self._marks
            unit = marks.group_column, marks.largest_group
            entry = [self.run, marks.path, marks.pack_hashes(), *unit]
            connection.execute("INSERT INTO marks VALUES (?, ?, ?, ?, ?)", entry)
        for other in self._same_data.keys() - {self.run}:
            pairs = [(self.run, other), (other, self.run)]
            connection.executemany("INSERT OR IGNORE INTO same_data VALUES (?, ?)", pairs)

    def _read_spending(self, connection: sqlite3.Connection) -> tuple[Spending, list[Spending]]:
        """Return this run's spending, and that of each other run on the same data."""
        if self._marks:  # Another run may have begun on this data since the last look.
            query = "SELECT rowid, run, path, hashes FROM marks WHERE rowid > ? ORDER BY rowid"
            for rowid, run, path, hashes in connection.execute(query, [self._last_compared]):
                if run != self.run and self._marks.matches(
                    DataIdentity.unpack_hashes(path, hashes)
                ):
                    self._same_data.setdefault(run, "")
                self._last_compared = rowid
        linked = connection.execute("SELECT other FROM same_data WHERE run = ?", [self.run])
        runs = {*self._same_data, *(run for (run,) in linked)} - {self.run}
        others = [self._read_run(connection, run) for run in sorted(runs)]
        return self._read_run(connection, self.run), [other for other in others if other.releases]

    def _read_run(self, connection: sqlite3.Connection, run: str) -> Spending:
        query = "SELECT group_column, largest_group FROM marks WHERE run = ?"
        units = connection.execute(query, [run]).fetchall()
        if run == self.run and self._marks:
            units.append((self._marks.group_column, self._marks.largest_group))
        unit = max(units, default=(self._same_data.get(run, ""), 1))
        return Spending(self._read_releases(connection, run), *unit)

    @staticmethod
    def _read_releases(connection: sqlite3.Connection, run: str) -> list[Release]:
        return connection.execute(
            "SELECT noise, rate FROM releases WHERE run = ?", [run]
        ).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that holds the file's write lock, and commit when the block ends.

        Each transaction connects anew. SQLite forbids carrying a connection across a fork, and a
        simulation would otherwise keep a file open for each client.
        """
        try:
            create_private_file(self.path)
            with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
                connection.executescript(f"BEGIN IMMEDIATE; {TABLES}")
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise UserError(f"Cannot keep the privacy ledger {self.path}: {error}.") from error


def _is_within(limit: Budget, runs: Sequence[Spending]) -> bool:
    """Return whether all runs together keep to the limit, for each unit that any one protects."""
    return all(map(limit.allows, _costs_by_unit(runs)))


def _costs_by_unit(runs: Sequence[Spending]) -> Iterator[list[Release]]:
    return ([cost for run in runs for cost in run.cost_for(unit)] for unit in runs)
