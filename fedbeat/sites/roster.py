"""Which connection is which site, and which sites are present."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedbeat.federation.message import Message
from fedbeat.federation.transport.weight_cache import WeightCache
from fedbeat.sites.attendance import AttendanceBoard
from fedbeat.sites.connection.listener import NoReply, Refused, SiteConnection, await_reply
from fedbeat.sites.waiting import in_thread, wait_until_done
from fedbeat.sites.wire import MISFIT_ERRORS, sanitize, to_bytes, version

log = logging.getLogger(__name__)

# How long the coordinator waits for a site to acknowledge its last order.
FAREWELL_SECONDS = 15.0


@dataclass(frozen=True, eq=False)
class Member:
    """A site as it introduced itself.

    `token` is a random id that its folder keeps, and `target` the kind of outcome that it read.
    """

    connection: SiteConnection
    name: str
    token: str
    target: str
    has_public: bool
    weights: WeightCache = field(default_factory=WeightCache)


class Roster:
    """Greets every new connection, and admits or dismisses its site.

    Args:
        admit: Makes a site ready for tasks, or raises `Refused`. It may block.
        privacy: The run's privacy options, which a site is told before it says anything.
        reading: The study's `schema` and the `outcome_terms`, which it is told with them.

    Attributes:
        run_id: A site is told this too, once the run has been agreed on.
    """

    def __init__(
        self,
        admit: Callable[[Member], None],
        privacy: Mapping[str, Any] | None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        self._admit = admit
        self._terms = {"privacy": privacy, **(reading or {})}
        self.run_id: str | None = None
        self.present: dict[str, Member] = {}
        self.board = AttendanceBoard()

    def wait_for(self, names: Collection[str], count: int, seconds: float) -> bool:
        """Wait until `count` of these sites are present. Return False if time runs out."""
        deadline = time.monotonic() + seconds
        self.board.needed = names
        while sum(name in self.present for name in names) < count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        self.board.needed = ()
        return True

    def drop(self, member: Member) -> None:
        """Count a site as away until it answers a new greeting."""
        if self.present.get(member.name) is member:
            del self.present[member.name]
            in_thread(partial(self.greet, member.connection))

    def greet(self, connection: SiteConnection) -> None:
        name = connection.key_name or "of unknown name"
        try:
            greeting = {"version": version(), **self._terms, "id": self.run_id}
            hello = ask(connection, "hello", Message(scalars=greeting)).scalars
            name = sanitize(hello.get("name", name))
            member = _parse_hello(connection, hello)
            self.board.add(connection, member.name)
            self._admit(member)
            self.present[member.name] = member
            log.info("Site %s is ready.", name)
        except Refused as refusal:
            self._send_away(connection, name, str(refusal))
        except MISFIT_ERRORS as error:
            self._send_away(connection, name, f"sent a malformed reply: {sanitize(repr(error))}")
        except NoReply:
            pass  # The site is greeted when it connects again.

    def _send_away(self, connection: SiteConnection, name: str, reason: str) -> None:
        self.board.remove(connection)
        log.warning("Site %s is sent away: it %s", name, reason)
        dismiss([connection], f"The coordinator refuses this site: it {reason}")


def ask(connection: SiteConnection, verb: str, message: Message) -> Message:
    """Send an order, and wait for the reply without a time limit. An objection is `Refused`."""
    order = Message(message.tensors, {**message.scalars, "verb": verb})
    reply = await_reply(connection.ask(to_bytes(order)), None)
    if "mistake" in reply.scalars:
        raise Refused(f"says: {sanitize(reply.scalars['mistake'])}")
    return reply


def send_orders(orders: Mapping[Member, Message]) -> dict[Member, Future[bytes]]:
    """Send each site its order without the weights that it holds, and return the future replies."""
    serialized: dict[tuple[Any, ...], bytes] = {}  # Most sites get the same bytes.
    replies = {}
    for member, order in orders.items():
        shortened = member.weights.omit_held(order)
        key = id(order), *shortened.tensors
        if key not in serialized:
            serialized[key] = to_bytes(shortened)
        replies[member] = member.connection.ask(serialized[key])
    return replies


def dismiss(connections: Collection[SiteConnection], error: str) -> None:
    """Tell these sites to end with this error."""
    order = to_bytes(Message(scalars={"verb": "dismiss", "error": error}))
    deadline = time.monotonic() + FAREWELL_SECONDS
    for reply in [connection.ask(order) for connection in connections]:
        wait_until_done(reply, deadline - time.monotonic())


def _parse_hello(connection: SiteConnection, hello: Any) -> Member:
    if hello.get("version") != version():
        their_version = sanitize(hello.get("version"))
        raise Refused(
            f"runs {their_version}, and the coordinator runs {version()}. Install the same."
        )
    name, token, target = texts = [hello.get(key) for key in ("name", "token", "target")]
    if not all(isinstance(text, str) and text for text in texts) or name != sanitize(name):
        raise Refused("did not introduce itself.")
    key_name = connection.key_name
    if key_name and name != key_name:
        raise Refused(f"has the key of {key_name}. Join with --name {key_name}.")
    return Member(connection, name, token, sanitize(target), bool(hello.get("has_public")))
