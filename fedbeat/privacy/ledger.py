"""What a site must remember whatever happens to a round: what it spent, and on which data."""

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
from fedbeat.privacy.marks import Marks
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
    """A run's releases, and the unit that they protect: a column's groups, or with "", rows."""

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
    _marks: Marks | None = None
    _is_stored: bool = False
    # The last row of the table `marks` that has been compared with this run's.
    _last_compared: int = 0
    # The other runs on the same data. For those of release 0.2, also their group column.
    _same_data: dict[str, str] = field(default_factory=dict)

    def register(self, marks: Marks) -> None:
        """Name the data that this run reads. It is written down with the next release.

        So a start that is refused, or that only repeats stored replies, changes nothing.
        """
        self._marks, self._is_stored, self._last_compared, self._same_data = marks, False, 0, {}
        with self._transaction() as tables:
            query = "SELECT group_column FROM marks WHERE run = ?"
            for (before,) in tables.execute(query, [self.run]).fetchall():
                require(
                    before == marks.group_column,
                    f"This run began with --data.group_column {before or 'null'}. Give that "
                    "again, or a new --run_dir.",
                )
            for run, path, hashes in tables.execute("SELECT * FROM runs"):
                group_column = marks.match_mixed(path, np.frombuffer(hashes, np.uint64))
                if group_column is not None:
                    self._same_data[run] = group_column

    def releases(self) -> tuple[list[Release], list[Release]]:
        """Return this run's releases, and what other runs on the same data cost its unit."""
        with self._transaction() as tables:
            own, others = self._read_spending(tables)
        return own.releases, [each for other in others for each in other.cost_for(own)]

    def group_columns(self) -> set[str]:
        """Return the units of all runs on this data, with "" for rows."""
        with self._transaction() as tables:
            own, others = self._read_spending(tables)
        return {each.group_column for each in (own, *others)}

    def has_room(self, whole_run: Release, limit: Budget) -> bool:
        """Return whether the limit holds if this run costs so much in all."""
        with self._transaction() as tables:
            own, others = self._read_spending(tables)
        return _is_within(limit, [replace(own, releases=[whole_run]), *others])

    def keep_partners(self, folders: str) -> bool:
        """Note the folders that share this run's noise. Return False if others have done so."""
        with self._transaction() as tables:
            has_spent = self._read_releases(tables, self.run)
            verb = "INSERT OR IGNORE" if has_spent else "REPLACE"
            tables.execute(f"{verb} INTO partners VALUES (?, ?)", [self.run, folders])
            query = "SELECT folders FROM partners WHERE run = ?"
            return bool(tables.execute(query, [self.run]).fetchone()[0] == folders)

    def has_dropped_replies(self) -> bool:
        """Whether the run has gone too far for its start to be played again for free."""
        with self._transaction() as tables:
            query = "SELECT count(*) FROM releases WHERE run = ? AND reply IS NULL"
            return bool(tables.execute(query, [self.run]).fetchone()[0])

    def reply_to(self, question: str, round: int) -> Tensors | None:
        """What was released before. Sending that again costs nothing."""
        with self._transaction() as tables:
            query = "SELECT reply FROM releases WHERE run = ? AND round = ? AND question = ?"
            found = [row[0] for row in tables.execute(query, [self.run, round, question])]
        return safetensors.torch.load(found[-1]) if found and found[-1] else None

    def spend(
        self,
        question: str,
        round: int,
        release: Release,
        reply: Tensors,
        budget: Budget,
        limit: Budget | None,
    ) -> None:
        """Write a release down before it leaves. `limit` is for all runs on the same data."""
        with self._transaction() as tables:
            own, others = self._read_spending(tables)
            own = replace(own, releases=[*own.releases, release])
            for ceiling, runs in ((budget, [own]), (limit, [own, *others])):
                if ceiling and not _is_within(ceiling, runs):
                    raise Withheld(f"would spend more than its ε of {ceiling.epsilon:g}.")
            self._write_marks(tables)
            entry = [self.run, question, round, *release, safetensors.torch.save(dict(reply))]
            tables.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?)", entry)
            tables.execute(
                "UPDATE releases SET reply = NULL "
                "WHERE run = ? AND round BETWEEN 1 AND ? AND reply IS NOT NULL",
                [self.run, round - ROUNDS_KEPT - 1],
            )
        self._is_stored = True

    def _write_marks(self, tables: sqlite3.Connection) -> None:
        if self._marks and not self._is_stored:
            marks = self._marks
            unit = marks.group_column, marks.largest_group
            entry = [self.run, marks.path, marks.pack_hashes(), *unit]
            tables.execute("INSERT INTO marks VALUES (?, ?, ?, ?, ?)", entry)
        for other in self._same_data.keys() - {self.run}:
            pairs = [(self.run, other), (other, self.run)]
            tables.executemany("INSERT OR IGNORE INTO same_data VALUES (?, ?)", pairs)

    def _read_spending(self, tables: sqlite3.Connection) -> tuple[Spending, list[Spending]]:
        """Return this run's spending, and that of each other run on the same data."""
        if self._marks:  # Another run may have begun on this data since the last look.
            query = "SELECT rowid, run, path, hashes FROM marks WHERE rowid > ? ORDER BY rowid"
            for rowid, run, path, hashes in tables.execute(query, [self._last_compared]):
                if run != self.run and self._marks.matches(Marks.unpack_hashes(path, hashes)):
                    self._same_data.setdefault(run, "")
                self._last_compared = rowid
        linked = tables.execute("SELECT other FROM same_data WHERE run = ?", [self.run])
        runs = {*self._same_data, *(run for (run,) in linked)} - {self.run}
        others = [self._read_run(tables, run) for run in sorted(runs)]
        return self._read_run(tables, self.run), [each for each in others if each.releases]

    def _read_run(self, tables: sqlite3.Connection, run: str) -> Spending:
        query = "SELECT group_column, largest_group FROM marks WHERE run = ?"
        units = tables.execute(query, [run]).fetchall()
        if run == self.run and self._marks:
            units.append((self._marks.group_column, self._marks.largest_group))
        unit = max(units, default=(self._same_data.get(run, ""), 1))
        return Spending(self._read_releases(tables, run), *unit)

    @staticmethod
    def _read_releases(tables: sqlite3.Connection, run: str) -> list[Release]:
        return tables.execute("SELECT noise, rate FROM releases WHERE run = ?", [run]).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            create_private_file(self.path)
            with closing(sqlite3.connect(self.path, timeout=60)) as tables, tables:
                tables.executescript(f"BEGIN IMMEDIATE; {TABLES}")
                yield tables
        except (sqlite3.Error, OSError) as error:
            raise UserError(f"Cannot keep the privacy ledger {self.path}: {error}.") from error


def _is_within(limit: Budget, runs: Sequence[Spending]) -> bool:
    """Return whether all runs together keep to the limit, for each unit that any one protects."""
    costs = ([each for run in runs for each in run.cost_for(unit)] for unit in runs)
    return all(limit.share_of(releases) <= 1 for releases in costs)
