"""Counting the bytes of a round, as they would travel between real sites."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fedbeat.federation.aggregation.sparse_rows import row_indices, unbatched_nbytes
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import MEMBER_ROW_COUNT, MEMBERS


class CachedWeightsMessage(Message):
    """A message whose weights do not travel, since the client has kept them from the last one."""

    @cached_property
    def nbytes(self) -> int:
        return Message(self.tensors, self.scalars).nbytes - self.weight_bytes


class Traffic:
    """The bytes that went down to the clients and up to the server.

    Args:
        memory: Which clients hold the latest weights. It lasts for a stage, and is checkpointed.
    """

    def __init__(self, memory: dict[str, Any]) -> None:
        self.down = self.up = 0
        self._memory = memory
        self._holders = set(memory.get("holders", ()))
        # Many clients get the same message, so its form without weights is sized only once.
        self._last_sent, self._last_cached = Message(), CachedWeightsMessage()
        # By batch of clients, the rows that its members' last row-sparse replies had in all.
        self._rows_in_use: dict[tuple[str, ...], int] = {}

    def add(self, client: str, sent: Message, reply: Message) -> Message:
        """Count one client's visit, and return the message as it travelled."""
        if self._register_holders([client], sent):
            if self._last_sent is not sent:
                self._last_sent = sent
                self._last_cached = CachedWeightsMessage(sent.tensors, sent.scalars)
            sent = self._last_cached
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
        self.down -= self._register_holders(clients, sent) * sent.weight_bytes
        self.up += unbatched_nbytes(Message(total.tensors), count, num_rows)
        self.up -= count * Message().nbytes
        # The clients' scalars come as a JSON list, which adds two characters for each entry.
        self.up += len(json.dumps(total.scalars.get(MEMBERS, ()))) - 2 * count

    def _register_holders(self, clients: Sequence[str], sent: Message) -> int:
        """Note that the clients now hold the message's weights. Return how many already did."""
        if not sent.weight_bytes:
            return 0
        if self._memory.get("mark") != sent.weights_checksum:
            self._memory.update(mark=sent.weights_checksum, holders=[])
            self._holders = set()
        new_holders = [name for name in clients if name not in self._holders]
        self._memory["holders"] += new_holders
        self._holders.update(new_holders)
        return len(clients) - len(new_holders)
