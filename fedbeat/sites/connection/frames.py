"""What both ends do with a WebSocket: stamp and frame messages, and give up on a frozen peer."""

import hashlib
import logging
import socket
from contextlib import suppress
from itertools import count
from typing import Literal

from websockets import CloseCode, ConnectionClosed
from websockets.sync.connection import Connection

# A peer that answers no ping for this long, or takes no frame, is gone, as after a power cut.
PING_SECONDS = 120
# The library logs every failed handshake with a traceback. Faults are named by fedbeat instead.
SILENT_LOGGER = logging.Logger("fedbeat.websockets", logging.CRITICAL)
# The library copies each frame several times, and large copies need new memory from the system.
FRAME_BYTES = 2**20
# The header in which a site gives each of its connections a new random id.
CONNECTION_ID = "Fedbeat-Connection"
STAMP_BYTES = 16


class MisplacedMessage(Exception):
    """A message is a repeat, follows a gap, or was made for another connection."""


class Channel:
    """One end of a connection. Each message has a stamp that is valid at one place only.

    The stamp is a hash of the connection's id, the sender's role and the message's number. So a
    message that is replayed, reflected or from another run is refused before it is parsed. A stamp
    is no signature: only TLS keeps out a party that can change the traffic.
    """

    def __init__(self, connection: Connection, role: Literal["site", "coordinator"]) -> None:
        assert connection.request is not None
        self._connection = connection
        self._id = connection.request.headers.get_all(CONNECTION_ID)
        self._role = role
        self._peer_role = "coordinator" if role == "site" else "site"
        self._sent, self._received = count(), count()

    def send(self, content: bytes) -> None:
        """Send one message, in frames of about `FRAME_BYTES`."""
        whole = memoryview(content)
        first = self._stamp(self._role, next(self._sent)) + whole[:FRAME_BYTES]
        starts = range(FRAME_BYTES, len(whole), FRAME_BYTES)
        rest = [whole[start : start + FRAME_BYTES] for start in starts]
        self._connection.send([first, *rest] if rest else first)

    def receive(self) -> bytes:
        """Wait for the next message, and return it without its stamp."""
        first, *rest = self._connection.recv_streaming(decode=False)
        if len(first) < STAMP_BYTES:  # A proxy may cut a message into other frames.
            first, rest = b"".join([first, *rest]), []
        if first[:STAMP_BYTES] != self._stamp(self._peer_role, next(self._received)):
            raise MisplacedMessage
        return b"".join([memoryview(first)[STAMP_BYTES:], *rest])

    def _stamp(self, sender: str, number: int) -> bytes:
        return hashlib.sha256(ascii([self._id, sender, number]).encode()).digest()[:STAMP_BYTES]


def is_too_big(closed: ConnectionClosed) -> bool:
    """Return whether this end closed the connection because a message exceeded its limit."""
    if closed.sent is None or closed.rcvd_then_sent:  # Each end echoes the other's code.
        return False
    return closed.sent.code == CloseCode.MESSAGE_TOO_BIG


def limit_stalls(sock: socket.socket) -> None:
    """Make a write fail, and so end the connection, if the peer has stopped reading.

    Pings cannot do that: the library holds its lock while it writes, and pings wait for the lock.
    """
    sock.settimeout(PING_SECONDS)


def cut_off(connection: Connection) -> None:
    """End a connection at once. Unlike `close`, this does not wait for a write that is stuck."""
    sock = connection.socket
    # A TLS socket's own `shutdown` turns off encryption first, while a thread may be writing.
    with suppress(OSError), socket.fromfd(sock.fileno(), sock.family, sock.type) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
