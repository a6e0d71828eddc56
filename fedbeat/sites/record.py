"""The record of what left a site, for its privacy officer. It is made from the messages themselves.

`sent.csv` gets a line before each message leaves, and `record.txt` sums those lines up.
"""

import csv
import io
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.inputs.tabular import HASHED, Column
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import FOLDER, Guard
from fedbeat.federation.protocol import METRICS, SUM_REQUEST, Call
from fedbeat.files import append_csv, publish_log, read_log, write_text
from fedbeat.privacy.accountant import epsilon_of
from fedbeat.privacy.masks import MASKED
from fedbeat.sites.roster import printable

RECORD, SENT = "record.txt", "sent.csv"
MOST_LISTED, REWRITE_SECONDS, WIDTH = 6, 10, 100
CLEAR, NOTHING, KEYS = "IN THE CLEAR", "empty", "public keys, with nothing of the data"
# What the tasks of the default method and of differential privacy send, in plain words.
MEANINGS = {
    "size": "the number of rows or groups",
    "magnitudes": "how many of each column's values are of each magnitude",
    "offsets": "the sum of each column",
    "distances": "the sum of each column's distances from its centre",
    "account": "the number of rows, and the columns' names and types",
    "count_values": "counts of values in bins, of hashed names and words, and of common names",
    "count_terms": "in how many texts each hashed term occurs",
    "count_labels": "the count of each label",
    "gram": "sums of the columns' products",
    "slope": "the sum of the rows' gradients",
    "sum_up": "sums of the rows' gradients, by a tree's node and a column's bin",
    "weigh": "the gradient of the blend's weights",
    "try_temperatures": "sums of the model's confidence less its hits",
    "train": "what training on the rows made of the model",
}
OUTSIDE = (
    "This folder, the ledger, and any audit, report or adapted model hold what was learnt from "
    "this site's rows without protection. None of that was sent, and no ε covers it. Only the "
    "joint model, as `fedbeat export` writes it without --client, is the run's result."
)


@dataclass
class Kind:
    """The messages of one kind. `content` is that of the largest."""

    count: int = 0
    size: int = 0
    largest: int = -1
    content: str = ""


class Record:
    def __init__(self, run_dir: Path, site: str, group_column: str | None) -> None:
        self.path, self._site = run_dir / FOLDER / RECORD, site
        self._sent = self.path.with_name(SENT)
        self._unit = f"the rows of one {group_column}" if group_column else "one row"
        self._kinds: dict[tuple[str, str], Kind] = {}
        self._written = -float("inf")
        self.columns: Sequence[Column] = ()  # As all sites have agreed on them.
        if self._sent.exists():
            publish_log(self._sent)
            for line in csv.DictReader(io.StringIO(read_log(self._sent), newline="")):
                self._count(line)

    def note(self, order: Message, call: Call | None, reply: Message, guard: Guard | None) -> None:
        """`call` is the order's task, if it is one."""
        line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "kind": printable(_kind_of(order, call)),
            "round": call.round if call else "",
            "protection": _protection(call, reply, guard),
            "bytes": reply.nbytes,
            "content": printable("; ".join(_contents(order, call, reply))),
        }
        append_csv(self._sent, [line])
        if self._count(line) == 1 or time.monotonic() > self._written + REWRITE_SECONDS:
            self.write(guard)

    def write(self, guard: Guard | None) -> None:
        if guard is None and any(own not in (CLEAR, NOTHING) for _, own in self._kinds):
            return  # A private run's site has restarted, and does not know its terms yet.
        guarantees = map(_filled, _guarantees(guard, self._unit))
        blocks = [f"What left the site {self._site}", *guarantees, *_shared_names(self.columns)]
        for protection in sorted({each for _, each in self._kinds}, key=_worst_first):
            blocks.append(f"Messages that were {protection}\n{'-' * WIDTH}")
            for (name, own), kind in self._kinds.items():
                if own == protection:
                    amount = f"{kind.count:,} sent, {kind.size:,} bytes in all"
                    content = _filled(kind.content, "    ") if own not in (NOTHING, KEYS) else ""
                    blocks[-1] += f"\n{name} ({amount})\n{content}".rstrip()
        write_text(self.path, "\n\n".join([*blocks, _filled(OUTSIDE)]) + "\n", private=True)
        self._written = time.monotonic()

    def _count(self, line: Mapping[str, Any]) -> int:
        kind = self._kinds.setdefault((line["kind"], line["protection"]), Kind())
        kind.count, kind.size = kind.count + 1, kind.size + (size := int(line["bytes"]))
        if size > kind.largest:
            kind.largest, kind.content = size, line["content"]
        return kind.count


def _guarantees(guard: Guard | None, unit: str) -> Iterator[str]:
    privacy = guard.terms.privacy if guard else None
    if guard and privacy and privacy.secure:
        signed = (
            "signed by the sites" if guard.identity else "NOT signed, since there were no --keys"
        )
        yield (
            f"Secure sums: masked values can be read only as a total over all "
            f"{len(guard.terms.sites)} sites, even if the coordinator "
            f"colludes with {privacy.colluding}. The keys were {signed}."
        )
    else:
        yield "Secure sums: none. The coordinator read this site's messages one by one."
    if guard and privacy and privacy.epsilon:
        own, others = guard.ledger.releases()
        yield (
            f"Differential privacy, for {unit}: this run has spent "
            f"ε = {epsilon_of(own, privacy.delta):.3f} of {privacy.epsilon:g}, at "
            f"δ = {privacy.delta:g}, in {len(own):,} releases. With all "
            f"other runs on this data in {guard.ledger.path}, it is "
            f"ε = {epsilon_of(own + others, privacy.delta):.3f}."
        )
        if privacy.secure and guard.shares_noise:
            yield "The sites shared the noise, so that ε rests on the secure sums."
    else:
        yield "Differential privacy: none. No ε bounds what the messages reveal of a row."


def _shared_names(columns: Sequence[Column]) -> Iterator[str]:
    named = [column for column in columns if column.categories and column.detail != HASHED]
    if named:
        yield _filled(
            f"The coordinator and all sites know these categories by name, since {MIN_COUNT} rows "
            "or groups hold each of them, over all sites. No rarer category's name was sent."
        )
    for column in named:
        names = ", ".join(map(printable, column.categories or ()))
        yield _filled(f"{printable(column.name)}: {names}", "    ")


def _kind_of(order: Message, call: Call | None) -> str:
    if call is None:
        return str(order.scalars.get("verb"))
    is_for_masks = call.step not in ("", MASKED)
    return f"secure sum: {call.step}" if is_for_masks else f"{call.stage}: {call.task}"


def _protection(call: Call | None, reply: Message, guard: Guard | None) -> str:
    if not (reply.tensors or any(reply.scalars.values())):
        return NOTHING
    if call and call.step and "content" in reply.scalars:
        return KEYS
    if not (call and guard and reply.tensors):
        return CLEAR
    kinds = {"noised": guard.terms.privacy.epsilon, "masked": call.step == MASKED}
    return " and ".join(name for name, is_so in kinds.items() if is_so) or CLEAR


def _contents(order: Message, call: Call | None, reply: Message) -> Iterator[str]:
    if "counts" in reply.scalars and not call:  # Its keys are hashes and bins by the thousand.
        yield MEANINGS["count_values"]
        return
    if call and reply.tensors and call.task in MEANINGS:
        yield MEANINGS[call.task]
    tensors = {name: each for name, each in reply.tensors.items() if each.numel()}
    if len(tensors) > MOST_LISTED:
        yield f"{len(tensors)} tensors with {sum(t.numel() for t in tensors.values()):,} numbers"
    else:
        for name, each in tensors.items():
            yield f"{name}: {str(each.dtype).removeprefix('torch.')} {list(each.shape)}"
    if tensors and call and isinstance(asked := order.scalars["own"].get(SUM_REQUEST), dict):
        names = ["the weights' change"] * bool(call.weights)
        names += [*list(asked.get("like", ()))[:MOST_LISTED], *asked.get("numbers", ())]
        yield f"which encode {', '.join(names) or 'names and their totals'}"
    for name, each in reply.scalars.items():
        if each and name != "content":
            inner = (
                f" ({', '.join(_fields(each, name != METRICS))})" if isinstance(each, dict) else ""
            )
            yield ("metrics" if name == METRICS else name.lstrip("_")) + inner


def _fields(content: Mapping[str, Any], with_sums: bool) -> Iterator[str]:
    for name, each in content.items():
        yield from each if with_sums and name == "sums" else [name]


def _worst_first(protection: str) -> tuple[bool, bool, bool]:
    return protection != CLEAR, protection == NOTHING, protection == KEYS


def _filled(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent)
