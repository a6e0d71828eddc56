"""The transport that spreads clients over processes. Rank 0 is the server, and a worker too.

Replies are merged in one order, since sums for each process would tie the rounding to the number of
processes. The price is that every reply travels to rank 0.
"""

import heapq
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Protocol

from fedbeat.errors import UserError
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import Call, Visit
from fedbeat.federation.transport.weight_cache import WeightCache
from fedbeat.federation.transport.worker import Worker

# How many messages may be on their way over a link before the sender waits. This bounds memory.
MAX_IN_FLIGHT = 4


class Link(Protocol):
    """Carries messages in order to and from one process. Its death raises `ConnectionError`."""

    def send(self, message: Message) -> None: ...

    def receive(self) -> Message: ...

    def flush(self) -> None:
        """Wait until what was sent needs nothing more from this process."""


class Ranks:
    """The server's end. Replies come in the order of the visits, whichever rank made them."""

    def __init__(self, worker: Worker, links: Sequence[Link]) -> None:
        self._worker, self._links = worker, dict(enumerate(links, 1))
        self._caches = {rank: WeightCache() for rank in self._links}

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        num_ranks = 1 + len(self._links)
        balanced = balance_load([visit.size for visit in visits], num_ranks)
        ranks = [
            rank if visit.home is None else visit.home % num_ranks
            for visit, rank in zip(visits, balanced, strict=True)
        ]
        visits_by_rank: dict[int, list[Visit]] = {0: []}
        for visit, rank in zip(visits, ranks, strict=True):
            visits_by_rank.setdefault(rank, []).append(visit)
        local_replies = self._worker.deliver(call, visits_by_rank.pop(0))
        ready: deque[Message] = deque()
        try:
            for rank, remote_visits in visits_by_rank.items():
                _send_orders(call, remote_visits, self._links[rank], self._caches[rank])
            for rank in ranks:
                # Stay one visit ahead, so as not to sit idle while another rank finishes.
                if not ready and (reply := next(local_replies, None)):
                    ready.append(reply)
                yield ready.popleft() if rank == 0 else self._links[rank].receive()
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
    cache = WeightCache()
    try:
        while orders := link.receive().scalars:
            messages = [cache.restore(link.receive()) for _ in range(orders["messages"])]
            call = Call(*orders["call"])
            for recipient, index in orders["visits"]:
                link.send(worker.answer(call, recipient, messages[index]))
            link.flush()
    except ConnectionError:
        os._exit(0)  # The server is gone, and has told the user why. Tasks' errors never get here.


def balance_load(sizes: Sequence[int], num_ranks: int) -> list[int]:
    """Return a rank for each job, by giving the jobs in turn to the rank with the least work.

    In a tie, rank 0 comes last, since it has the server's work as well. A lone job stays there.
    """
    if len(sizes) == 1:
        return [0]
    loads = [(0, turn) for turn in range(num_ranks)]
    ranks = []
    for size in sizes:
        load, turn = loads[0]
        heapq.heapreplace(loads, (load + size, turn))
        ranks.append((turn + 1) % num_ranks)
    return ranks


def _send_orders(call: Call, visits: Sequence[Visit], link: Link, cache: WeightCache) -> None:
    """Send a rank its list of visits, and then their messages. A shared message travels once."""
    messages = {id(visit.message): visit.message for visit in visits}
    position = {key: index for index, key in enumerate(messages)}
    listed = [[visit.recipient, position[id(visit.message)]] for visit in visits]
    orders = Message(scalars={"call": astuple(call), "visits": listed, "messages": len(messages)})
    for message in (orders, *map(cache.omit_held, messages.values())):
        link.send(message)
    link.flush()
