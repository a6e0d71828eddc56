"""Workers on the CPU that are forked from the server. They start at once, and share its data."""

import ctypes
import mmap
import multiprocessing
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from fedbeat.federation.message import Message, pack, unpack
from fedbeat.federation.transport.ranks import MAX_IN_FLIGHT, Link, serve
from fedbeat.federation.transport.watchdog import exit_with_parent
from fedbeat.federation.transport.worker import Worker

_ANNOUNCEMENT = struct.Struct("BQ")  # A slot, and the size of the body that waits in it.
_MFD_CLOEXEC = 1


@contextmanager
def fork_workers(worker: Worker, count: int) -> Iterator[list[Link]]:
    """Yield links to `count` copies of the worker, which live no longer than this context."""
    with ExitStack() as stack:
        links: list[Link] = []
        for _ in range(count):
            down, up = _Channel(), _Channel()
            stack.callback(down.close)
            stack.callback(up.close)
            process = multiprocessing.get_context("fork").Process(
                target=_serve_in_fork, args=(worker, SharedMemoryLink(up, down), os.getpid())
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            # With the child's ends closed here, its death shows as the end of a pipe.
            down.receiver.close()
            up.sender.close()
            links.append(SharedMemoryLink(down, up))
        yield links


class _Channel:
    """Carries messages in one direction.

    A message's body waits in a slot of shared memory. A pipe carries its header and its slot to the
    receiver, and carries the slot back once that is free again.
    """

    def __init__(self) -> None:
        self.sender: Connection
        self.sender, self.receiver = multiprocessing.Pipe()
        self._files = [_create_memory_file() for _ in range(MAX_IN_FLIGHT)]
        self._views = [torch.empty(0, dtype=torch.uint8)] * MAX_IN_FLIGHT
        self._free = set(range(MAX_IN_FLIGHT))

    def put(self, message: Message) -> None:
        while not self._free or self.sender.poll():
            self._free.add(self.sender.recv_bytes()[0])
        slot = min(self._free)  # A slot that is never needed takes no memory.
        self._free.remove(slot)
        header, body = pack(message, lambda size: self._view(slot, size))
        self.sender.send_bytes(_ANNOUNCEMENT.pack(slot, len(body)) + header)

    def get(self) -> Message:
        announcement = self.receiver.recv_bytes()
        slot, size = _ANNOUNCEMENT.unpack_from(announcement)
        message = unpack(announcement[_ANNOUNCEMENT.size :], self._view(slot, size))
        self.receiver.send_bytes(bytes([slot]))
        return message

    def close(self) -> None:
        self.sender.close()
        self.receiver.close()
        for file in self._files:
            os.close(file)

    def _view(self, slot: int, size: int) -> Tensor:
        """Return the first `size` bytes of a slot, which grows as needed."""
        if len(self._views[slot]) < size:
            file = self._files[slot]
            if os.fstat(file).st_size < size:
                os.ftruncate(file, size)
            self._views[slot] = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
        return self._views[slot][:size]


class SharedMemoryLink:
    """The `Link` between the server and one of its forks."""

    def __init__(self, outgoing: _Channel, incoming: _Channel) -> None:
        self._outgoing, self._incoming = outgoing, incoming

    def send(self, message: Message) -> None:
        try:
            self._outgoing.put(message)
        except EOFError as error:
            raise ConnectionError from error

    def receive(self) -> Message:
        try:
            return self._incoming.get()
        except EOFError as error:
            raise ConnectionError from error

    def flush(self) -> None:
        """Do nothing, since a message that was sent is in shared memory already."""


def _create_memory_file() -> int:
    """Return the descriptor of a new file that lives in memory and has no path.

    This calls the C library, since conda-forge builds Python without `os.memfd_create`. A file in
    /dev/shm would not do: containers limit that to 64 MB.
    """
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"fedbeat", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _serve_in_fork(worker: Worker, link: Link, parent: int) -> None:
    exit_with_parent(parent)
    if torch.get_num_threads() == 1:
        serve(worker, link)
    else:
        # OpenMP's pool belongs to a thread, and this one's did not survive the fork.
        thread = threading.Thread(target=serve, args=(worker, link))
        thread.start()
        thread.join()
