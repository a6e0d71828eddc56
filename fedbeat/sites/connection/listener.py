"""The coordinator's end of the connections: it listens, asks and collects replies."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from websockets import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from fedbeat.errors import UserError
from fedbeat.federation.message import Message
from fedbeat.sites.address import Address
from fedbeat.sites.certificates import load_coordinator_tls
from fedbeat.sites.connection.frames import (
    PING_SECONDS,
    SILENT_LOGGER,
    Channel,
    MisplacedMessage,
    cut_off,
    is_too_big,
    limit_stalls,
)
from fedbeat.sites.connection.gate import Gate
from fedbeat.sites.keys import load_public_keys
from fedbeat.sites.waiting import in_thread, wait_until_done
from fedbeat.sites.wire import MalformedMessage, from_bytes

log = logging.getLogger(__name__)

NO_REPLY = "is gone, or did not reply in time."


class NoReply(Exception):
    """A site gave no reply in time. The text completes a sentence that starts with its name."""


class Refused(Exception):
    """A site or its reply is rejected. The text completes a sentence that starts with its name."""


class SiteConnection:
    """One connection. A site answers in order, so a late reply counts for its own question only.

    Attributes:
        key_name: The name of the key that the site proved to have, if there are keys.
        asked_at: The Unix time since which the site has owed a reply, or None if it owes none.
    """

    def __init__(self, connection: ServerConnection, max_bytes: int) -> None:
        self.key_name = connection.username
        self.is_open = True
        self.asked_at: float | None = None
        self._connection = connection
        self._channel = Channel(connection, "coordinator")
        self._max_bytes = max_bytes
        self._pending = deque[Future[bytes]]()
        self._lock = threading.Lock()
        self._sender = ThreadPoolExecutor(1)  # A frozen site must not hold up the others.

    def ask(self, content: bytes) -> Future[bytes]:
        """Send an order without blocking, and return the future of its reply."""
        future = Future[bytes]()
        with self._lock:
            if self.is_open:
                self._pending.append(future)
                self.asked_at = self.asked_at or time.time()
                self._sender.submit(self._channel.send, content)
            else:
                future.set_exception(NoReply(NO_REPLY))
        return future

    def tell(self, content: bytes) -> None:
        """Send a notice without blocking. The site does not reply to it."""
        with self._lock:
            if self.is_open:
                self._sender.submit(self._channel.send, content)

    def receive_replies(self) -> None:
        """Resolve the futures of `ask` until the connection ends."""
        reason: Exception = NoReply(NO_REPLY)
        try:
            while True:
                self._resolve_oldest(self._channel.receive())
        except MisplacedMessage:
            reason = NoReply("sent a message that is replayed, unasked or from another run.")
            log.warning("Site %s is cut off: it %s", self.key_name or "of unknown name", reason)
            cut_off(self._connection)
        except ConnectionClosed as closed:
            if is_too_big(closed):
                reason = Refused(f"sent more than --max_reply_mb, {self._max_bytes / 2**20:g}.")
        with self._lock:
            self.is_open = False
            self._sender.shutdown(wait=False, cancel_futures=True)
        while self._pending:
            self._pending.popleft().set_exception(reason)

    def _resolve_oldest(self, content: bytes) -> None:
        with self._lock:
            if not self._pending:
                raise MisplacedMessage
            future = self._pending.popleft()
            self.asked_at = time.time() if self._pending else None
        future.set_result(content)


def await_reply(reply: Future[bytes], seconds: float | None) -> Message:
    wait_until_done(reply, seconds)
    try:
        return from_bytes(reply.result(0))
    except TimeoutError:
        raise NoReply(NO_REPLY) from None
    except MalformedMessage as error:
        raise Refused("sent a reply that cannot be read.") from error


@contextmanager
def listen_for_sites(
    address: Address,
    keys: Path | None,
    max_bytes: int,
    greet: Callable[[SiteConnection], None],
    *,
    insecure: bool = False,
) -> Iterator[None]:
    """Call `greet`, in a thread, for each site that the gate lets in. With `keys`, use TLS."""

    def handle(connection: ServerConnection) -> None:
        site = SiteConnection(connection, max_bytes)
        in_thread(partial(greet, site))
        site.receive_replies()

    protection = address.protection(keys is not None, insecure)
    gate = Gate(protection, load_public_keys(keys) if keys else {})
    tls = load_coordinator_tls(keys) if keys else None
    with serve(
        handle,
        sock=_open_port(address),
        ssl=tls,
        create_connection=_StallLimitedConnection,
        process_request=gate.check_request,
        process_response=gate.mark_response,
        origins=[None],  # A web page in a browser sends an origin, and is no site.
        max_size=max_bytes,
        compression=None,
        ping_timeout=PING_SECONDS,
        close_timeout=2,
        server_header=None,
        logger=SILENT_LOGGER,
    ) as server:
        in_thread(server.serve_forever)
        try:
            yield
        finally:
            for connection in server.connections:  # A frozen site must not hold up the end.
                cut_off(connection)


class _StallLimitedConnection(ServerConnection):
    """A connection that ends if its site stops reading."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        limit_stalls(sock)
        super().__init__(sock, *arguments, **options)


def _open_port(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        remedy = "Give --address a free port, and a name or address of this machine."
        if isinstance(error, PermissionError):
            remedy = "A port below 1024 needs privileges. Put a reverse proxy such as nginx on it."
        raise UserError(f"Cannot listen on {address}: {error.strerror}. {remedy}") from error
