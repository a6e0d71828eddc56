"""What a site must remember whatever happens to a round: what it spent, and who was in each sum."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch

from fedbeat.errors import UserError
from fedbeat.federation.message import Tensors
from fedbeat.federation.privacy.budget import Budget, Release
from fedbeat.federation.privacy.options import Withheld

TABLES = """
CREATE TABLE IF NOT EXISTS releases (
    run TEXT, question TEXT, round INT, noise REAL, rate REAL, reply BLOB);
CREATE INDEX IF NOT EXISTS releases_by_run ON releases (run, round);
CREATE TABLE IF NOT EXISTS cohorts (run TEXT, label TEXT, sites TEXT, PRIMARY KEY (run, label));
CREATE TABLE IF NOT EXISTS runs (run TEXT PRIMARY KEY, source TEXT, rows BLOB);
CREATE TABLE IF NOT EXISTS same_data (run TEXT, other TEXT, PRIMARY KEY (run, other));
"""
# A coordinator that resumes goes back by at most so many rounds.
ROUNDS_KEPT = 2
# Two runs are on the same data if they read one path, or if this share of either's rows is in both.
OVERLAP = 0.1


@dataclass(frozen=True)
class Ledger:
    """One run's entries in an SQLite file, which several runs and processes may share."""

    path: Path
    run: str

    def register(self, source: str, rows: np.ndarray) -> None:
        """Find the runs on the same data. `rows` holds a hash of each, as uint64."""
        rows = np.unique(rows)
        with self._transaction() as tables:
            others = tables.execute("SELECT * FROM runs WHERE run != ?", [self.run]).fetchall()
            for other, its_source, content in others:
                its_rows = np.frombuffer(content, np.uint64)
                common = len(np.intersect1d(rows, its_rows, assume_unique=True))
                if its_source == source or common >= OVERLAP * min(len(rows), len(its_rows)):
                    pairs = [(self.run, other), (other, self.run)]
                    tables.executemany("INSERT OR IGNORE INTO same_data VALUES (?, ?)", pairs)
            tables.execute("REPLACE INTO runs VALUES (?, ?, ?)", [self.run, source, rows.tobytes()])

    def releases(self) -> tuple[list[Release], list[Release]]:
        """Those of this run, and those of other runs on the same data."""
        with self._transaction() as tables:
            return self._releases(tables)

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
            own, others = self._releases(tables)
            for each, spent in ((budget, own), (limit, own + others)):
                if each and not each.share_of([*spent, release]) <= 1:
                    raise Withheld(f"would spend more than its ε of {each.epsilon:g}.")
            entry = [self.run, question, round, *release, safetensors.torch.save(dict(reply))]
            tables.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?)", entry)
            tables.execute(
                "UPDATE releases SET reply = NULL "
                "WHERE run = ? AND round BETWEEN 1 AND ? AND reply IS NOT NULL",
                [self.run, round - ROUNDS_KEPT - 1],
            )

    def cohort(self, label: str) -> list[str]:
        """The sites of a sum that this one has helped to unmask, or none."""
        with self._transaction() as tables:
            query = "SELECT sites FROM cohorts WHERE run = ? AND label = ?"
            found = tables.execute(query, [self.run, label]).fetchone()
        return json.loads(found[0]) if found else []

    def keep_cohort(self, label: str, sites: Sequence[str]) -> None:
        with self._transaction() as tables:
            entry = [self.run, label, json.dumps(sorted(sites))]
            tables.execute("INSERT OR IGNORE INTO cohorts VALUES (?, ?, ?)", entry)

    def _releases(self, tables: sqlite3.Connection) -> tuple[list[Release], list[Release]]:
        query = "SELECT noise, rate FROM releases WHERE run IN ({})"
        own, others = (
            tables.execute(query.format(runs), [self.run]).fetchall()
            for runs in ("?", "SELECT other FROM same_data WHERE run = ?")
        )
        return own, others

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, timeout=60)) as tables, tables:
                tables.executescript(f"BEGIN IMMEDIATE; {TABLES}")
                yield tables
        except (sqlite3.Error, OSError) as error:
            raise UserError(f"Cannot keep the privacy ledger {self.path}: {error}.") from error
