"""The record of what left a site, for its privacy officer.

`sent.csv` gets a line before each reply leaves, and `record.txt` sums those lines up.
"""

import csv
import io
import math
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.inputs.tabular import Column
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import FOLDER, Guard
from fedbeat.federation.protocol import Call
from fedbeat.files import append_csv, publish_log, read_log, write_text
from fedbeat.privacy.accountant import epsilon_of
from fedbeat.privacy.exposure import who_learns_what
from fedbeat.sites.reply_summary import CLEAR, EMPTY, PUBLIC_KEYS, summarize_reply
from fedbeat.sites.wire import sanitize

REWRITE_SECONDS = 10
LINE_WIDTH = 100
OPENING_KINDS = {"hello", "outcome", "enlist", "dismiss"}
SOME_IN_THE_CLEAR = "That does not hold for the messages below that left in the clear."
NO_TERMS = "No terms of a run were agreed with a coordinator. Only the messages below were sent."
CLOSING_NOTE = (
    "This folder, the ledger, and any audit, report or adapted model hold what was learnt from "
    "this site's rows without protection. None of that was sent, and no ε covers it. Only the "
    "joint model, as `fedbeat export` writes it without --client, is the run's result."
)


@dataclass
class Tally:
    """The replies of one kind and protection. `content` describes the largest."""

    count: int = 0
    total_bytes: int = 0
    largest_bytes: int = -1
    content: str = ""


class Record:
    """Writes both files. `columns` and the plain `description` are set once all have agreed."""

    def __init__(self, run_dir: Path, site: str, group_column: str | None) -> None:
        self.path = run_dir / FOLDER / "record.txt"
        self.columns: Sequence[Column] = ()
        self.description: Mapping[str, Any] = {}
        self.is_unprotected = False  # Whether the site has accepted a run with no masks or noise.
        self._log_path = self.path.with_name("sent.csv")
        self.site = site
        self.group_column = group_column
        self._tallies: dict[str, dict[str, Tally]] = {}  # By protection, and then by kind.
        self._written_at = -math.inf
        if self._log_path.exists():
            publish_log(self._log_path)
            for line in csv.DictReader(io.StringIO(read_log(self._log_path), newline="")):
                self._tally(line)

    def add(self, order: Message, call: Call | None, reply: Message, guard: Guard | None) -> None:
        """Log a reply. `call` is None unless the order is a task."""
        now = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        line = {"time": now, **summarize_reply(order, call, reply, guard)}
        append_csv(self._log_path, [line])
        is_new_kind = self._tally(line).count == 1
        if is_new_kind or time.monotonic() > self._written_at + REWRITE_SECONDS:
            self.write(guard)

    def write(self, guard: Guard | None) -> None:
        has_terms = guard is not None or self.is_unprotected
        kinds = {kind for tallies in self._tallies.values() for kind in tallies}
        has_protected = self._tallies.keys() - {CLEAR, EMPTY}
        if not has_terms and (has_protected or kinds - OPENING_KINDS):
            return  # The site has restarted, and does not know its run's terms yet.
        privacy = guard.terms.privacy if guard else None
        description = self.description
        site_count = len(guard.terms.sites if guard else description.get("sizes", ())) or None
        exposure = who_learns_what(privacy, site_count, description) if has_terms else [NO_TERMS]
        if privacy and self._tallies.get(CLEAR, {}).keys() - OPENING_KINDS - {"describe", "brief"}:
            exposure = [*exposure, SOME_IN_THE_CLEAR]
        # Under ε, a category is hashed or comes from the study's schema.
        counted = () if privacy and privacy.epsilon else self.columns
        paragraphs = [
            f"What left the site {self.site}",
            *map(wrap, exposure),
            *map(wrap, _describe_guarantees(guard, self.group_column)),
            *_list_shared_categories(counted, description.get("hides_rare_names", True)),
            *self.list_messages(),
            wrap(CLOSING_NOTE),
        ]
        write_text(self.path, "\n\n".join(paragraphs) + "\n", private=True)
        self._written_at = time.monotonic()

    def list_messages(self) -> Iterator[str]:
        """Yield a paragraph for each protection, with the kinds of messages that had it."""
        return map(self._list_replies, sorted(self._tallies, key=_least_protected_first))

    def _list_replies(self, protection: str) -> str:
        lines = [f"Messages that were {protection}", "-" * LINE_WIDTH]
        for kind, tally in self._tallies[protection].items():
            lines.append(f"{kind} ({tally.count:,} sent, {tally.total_bytes:,} bytes in all)")
            if tally.content and protection not in (EMPTY, PUBLIC_KEYS):
                lines.append(wrap(tally.content, "    "))
        return "\n".join(lines)

    def _tally(self, line: Mapping[str, Any]) -> Tally:
        tally = self._tallies.setdefault(line["protection"], {}).setdefault(line["kind"], Tally())
        size = int(line["bytes"])
        tally.count += 1
        tally.total_bytes += size
        if size > tally.largest_bytes:
            tally.largest_bytes, tally.content = size, line["content"]
        return tally


def _describe_guarantees(guard: Guard | None, group_column: str | None) -> Iterator[str]:
    privacy = guard.terms.privacy if guard else None
    if guard and privacy and privacy.secure:
        yield (
            "The keys of the secure sums were signed by the sites."
            if guard.identity
            else "The keys of the secure sums were NOT signed, since there were no --keys."
        )
    if guard and privacy and privacy.epsilon:
        unit = f"the rows of one {group_column}" if group_column else "one row"
        this_run, other_runs = guard.ledger.releases()
        yield (
            f"Differential privacy, for {unit}: this run has spent "
            f"ε = {epsilon_of(this_run, privacy.delta):.3f} of {privacy.epsilon:g}, at "
            f"δ = {privacy.delta:g}, in {len(this_run):,} releases. With all "
            f"other runs on this data in {guard.ledger.path}, it is "
            f"ε = {epsilon_of(this_run + other_runs, privacy.delta):.3f}."
        )
        if privacy.secure and guard.shares_noise:
            yield "The sites shared the noise, so that ε rests on the secure sums."


def _list_shared_categories(columns: Sequence[Column], hides_rare_names: bool) -> Iterator[str]:
    named = [column for column in columns if column.categories]
    if named and not hides_rare_names:
        yield "The coordinator and all sites know these categories by name."
    elif named:
        yield wrap(
            f"The coordinator and all sites know these categories by name, since {MIN_COUNT} rows "
            "or groups hold each of them, over all sites. No rarer category's name was sent."
        )
    for column in named:
        categories = ", ".join(map(sanitize, column.categories or ()))
        yield wrap(f"{sanitize(column.name)}: {categories}", "    ")


def _least_protected_first(protection: str) -> tuple[int, str]:
    return {CLEAR: 0, PUBLIC_KEYS: 2, EMPTY: 3}.get(protection, 1), protection


def wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent)
