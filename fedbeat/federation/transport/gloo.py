"""A link between any two ranks of `torch.distributed`."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from fedbeat.federation.message import Message, pack, unpack
from fedbeat.federation.transport.ranks import MAX_IN_FLIGHT


class GlooLink:
    """Messages pass through host memory, and arrive on `device`."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._pending: deque[list[dist.Work | None]] = deque()

    def send(self, message: Message) -> None:
        header, body = pack(message)
        sizes = torch.tensor([len(header), len(body)])
        parts = sizes, torch.frombuffer(bytearray(header), dtype=torch.uint8), body
        with _as_connection_error():
            self._pending.append([dist.isend(part, self._rank) for part in parts if len(part)])
        self._wait(MAX_IN_FLIGHT)

    def receive(self) -> Message:
        sizes = torch.empty(2, dtype=torch.int64)
        with _as_connection_error():
            dist.recv(sizes, self._rank)
        header, body = (torch.empty(size, dtype=torch.uint8) for size in sizes.tolist())
        with _as_connection_error():
            for part in filter(len, (header, body)):
                dist.recv(part, self._rank)
        return unpack(header.numpy().tobytes(), body.to(self._device))

    def flush(self) -> None:
        self._wait(0)

    def _wait(self, max_pending: int) -> None:
        """Wait for the oldest sends, so that at most `max_pending` remain."""
        with _as_connection_error():
            while len(self._pending) > max_pending:
                for work in filter(None, self._pending.popleft()):
                    work.wait()


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """Raise gloo's `RuntimeError` for a dead peer as the `ConnectionError` that a link promises."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(error) from error
