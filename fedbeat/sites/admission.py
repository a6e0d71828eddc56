"""Bringing sites to one description of the data, at the start and whenever one comes back."""

import json
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedbeat.data.description import Description
from fedbeat.data.description.accounts import agree, require_alike
from fedbeat.data.description.small_counts import Ask
from fedbeat.data.description.sums import sum_nested
from fedbeat.data.options import FederatedData
from fedbeat.data.source import SHOWN, natural_order
from fedbeat.errors import UserError, require
from fedbeat.federation.message import Message
from fedbeat.federation.private.opening import describe_privately, holders_of_classes
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import Call, Visit
from fedbeat.files import write_json
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.options import Privacy
from fedbeat.runs.run import FORMAT_VERSION, Run
from fedbeat.seeding import derive_seed
from fedbeat.settings import plain
from fedbeat.sites.link import Refused, Silence
from fedbeat.sites.roster import Member, Roster, ask, dismiss, printable
from fedbeat.sites.terms import SHARED_DATA_OPTIONS, agreed_classes, counted_classes
from fedbeat.sites.transport import order_of
from fedbeat.sites.waiting import in_thread, wait_until_done, wait_until_set

log = logging.getLogger(__name__)

FILE = "sites.json"
MOST_SAMPLES = 10**10


class Admission:
    """The coordinator's side of hello, describe and brief.

    Attributes:
        record: What `sites.json` holds: the run's `id`, the `description`, and each site's
            `token` and `fingerprint`, and who has been `served` the model.
            It is empty until the sites have agreed.
    """

    def __init__(
        self, config: Mapping[str, Any], data: FederatedData, count: int, is_new: bool
    ) -> None:
        self._config, self._data, self._count = config, data, count
        self._is_new = is_new
        self._waiting: dict[str, Member] = {}
        self._full, self._open, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self.record: dict[str, Any] = {}
        self.roster = Roster(self._admit, config["trainer"]["privacy"])
        self._privacy = Privacy.of(config["trainer"]["privacy"])

    def gather(self, check: Callable[[dict[str, Any]], object]) -> None:
        """Wait for all sites, and have them agree. A mismatch sends every one away.

        `check` may refuse the record before any site is briefed.
        """
        while True:
            wait_until_set(self._full)
            try:
                return self._agree(check)
            except Silence:
                log.warning("A site has gone before the start. Waiting for it again.")
            except UserError as error:
                nodes = [member.node for member in self._waiting.values()]
                dismiss(nodes, f"The coordinator stopped: {error}")
                raise

    def _agree(self, check: Callable[[dict[str, Any]], object]) -> None:
        members = {name: self._waiting[name] for name in sorted(self._waiting, key=natural_order)}
        description, replies = (self._privately if self._privacy else self._openly)(members)
        sites = {
            name: {"token": member.token, "fingerprint": str(replies[name]["fingerprint"])}
            for name, member in members.items()
        }
        self.record = {
            "id": uuid.uuid4().hex,
            "description": plain(description),
            "sites": sites,
            "served": [],
        }
        check(self.record)
        self._of_all(members, self._brief)

    def _openly(self, members: Mapping[str, Member]) -> tuple[Description, dict[str, Any]]:
        """The description, and each site's reply to `describe`."""
        held = {name: member.classes for name, member in members.items()}
        classes = agreed_classes(held, self._data.classes)
        replies = self._of_all(members, partial(self._describe, classes=classes))
        return _agreed(replies, partial(self._count_at_all, members)), replies

    def _privately(self, members: Mapping[str, Member]) -> tuple[Description, dict[str, Any]]:
        assert self._privacy is not None
        tokens = {name: member.token for name, member in members.items()}
        self._of_all(members, partial(_enlist, tokens))
        sums = Sums(PrivacyAgreement(self._privacy, list(members)), self)
        classes = list(map(str, self._data.classes or counted_classes(holders_of_classes(sums))))
        replies = self._of_all(members, partial(self._describe, classes=classes))
        shared = {name: reply["shared"] for name, reply in replies.items()}
        with _readable():
            require_alike(shared, _shared_facts(first := next(iter(shared.values()))))
            formats = {name: reply["format"] for name, reply in replies.items()}
            return describe_privately(sums, formats, first), replies

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        """As a transport, to the sites that are waiting for the run to start."""
        orders = {str(each.recipient): order_of(call, each.message) for each in visits}
        members = {name: self._waiting[name] for name in orders}
        replies = self._of_all(
            members, lambda member: ask(member.node, "task", orders[member.name])
        )
        return iter(replies.values())

    def restore(self, folder: Path) -> None:
        self.record = Run(folder).read_described(FILE)
        names = list(self.record["sites"])
        require(self._count == len(names), f"{folder} is a run of the sites {names}. Fix --sites.")

    def open(self, folder: Path) -> None:
        """From now on, the recorded sites are let in, and no others."""
        write_json(folder / FILE, {**self.record, "format_version": FORMAT_VERSION}, private=True)
        self._open.set()

    def _admit(self, member: Member) -> None:
        with self._lock:
            rival = self._waiting.get(member.name)
            if rival and rival.node.is_open and rival.token != member.token:
                raise Refused("has the name of another site. Give each its own --name.")
            if self._is_new and not self._open.is_set() and (rival or not self._full.is_set()):
                self._waiting[member.name] = member
                log.info(
                    "Site %s has come: %d of %d.", member.name, len(self._waiting), self._count
                )
                if len(self._waiting) == self._count:
                    self._full.set()
        self._open.wait()
        known = self.record["sites"].get(member.name)
        if known is None:
            raise Refused(f"is none of this run's sites: {', '.join(self.record['sites'])}.")
        if known["token"] != member.token:
            raise Refused("has another --run_dir than before, and so lacks its private state.")
        if self._privacy:
            _enlist({name: site["token"] for name, site in self.record["sites"].items()}, member)
        reply = self._describe(member, self.record["description"]["classes"])
        if reply["fingerprint"] != known["fingerprint"]:
            raise Refused("has other samples or labels than when the run began.")
        self._brief(member)

    def _describe(self, member: Member, classes: list[str]) -> Mapping[str, Any]:
        options = {name: self._config["data"][name] for name in SHARED_DATA_OPTIONS}
        terms = {"seed": self._config["seed_everything"], "data": {**options, "classes": classes}}
        terms["id"] = self.record.get("id", "")  # A new run has none yet.
        terms["has_groups"] = bool(self._data.group_column)
        terms["has_encoder"], tensors = bool(self._data.encoder), {}
        if self._data.public and not member.has_public:
            path = Path(str(self._data.public)).expanduser()
            if not path.is_file():
                raise Refused(f"needs its own copy of {self._data.public}, as --data.public.")
            terms["public"] = path.name
            tensors["public"] = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        reply = ask(member.node, "describe", Message(tensors, terms)).scalars
        if self._privacy:  # The site itself checks that its data has not changed.
            return {"shared": {}, "format": {}, **reply, "fingerprint": ""}
        if not _is_sound(reply):
            raise Refused("claims an impossible sample count, or statistics that are not finite.")
        return reply

    def _brief(self, member: Member) -> None:
        terms = {name: self._config[name] for name in ("method", "network", "trainer")}
        terms |= {name: self.record[name] for name in ("id", "description")}
        terms["is_update"] = "init_from" in self._config
        oddities = ask(member.node, "brief", Message(scalars=terms)).scalars.get("oddities")
        for text in oddities[:SHOWN] if isinstance(oddities, list) else ():
            log.warning("Site %s says: %s", member.name, printable(text))

    def _count_at_all(self, members: Mapping[str, Member], question: Mapping[str, Any]) -> Any:
        message = Message(scalars={"question": question})
        replies = self._of_all(members, lambda member: ask(member.node, "count", message))
        return sum_nested(reply.scalars["counts"] for reply in replies.values())

    def _of_all(
        self, members: Mapping[str, Member], step: Callable[[Member], Any]
    ) -> dict[str, Any]:
        futures = {name: in_thread(partial(step, member)) for name, member in members.items()}
        for name, future in futures.items():
            wait_until_done(future)
            if isinstance(reason := future.exception(), Refused):
                raise UserError(f"Site {name} {reason}")
            with self._lock:
                if isinstance(reason, Silence) and self._waiting[name] is members[name]:
                    self._full.clear()
                    del self._waiting[name]
        return {name: future.result() for name, future in futures.items()}


def _agreed(replies: Mapping[str, Mapping[str, Any]], count: Ask) -> Description:
    accounts = {name: {**own["account"], **own["shared"]} for name, own in replies.items()}
    shared = next(iter(replies.values()))["shared"]
    with _readable():
        return replace(agree(accounts, shared, count, _shared_facts(shared)), has_truth=False)


def _enlist(tokens: Mapping[str, str], member: Member) -> None:
    """Tell a site who takes part. The others' tokens admit them, so it gets only a digest."""
    terms = {"sites": list(tokens), "folders": f"{derive_seed(*tokens.values()):x}"}
    ask(member.node, "enlist", Message(scalars=terms))


def _shared_facts(shared: Mapping[str, Any]) -> list[str]:
    return [key for key in shared if key != "public_moments"]


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"The sites' accounts of their data cannot be read: {error!r}") from error


def _is_sound(reply: Mapping[str, Any]) -> bool:
    account = reply.get("account")
    if not (
        isinstance(account, dict)
        and isinstance(account.get("sums"), dict)
        and isinstance(reply.get("shared"), dict)
        and "fingerprint" in reply
    ):
        return False
    counts = [account.get("count"), *map(account["sums"].get, ("held_out", "tested"))]
    try:
        json.dumps(reply, allow_nan=False)
    except ValueError:
        return False
    return (
        all(type(each) is int and 0 <= each <= MOST_SAMPLES for each in counts) and counts[0] != 0
    )
