"""The coordinator's view of who is connected and who is waited for, and its notices to sites."""

import logging
import math
import threading
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from fedbeat.federation.message import Message
from fedbeat.sites.connection.listener import SiteConnection
from fedbeat.sites.status import Activity, Presence
from fedbeat.sites.wire import MalformedMessage, sanitize, to_bytes

log = logging.getLogger(__name__)

# The verb of the one message that a site does not answer.
NOTICE = "notice"
# A site counts as waited for once its reply has been due for this long.
LATE_SECONDS = 5.0
MAX_UNIX_TIME = 2**33


@dataclass
class Arrival:
    """A connection whose site has given its name. `told` is the last notice sent over it."""

    name: str
    time: float
    told: Presence | None = None


class AttendanceBoard:
    """Keeps the presence of the coordinator's `activity`, and tells the sites when it changes.

    Attributes:
        needed: The sites that the run waits for if they are away. Before the start, all are.
    """

    def __init__(self) -> None:
        self.activity = Activity()
        self.needed: Collection[str] = ()
        self._names: Collection[str] = ()
        self._count = 0
        self._arrivals: dict[SiteConnection, Arrival] = {}
        self._lock = threading.Lock()

    def expect(self, names: Collection[str], count: int) -> None:
        """Set how many sites take part, and their names if those are known."""
        self._names, self._count = names if len(names) == count else (), count

    def add(self, connection: SiteConnection, name: str) -> None:
        with self._lock:
            self._arrivals.setdefault(connection, Arrival(name, time.time()))

    def remove(self, connection: SiteConnection) -> None:
        with self._lock:
            self._arrivals.pop(connection, None)

    def refresh(self) -> None:
        """Look at the connections, log a new wait, and send a notice to each site that lacks it."""
        with self._lock:
            self._arrivals = {link: site for link, site in self._arrivals.items() if link.is_open}
            arrivals = dict(self._arrivals)
        presence = self._find_presence(arrivals)
        log_new_wait(self.activity.presence, presence)
        self.activity.presence = presence
        for connection, arrival in arrivals.items():
            # A busy site reads a notice only after its task, when that wait is over.
            news = replace(presence, awaited={}) if arrival.name in presence.awaited else presence
            if news != arrival.told:
                arrival.told = news
                connection.tell(to_bytes(Message(scalars={"verb": NOTICE, **asdict(news)})))

    def _find_presence(self, arrivals: dict[SiteConnection, Arrival]) -> Presence:
        now, before = time.time(), self.activity.presence
        # Of two connections under one name, the earlier is one whose end has not shown yet.
        newest = {arrival.name: connection for connection, arrival in arrivals.items()}
        connected = {name: arrivals[newest[name]].time for name in sorted(newest)}
        away = {name: before.away.get(name, now) for name in self._names if name not in connected}
        needed = [name for name in away if name in self.needed or not self.activity.stage]
        if not self._names and (missing := self._count - len(connected)) > 0:
            needed = [f"{missing} more {'site' if missing == 1 else 'sites'}"]
        awaited = {name: before.awaited.get(name, now) for name in needed}
        for name in connected:
            asked_at = newest[name].asked_at or math.inf
            if now - asked_at > LATE_SECONDS:
                awaited[name] = asked_at
        return Presence(connected, away, awaited)


def log_new_wait(before: Presence, now: Presence) -> None:
    if now.awaited and now.describe_wait() != before.describe_wait():
        log.info("%s", now.describe_wait())


def parse_notice(notice: Message) -> Presence:
    """Return the presence that the coordinator has sent, fit to be printed."""
    groups = (notice.scalars.get(name) for name in ("connected", "away", "awaited"))
    return Presence(*map(_parse_times, groups))


def _parse_times(times: Any) -> dict[str, float]:
    if not isinstance(times, dict) or not all(
        isinstance(since, float) and 0 <= since < MAX_UNIX_TIME for since in times.values()
    ):
        raise MalformedMessage
    return {sanitize(name): since for name, since in times.items()}
