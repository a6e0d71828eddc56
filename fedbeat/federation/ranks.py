"""The transport that spreads clients over processes. Rank 0 is the server, and a worker too."""

import heapq
import os
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple

import torch
import torch.distributed as dist

from fedbeat.federation.message import Message, pack, unpack
from fedbeat.federation.worker import Call, Visit, Worker

# How many replies a worker may have ready before it waits for the server. This bounds memory.
HEAD_START = 4


class Ranks:
    """The server's end. Replies come in the order of the visits, whichever rank made them."""

    def __init__(self, worker: Worker, device: torch.device) -> None:
        self._worker, self._device = worker, device

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        owners = balance([visit.size for visit in visits], dist.get_world_size())
        shares: dict[int, list[Visit]] = {0: []}
        for visit, owner in zip(visits, owners, strict=True):
            shares.setdefault(owner, []).append(visit)
        own = self._worker.deliver(call, shares.pop(0))
        for rank, share in shares.items():
            _send_orders(call, share, rank)
        ready: deque[Message] = deque()
        for owner in owners:
            # Stay one visit ahead, so as not to sit idle while another rank finishes.
            if not ready and (reply := next(own, None)):
                ready.append(reply)
            yield ready.popleft() if owner == 0 else _receive(owner, self._device)


def serve(worker: Worker, device: torch.device) -> None:
    """Answer the server's calls until it says that the run is over."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle.
    try:
        while orders := _receive(0, device).scalars:
            messages = [_receive(0, device) for _ in range(orders["messages"])]
            pending: deque[list[dist.Work]] = deque()
            for recipient, index in orders["visits"]:
                reply = worker.answer(Call(*orders["call"]), recipient, messages[index])
                pending.append(_send(reply, 0))
                if len(pending) > HEAD_START:
                    _wait(pending.popleft())
            _wait([work for works in pending for work in works])
    except RuntimeError:
        os._exit(0)  # The server is gone, and has told the user why. Tasks' errors never get here.
    signal.signal(signal.SIGINT, handler)


def dismiss() -> None:
    """Let the other ranks return from `serve`."""
    for rank in range(1, dist.get_world_size()):
        _wait(_send(Message(), rank))


def balance(sizes: Sequence[int], workers: int) -> list[int]:
    """Give each job in turn to the worker with the least work so far."""
    loads, owners = [(0, worker) for worker in range(workers)], []
    for size in sizes:
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + size, worker))
        owners.append(worker)
    return owners


def _send_orders(call: Call, visits: Sequence[Visit], rank: int) -> None:
    """A message that several clients share travels once."""
    messages = {id(visit.message): visit.message for visit in visits}
    position = {key: index for index, key in enumerate(messages)}
    listed = [[visit.recipient, position[id(visit.message)]] for visit in visits]
    orders = Message(scalars={"call": astuple(call), "visits": listed, "messages": len(messages)})
    for message in (orders, *messages.values()):
        _wait(_send(message, rank))


def _send(message: Message, rank: int) -> list[dist.Work]:
    header, body = pack(message)
    sizes = torch.tensor([len(header), len(body)])
    parts = sizes, torch.frombuffer(bytearray(header), dtype=torch.uint8), body
    return [work for part in parts if len(part) and (work := dist.isend(part, rank))]


def _receive(rank: int, device: torch.device) -> Message:
    sizes = torch.empty(2, dtype=torch.int64)
    dist.recv(sizes, rank)
    header, body = (torch.empty(size, dtype=torch.uint8) for size in sizes.tolist())
    for part in (header, body):
        if len(part):
            dist.recv(part, rank)
    return unpack(header.numpy().tobytes(), body.to(device))


def _wait(works: Sequence[dist.Work]) -> None:
    for work in works:
        work.wait()
