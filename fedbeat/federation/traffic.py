"""Counting the bytes of a round, as they would travel between real sites."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbeat.federation.aggregation.sparse_rows import row_indices, unbatched_nbytes
from fedbeat.federation.message import Message, without_group
from fedbeat.federation.protocol import MEMBER_ROW_COUNT, MEMBERS

INTEGER_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class PartlyHeldMessage(Message):
    """A message of which only `sent_bytes` travel, since the client holds some of its weights."""

    sent_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.sent_bytes


class Traffic:
    """The bytes that went down to the clients and up to the server.

    A weight that a client holds does not count, by the rule of `WeightCache`.

    Args:
        memory: By a weight's name, its last checksum and a flag for each client that holds that
            value. It is checkpointed, and passes from stage to stage.
    """

    def __init__(self, memory: dict[str, Any], clients: Sequence[str]) -> None:
        self.down = self.up = 0
        self._memory = memory
        self._positions = {name: position for position, name in enumerate(clients)}
        # Many clients get the same message, so its tensors are looked up only once.
        self._last_sent = Message()
        self._cacheable: list[tuple[np.ndarray, int, bool]] = []
        # By batch of clients, the rows that its members' last row-sparse replies had in all.
        self._rows_in_use: dict[tuple[str, ...], int] = {}

    def add(self, client: str, sent: Message, reply: Message) -> Message:
        """Count one client's visit, and return the message as it travelled."""
        if held_bytes := self._register_holder(client, sent):
            sent = PartlyHeldMessage(sent.tensors, sent.scalars, sent.nbytes - held_bytes)
        self.down += sent.nbytes
        self.up += reply.nbytes
        return sent

    def add_batch(self, clients: Sequence[str], sent: Message, total: Message) -> None:
        """Count a batch of clients that sent one sum, as if each client had sent its own reply."""
        count = len(clients)
        num_rows = total.scalars.get(MEMBER_ROW_COUNT, 0)
        # The message was cut to the rows of an earlier reply. This reply may have none.
        self.down += unbatched_nbytes(sent, count, self._rows_in_use.get(tuple(clients), 0))
        if row_indices(total.tensors):
            self._rows_in_use[tuple(clients)] = num_rows
        self.down -= sum(self._register_holder(client, sent) for client in clients)
        self.up += unbatched_nbytes(Message(total.tensors), count, num_rows)
        self.up -= count * Message().nbytes
        # The clients' scalars come as a JSON list, which adds two characters for each entry.
        self.up += len(json.dumps(total.scalars.get(MEMBERS, ()))) - 2 * count

    def _register_holder(self, client: str, sent: Message) -> int:
        """Note that the client now holds the message's weights. Return the bytes that it had."""
        if sent is not self._last_sent:
            self._last_sent = sent
            self._cacheable = self._look_up(sent) if sent.may_be_cached else []
        position, held_bytes = self._positions[client], 0
        for is_held, size, is_kept in self._cacheable:
            if is_held[position]:
                held_bytes += size
            elif is_kept:
                is_held[position] = True
        return held_bytes

    def _look_up(self, sent: Message) -> list[tuple[np.ndarray, int, bool]]:
        """For each tensor that clients may hold, return their flags, its size, and if it is kept.

        The flags are views of the memory's.
        """
        weights, num_clients = sent.weights, len(self._positions)
        known = weights.keys() | self._memory.keys()
        tensors = weights | {
            name: tensor for name, tensor in sent.tensors.items() if without_group(name) in known
        }
        cacheable = []
        for name, checksum in zip(tensors, _checksums(list(tensors.values())), strict=True):
            last_checksum, is_held = self._memory.get(without_group(name), (None, ()))
            if last_checksum != checksum or len(is_held) != num_clients:
                if name not in weights:
                    continue
                is_held = torch.zeros(num_clients, dtype=torch.bool, device="cpu")
            is_held = is_held.cpu()  # A checkpoint is loaded onto the run's device.
            self._memory[without_group(name)] = checksum, is_held
            cacheable.append((is_held.numpy(), tensors[name].nbytes, name in weights))
        return cacheable


def _checksums(tensors: Sequence[Tensor]) -> list[str]:
    """Return a cheap checksum of each tensor, which is good enough for counting bytes and no more.

    It sums bit patterns, since training under a softmax keeps the sum of a last layer's values.
    """
    sums = []
    for tensor in tensors:
        integer = INTEGER_BY_SIZE[tensor.itemsize]
        sums.append(tensor.view(integer).sum(dtype=integer).long())
    if len({total.device for total in sums}) > 1:
        sums = [total.cpu() for total in sums]
    totals = torch.stack(sums).tolist() if sums else []  # One synchronisation on a GPU.
    return [f"{tensor.nbytes} {total}" for tensor, total in zip(tensors, totals, strict=True)]
