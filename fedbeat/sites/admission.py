"""The coordinator's side of joining a run: sites agree on a description of the data."""

import json
import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedbeat.data.description import Description
from fedbeat.data.description.columns import PartlyYesOrNo
from fedbeat.data.description.exchange import agree, require_alike
from fedbeat.data.description.sums import sum_nested
from fedbeat.data.options import FederatedData
from fedbeat.data.source import natural_order
from fedbeat.errors import UserError, require
from fedbeat.federation.message import Message
from fedbeat.federation.private.describing import describe_privately, holders_of_classes
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import AWAY, Attendance, Call, Visit
from fedbeat.files import write_json
from fedbeat.listing import MAX_LISTED
from fedbeat.notices import Minor
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.options import Privacy
from fedbeat.runs.metrics import target_kind
from fedbeat.runs.revisions import Revision
from fedbeat.runs.run import FORMAT_VERSION, Run
from fedbeat.seeding import derive_seed
from fedbeat.settings import plain
from fedbeat.sites.classes import agree_on_classes, classes_from_counts, unite_tags
from fedbeat.sites.connection.listener import NoReply, Refused
from fedbeat.sites.outcome_kind import agree_on_kind, outcome_terms
from fedbeat.sites.roster import Member, Roster, ask, dismiss
from fedbeat.sites.terms import SHARED_DATA_OPTIONS
from fedbeat.sites.transport import task_order
from fedbeat.sites.waiting import in_thread, wait_until_done, wait_until_set
from fedbeat.sites.wire import sanitize

log = logging.getLogger(__name__)

AGREEMENT_FILE = "sites.json"
MAX_SAMPLES = 10**10


class Admission(Attendance):
    """Describes the data with all sites at the start, and checks any site that comes back.

    Attributes:
        agreement: The content of `sites.json`, or nothing until the sites have agreed. It holds
            the run's `id`, the `description`, the `token` and data `fingerprint` of each of the
            `sites`, the columns that they agreed to read as `categorical`, the names of the
            sites that have been `served` the final model, and any `revisions` of the options.
    """

    def __init__(
        self, config: Mapping[str, Any], data: FederatedData, site_count: int, is_new_run: bool
    ) -> None:
        self._config = config
        self._data = data
        self._label = data.layout.names("label")[0]
        self._site_count = site_count
        self._is_new_run = is_new_run
        self._privacy = Privacy.of(config["trainer"]["privacy"])
        self._waiting: dict[str, Member] = {}
        self._all_arrived = threading.Event()
        self._is_agreed = threading.Event()
        self._lock = threading.Lock()
        self._run_id = ""
        self._categorical: list[str] = []
        # The sites of the latest attempt to agree. One that connects anew is not among them.
        self._cohort: dict[str, Member] = {}
        self.agreement: dict[str, Any] = {}
        self._outcome = outcome_terms(data)
        reading = {"schema": config["data"]["schema"], **self._outcome}
        self.roster = Roster(self._admit, config["trainer"]["privacy"], reading)

    def negotiate(self, check: Callable[[dict[str, Any]], object]) -> None:
        """Wait for all sites, and have them agree. A mismatch dismisses every site.

        Args:
            check: Gets the agreement before any site is briefed, and may raise a `UserError`.
        """
        while True:
            wait_until_set(self._all_arrived)
            try:
                return self._agree(check)
            except NoReply:
                log.warning(Minor("A site has gone before the start. Waiting for it again."))
            except UserError as error:
                connections = [member.connection for member in self._waiting.values()]
                dismiss(connections, f"The coordinator stopped: {error}")
                raise

    def restore(self, run_dir: Path) -> None:
        self.agreement = Run(run_dir).read_described(AGREEMENT_FILE)
        self._run_id = self.roster.run_id = self.agreement["id"]
        self._categorical = self.agreement.get("categorical", [])
        names = list(self.agreement["sites"])
        require(
            self._site_count == len(names), f"{run_dir} is a run of the sites {names}. Fix --sites."
        )

    def announce(self, revisions: Sequence[Revision]) -> None:
        """Pass the run's revisions on to each site that is briefed. New ones void the handover."""
        if len(revisions) > len(self.agreement.get("revisions", ())):
            if self.agreement["served"]:
                log.info("Sites that have the model take part again by `join --reopen true`.")
            self.agreement |= {"revisions": plain(revisions), "served": []}

    def commit(self, run_dir: Path) -> None:
        """Store the agreement. From now on its sites are admitted, and no others."""
        content = {**self.agreement, "format_version": FORMAT_VERSION}
        write_json(run_dir / AGREEMENT_FILE, content, private=True)
        self.roster.run_id = self._run_id
        self._is_agreed.set()

    def connections(self) -> object:
        return self._cohort

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        """Act as the `Transport` for private sums over the sites that wait for the start."""
        orders = {str(visit.recipient): task_order(call, visit.message) for visit in visits}
        members = {name: self._cohort[name] for name in orders}
        replies = self._run_for_all(
            members, lambda member: ask(member.connection, "task", orders[member.name])
        )
        return iter(replies.values())

    def _agree(self, check: Callable[[dict[str, Any]], object]) -> None:
        members = {name: self._waiting[name] for name in sorted(self._waiting, key=natural_order)}
        self._cohort, self._run_id = members, uuid.uuid4().hex
        describe_all = self._describe_privately if self._privacy else self._describe_openly
        self._categorical = []
        found = {name: member.target for name, member in members.items()}
        kind = self._outcome["target"] or agree_on_kind(found)
        try:
            description, replies = describe_all(members, kind)
        except PartlyYesOrNo as error:
            if self._privacy and self._privacy.epsilon:  # No row may decide what a column is.
                raise
            log.info("All sites read the columns %s as categories.", error.names)
            self._categorical = error.names
            description, replies = describe_all(members, kind)
        sites = {
            name: {"token": member.token, "fingerprint": str(replies[name]["fingerprint"])}
            for name, member in members.items()
        }
        self.agreement = {
            "id": self._run_id,
            "description": plain(description),
            "sites": sites,
            "categorical": self._categorical,
            "served": [],
        }
        check(self.agreement)
        self._run_for_all(members, partial(self._brief, totals=description.totals))

    def _describe_openly(
        self, members: Mapping[str, Member], kind: str
    ) -> tuple[Description, dict[str, Any]]:
        """Return the description, and each site's reply to `describe`."""
        names_by_site = self._run_for_all(members, partial(self._settle_outcome, kind=kind))
        if kind == "classes":
            declared = list(self._data.study.classes)  # It may list a class that no site has yet.
            classes = declared or agree_on_classes(names_by_site, self._data.classes, self._label)
        else:
            holders = Counter(name for names in names_by_site.values() for name in set(names))
            classes = list(map(str, self._data.classes or unite_tags(holders)))
        replies = self._run_for_all(members, partial(self._describe, classes=classes))
        accounts = {
            name: {**reply["account"], **reply["shared"]} for name, reply in replies.items()
        }
        shared = next(iter(replies.values()))["shared"]
        sum_counts = partial(self._sum_counts, members)
        with _blaming_malformed_accounts():
            description = agree(accounts, shared, sum_counts, _keys_to_compare(shared))
        return replace(description, has_truth=False), replies

    def _describe_privately(
        self, members: Mapping[str, Member], kind: str
    ) -> tuple[Description, dict[str, Any]]:
        """Return the same as `_describe_openly`, from secure or noised sums."""
        assert self._privacy is not None
        self._run_for_all(members, partial(self._settle_outcome, kind=kind))
        tokens = {name: member.token for name, member in members.items()}
        self.keyed_connections = None  # A site that is enlisted drops its keys.
        self._run_for_all(members, partial(_enlist, self._run_id, tokens))
        sums = Sums(PrivacyAgreement(self._privacy, list(members)), self, attendance=self)
        classes = list(map(str, self._data.classes or ()))
        if not classes and kind == "classes":
            classes = classes_from_counts(holders_of_classes(sums), len(members), self._label)
        elif not classes and kind == "labels":
            classes = unite_tags(holders_of_classes(sums))
        replies = self._run_for_all(members, partial(self._describe, classes=classes))
        shared_by_site = {name: reply["shared"] for name, reply in replies.items()}
        formats = {name: reply["format"] for name, reply in replies.items()}
        shared = next(iter(shared_by_site.values()))
        with _blaming_malformed_accounts():
            require_alike(shared_by_site, _keys_to_compare(shared))
            description = describe_privately(sums, formats, shared, self._data.study)
        return description, replies

    def _admit(self, member: Member) -> None:
        """Block until the sites have agreed, then check this site and brief it if it is new."""
        self._register_arrival(member)
        self._is_agreed.wait()
        if self._cohort.get(member.name) is member:  # It was briefed with the agreement.
            if self._waiting[member.name] is not member or not member.connection.is_open:
                raise NoReply(AWAY)
            return
        sites = self.agreement["sites"]
        if member.name not in sites:
            raise Refused(f"is none of this run's sites: {', '.join(sites)}.")
        if sites[member.name]["token"] != member.token:
            raise Refused("has another --run_dir than before, and so lacks its private state.")
        self._settle_outcome(member, target_kind(self.agreement["description"]))
        if self._privacy:
            tokens = {name: site["token"] for name, site in sites.items()}
            _enlist(self._run_id, tokens, member)
        reply = self._describe(member, self.agreement["description"]["classes"])
        if reply["fingerprint"] != sites[member.name]["fingerprint"]:
            raise Refused("has other samples or labels than when the run began.")
        self._brief(member)

    def _register_arrival(self, member: Member) -> None:
        with self._lock:
            namesake = self._waiting.get(member.name)
            if namesake and namesake.connection.is_open and namesake.token != member.token:
                raise Refused("has the name of another site. Give each its own --name.")
            has_place = namesake or not self._all_arrived.is_set()
            if self._is_new_run and not self._is_agreed.is_set() and has_place:
                self._waiting[member.name] = member
                arrived = len(self._waiting)
                log.info("Site %s has come: %d of %d.", member.name, arrived, self._site_count)
                if arrived == self._site_count:
                    self._all_arrived.set()

    def _settle_outcome(self, member: Member, kind: str) -> list[str]:
        """Have a site read this kind of outcome. Return its classes or tags, if sums are open."""
        terms = Message(scalars={**self._outcome, "target": kind})
        names = ask(member.connection, "outcome", terms).scalars.get("classes")
        if not (isinstance(names, list) and all(isinstance(name, str) and name for name in names)):
            raise Refused("did not name its classes.")
        return names

    def _describe(self, member: Member, classes: list[str]) -> Mapping[str, Any]:
        """Have a site load its data with the shared options, and return what it says of it."""
        options = {name: self._config["data"][name] for name in SHARED_DATA_OPTIONS}
        is_auto = self._config["method"]["class_path"] == "fedbeat.Auto"
        terms = {
            "seed": self._config["seed_everything"],
            "data": {**options, "classes": classes or None},
            "id": self._run_id,
            "categorical": self._categorical,
            "has_groups": bool(self._data.group_column),
            "has_encoder": bool(self._data.encoder),
            "is_plain_auto": is_auto and not self._config["network"],
        }
        tensors = {}
        if self._data.public and not member.has_public:
            path = Path(str(self._data.public)).expanduser()
            if not path.is_file():
                raise Refused(f"needs its own copy of {self._data.public}, as --data.public.")
            terms["public"] = path.name
            tensors["public"] = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        reply = ask(member.connection, "describe", Message(tensors, terms)).scalars
        if self._privacy:  # The site itself checks that its data has not changed.
            return {"shared": {}, "format": {}, **reply, "fingerprint": ""}
        if not _is_plausible_account(reply):
            raise Refused("claims an impossible sample count, or statistics that are not finite.")
        return reply

    def _brief(self, member: Member, totals: Mapping[str, Any] | None = None) -> None:
        """Send the job. Only at a run's start are there `totals`, for the site to compare with."""
        terms = {name: self._config[name] for name in ("method", "network", "trainer")}
        terms |= {name: self.agreement[name] for name in ("id", "description")}
        terms["revisions"] = self.agreement.get("revisions", [])
        terms["totals"] = totals
        terms["is_update"] = "init_from" in self._config
        oddities = ask(member.connection, "brief", Message(scalars=terms)).scalars.get("oddities")
        if isinstance(oddities, list):
            for text in oddities[:MAX_LISTED]:
                log.warning("Site %s says: %s", member.name, sanitize(text))

    def _sum_counts(self, members: Mapping[str, Member], question: Mapping[str, Any]) -> Any:
        order = Message(scalars={"question": question})
        replies = self._run_for_all(members, lambda member: ask(member.connection, "count", order))
        return sum_nested(reply.scalars["counts"] for reply in replies.values())

    def _run_for_all(
        self, members: Mapping[str, Member], step: Callable[[Member], Any]
    ) -> dict[str, Any]:
        """Run a step for all sites at once. A site that has gone loses its place in the run."""
        futures = {name: in_thread(partial(step, member)) for name, member in members.items()}
        for name, future in futures.items():
            wait_until_done(future)
            error = future.exception()
            if isinstance(error, Refused):
                raise UserError(f"Site {name} {error}")
            with self._lock:
                if isinstance(error, NoReply) and self._waiting[name] is members[name]:
                    self._all_arrived.clear()
                    del self._waiting[name]
        return {name: future.result() for name, future in futures.items()}


def _enlist(run_id: str, tokens: Mapping[str, str], member: Member) -> None:
    """Tell a site who takes part. A token admits its holder, so the site gets only their digest."""
    terms = {"id": run_id, "sites": list(tokens), "folders": f"{derive_seed(*tokens.values()):x}"}
    ask(member.connection, "enlist", Message(scalars=terms))


def _keys_to_compare(shared: Mapping[str, Any]) -> list[str]:
    return [key for key in shared if key != "public_moments"]


@contextmanager
def _blaming_malformed_accounts() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"The sites' accounts of their data cannot be read: {error!r}") from error


def _is_plausible_account(reply: Mapping[str, Any]) -> bool:
    account = reply.get("account")
    if not (
        isinstance(account, dict)
        and isinstance(account.get("sums"), dict)
        and isinstance(reply.get("shared"), dict)
        and "fingerprint" in reply
    ):
        return False
    try:
        json.dumps(reply, allow_nan=False)
    except ValueError:
        return False
    sizes = [account.get("count"), account["sums"].get("held_out"), account["sums"].get("tested")]
    return all(type(size) is int and 0 <= size <= MAX_SAMPLES for size in sizes) and sizes[0] != 0
