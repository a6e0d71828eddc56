"""Which node is which site, and which sites are there."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedbeat.federation.message import Message
from fedbeat.sites.held import LastWeights
from fedbeat.sites.link import Node, Refused, Silence, awaited
from fedbeat.sites.waiting import in_thread, wait_until_done
from fedbeat.sites.wire import to_bytes, version

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 15.0


@dataclass(frozen=True, eq=False)
class Member:
    """A site as it introduced itself. `token` is a random id that its folder keeps."""

    node: Node
    name: str
    token: str
    classes: list[str]
    has_public: bool
    weights: LastWeights = field(default_factory=LastWeights)


class Roster:
    """Greets every new node, and lets it in or sends it away.

    Args:
        admit: Makes a site ready for tasks, or raises `Refused`. It may block.
        privacy: The run's options for it, which a site is told before it says anything.
    """

    def __init__(self, admit: Callable[[Member], None], privacy: Mapping[str, Any] | None) -> None:
        self._admit, self._privacy = admit, privacy
        self.present: dict[str, Member] = {}

    def wait_for(self, names: Collection[str], count: int, seconds: float) -> bool:
        """Until so many of these sites are present. False if the time is over first."""
        deadline = time.monotonic() + seconds
        while sum(name in self.present for name in names) < count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def drop(self, member: Member) -> None:
        """Count a site as away until it answers a new greeting."""
        if self.present.get(member.name) is member:
            del self.present[member.name]
            in_thread(partial(self.greet, member.node))

    def greet(self, node: Node) -> None:
        name = node.key_name or "of unknown name"
        try:
            greeting = Message(scalars={"version": version(), "privacy": self._privacy})
            hello = ask(node, "hello", greeting).scalars
            name = printable(hello.get("name", name))
            member = _member(node, hello)
            self._admit(member)
            self.present[member.name] = member
            log.info("Site %s is ready.", name)
        except Refused as refusal:
            log.warning("Site %s is sent away: it %s", name, refusal)
            dismiss([node], f"The coordinator refuses this site: it {refusal}")
        except Silence:
            pass  # It is greeted when it connects again.


def ask(node: Node, verb: str, message: Message) -> Message:
    """A step of the admission, which may take long. The site's objection comes out as `Refused`."""
    order = Message(message.tensors, {**message.scalars, "verb": verb})
    reply = awaited(node.ask(to_bytes(order)), None)
    if "mistake" in reply.scalars:
        raise Refused(f"says: {printable(reply.scalars['mistake'])}")
    return reply


def dismiss(nodes: Collection[Node], error: str) -> None:
    order = to_bytes(Message(scalars={"verb": "dismiss", "error": error}))
    deadline = time.monotonic() + FAREWELL_SECONDS
    for reply in [node.ask(order) for node in nodes]:
        wait_until_done(reply, deadline - time.monotonic())


def printable(text: Any) -> str:
    """Another party's text, without anything that would steer a terminal."""
    if (text := str(text)[:2000]).isprintable():
        return text
    return "".join(each if each.isprintable() else " " for each in text)


def _member(node: Node, hello: Any) -> Member:
    if hello.get("version") != version():
        theirs = printable(hello.get("version"))
        raise Refused(f"runs {theirs}, and the coordinator runs {version()}. Install the same.")
    name, token, classes = (hello.get(key) for key in ("name", "token", "classes"))
    texts = [name, token, *classes] if isinstance(classes, list) else [None]
    if not all(isinstance(each, str) and each for each in texts) or name != printable(name):
        raise Refused("did not introduce itself.")
    if (key_name := node.key_name) and name != key_name:
        raise Refused(f"has the key of {key_name}. Join with --name {key_name}.")
    return Member(node, name, token, classes, bool(hello.get("has_public")))
