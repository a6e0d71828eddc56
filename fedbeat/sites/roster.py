"""Which node is which site, and which sites are there."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from fedbeat.federation.message import Message
from fedbeat.sites.link import Link, Refused, Silence, in_thread
from fedbeat.sites.wire import version

log = logging.getLogger(__name__)

# How long a node may take over the greeting and over reading its data, unless it goes offline.
PATIENCE = 24 * 3600.0
FAREWELL_SECONDS = 15.0


@dataclass(frozen=True)
class Member:
    """A site as it introduced itself. `token` is a random id that its folder keeps."""

    node: int
    name: str
    token: str
    classes: list[str]
    has_public: bool


class Roster:
    """Greets every new node in the background, and lets it in or sends it away.

    Args:
        admit: Makes a site ready for tasks, or raises `Refused`. It may block.
    """

    def __init__(self, link: Link, admit: Callable[[Member], None]) -> None:
        self._link, self._admit = link, admit
        self._seen: set[int] = set()
        self._closed = threading.Event()
        self.present: dict[str, Member] = {}
        in_thread(self._watch)

    def close(self) -> None:
        self._closed.set()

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
        self._seen.discard(member.node)

    def ask(self, node: int, verb: str, message: Message) -> Message:
        """A step of the admission. The site's own objection comes out as `Refused`."""
        order = Message(message.tensors, {**message.scalars, "verb": verb})
        reply = self._link.ask({node: order}, PATIENCE)[node].result()
        if "unready" in reply.scalars:
            raise Silence("has just restarted.")
        if "mistake" in reply.scalars:
            raise Refused(f"says: {printable(reply.scalars['mistake'])}")
        return reply

    def dismiss(self, nodes: Collection[int], error: str) -> None:
        if nodes:
            order = Message(scalars={"verb": "dismiss", "error": error})
            wait(self._link.ask(dict.fromkeys(nodes, order), FAREWELL_SECONDS).values())

    def _watch(self) -> None:
        while not self._closed.wait(0.5):
            with suppress(httpx.HTTPError):  # An exchange would meet the same fault, and name it.
                for node, key_name in self._link.grid.nodes().items():
                    if node not in self._seen:
                        self._seen.add(node)
                        in_thread(partial(self._greet, node, key_name))

    def _greet(self, node: int, key_name: str) -> None:
        name = key_name or "of unknown name"
        try:
            hello = self.ask(node, "hello", Message(scalars={"version": version()})).scalars
            name = printable(hello.get("name", name))
            member = _member(node, key_name, hello)
            self._admit(member)
            self.present[member.name] = member
            log.info("Site %s is ready.", name)
        except Refused as refusal:
            log.warning("Site %s is sent away: it %s", name, refusal)
            self.dismiss([node], f"The coordinator refuses this site: it {refusal}")
            if not key_name:
                return
            self._closed.wait(FAREWELL_SECONDS)  # With its key, it comes back as the same node.
            self._seen.discard(node)
        except Silence:
            self._seen.discard(node)


def printable(text: Any) -> str:
    """Another party's text, without anything that would steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:2000])


def _member(node: int, key_name: str, hello: Any) -> Member:
    if hello.get("version") != version():
        theirs = printable(hello.get("version"))
        raise Refused(f"runs {theirs}, and the coordinator runs {version()}. Install the same.")
    name, token, classes = (hello.get(key) for key in ("name", "token", "classes"))
    texts = [name, token, *classes] if isinstance(classes, list) else [None]
    if not all(isinstance(each, str) and each for each in texts) or name != printable(name):
        raise Refused("did not introduce itself.")
    if key_name and name != key_name:
        raise Refused(f"has the key of {key_name}. Join with --name {key_name}.")
    return Member(node, name, token, classes, bool(hello.get("has_public")))
