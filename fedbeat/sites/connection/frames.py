"""What both ends do with a WebSocket: send in frames, and give up on a frozen peer."""

import logging
import socket
from contextlib import suppress

from websockets.sync.connection import Connection

# A peer that answers no ping for this long, or takes no frame, is gone, as after a power cut.
PING_SECONDS = 120
# The library logs every failed handshake with a traceback. Faults are named by fedbeat instead.
SILENT_LOGGER = logging.Logger("fedbeat.websockets", logging.CRITICAL)
# The library copies each frame several times, and large copies need new memory from the system.
FRAME_BYTES = 2**20


def send(connection: Connection, content: bytes) -> None:
    """Send one message, in frames of at most `FRAME_BYTES`."""
    whole = memoryview(content)
    frames = [whole[start : start + FRAME_BYTES] for start in range(0, len(whole), FRAME_BYTES)]
    connection.send(frames if len(frames) > 1 else content)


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
