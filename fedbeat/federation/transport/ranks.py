"""The transport that spreads clients over processes. Rank 0 is the server, and a worker too."""

import heapq
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Protocol

from fedbeat.errors import UserError
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import Call, Visit
from fedbeat.federation.transport.worker import Worker

# How many messages may be on their way over a link before the sender waits. This bounds memory.
HEAD_START = 4


class Link(Protocol):
    """Messages to and from one other process, in order. If that is gone, `ConnectionError`."""

    def send(self, message: Message) -> None: ...

    def receive(self) -> Message: ...

    def flush(self) -> None:
        """Wait until what was sent needs nothing more from this process."""


class Ranks:
    """The server's end. Replies come in the order of the visits, whichever rank made them."""

    def __init__(self, worker: Worker, links: Sequence[Link]) -> None:
        self._worker, self._links = worker, dict(enumerate(links, 1))

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        owners = balance([visit.size for visit in visits], workers := 1 + len(self._links))
        owners = [
            at if v.home is None else v.home % workers for v, at in zip(visits, owners, strict=True)
        ]
        shares: dict[int, list[Visit]] = {0: []}
        for visit, owner in zip(visits, owners, strict=True):
            shares.setdefault(owner, []).append(visit)
        own = self._worker.deliver(call, shares.pop(0))
        ready: deque[Message] = deque()
        try:
            for rank, share in shares.items():
                _send_orders(call, share, self._links[rank])
            for owner in owners:
                # Stay one visit ahead, so as not to sit idle while another rank finishes.
                if not ready and (reply := next(own, None)):
                    ready.append(reply)
                yield ready.popleft() if owner == 0 else self._links[owner].receive()
        except ConnectionError as error:
            raise UserError(
                "A worker process died, perhaps for lack of memory. Every finished round is kept: "
                "resume, if need be with fewer --trainer.devices."
            ) from error

    def dismiss(self) -> None:
        """Let the other ranks return from `serve`."""
        for link in self._links.values():
            link.send(Message())
            link.flush()


def serve(worker: Worker, link: Link) -> None:
    """Answer the server's calls until it says that the run is over."""
    try:
        while orders := link.receive().scalars:
            messages = [link.receive() for _ in range(orders["messages"])]
            for recipient, index in orders["visits"]:
                link.send(worker.answer(Call(*orders["call"]), recipient, messages[index]))
            link.flush()
    except ConnectionError:
        os._exit(0)  # The server is gone, and has told the user why. Tasks' errors never get here.


def balance(sizes: Sequence[int], workers: int) -> list[int]:
    """Give each job in turn to the worker with the least work so far.

    In a tie, rank 0 comes last, since it has the server's work as well.
    """
    if len(sizes) == 1:
        return [0]
    loads, owners = [(0, turn) for turn in range(workers)], []
    for size in sizes:
        load, turn = loads[0]
        heapq.heapreplace(loads, (load + size, turn))
        owners.append((turn + 1) % workers)
    return owners


def _send_orders(call: Call, visits: Sequence[Visit], link: Link) -> None:
    """A message that several clients share travels once."""
    messages = {id(visit.message): visit.message for visit in visits}
    position = {key: index for index, key in enumerate(messages)}
    listed = [[visit.recipient, position[id(visit.message)]] for visit in visits]
    orders = Message(scalars={"call": astuple(call), "visits": listed, "messages": len(messages)})
    for message in (orders, *messages.values()):
        link.send(message)
    link.flush()
