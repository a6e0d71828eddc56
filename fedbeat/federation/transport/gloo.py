"""A link between any two ranks of `torch.distributed`."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from fedbeat.federation.message import Message, pack, unpack
from fedbeat.federation.transport.ranks import HEAD_START


class GlooLink:
    """Messages pass through host memory, and arrive on `device`."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._pending: deque[list[dist.Work | None]] = deque()

    def send(self, message: Message) -> None:
        header, body = pack(message)
        sizes = torch.tensor([len(header), len(body)])
        parts = sizes, torch.frombuffer(bytearray(header), dtype=torch.uint8), body
        with _connected():
            self._pending.append([dist.isend(part, self._rank) for part in parts if len(part)])
        self._wait(HEAD_START)

    def receive(self) -> Message:
        sizes = torch.empty(2, dtype=torch.int64)
        with _connected():
            dist.recv(sizes, self._rank)
        header, body = (torch.empty(size, dtype=torch.uint8) for size in sizes.tolist())
        with _connected():
            for part in filter(len, (header, body)):
                dist.recv(part, self._rank)
        return unpack(header.numpy().tobytes(), body.to(self._device))

    def flush(self) -> None:
        self._wait(0)

    def _wait(self, until: int) -> None:
        with _connected():
            while len(self._pending) > until:
                for work in filter(None, self._pending.popleft()):
                    work.wait()


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(error) from error
