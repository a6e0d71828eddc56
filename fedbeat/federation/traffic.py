"""The bytes of a round, as they would travel between real sites."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fedbeat.federation.aggregation.some_rows import nbytes_apart
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import MEMBERS, ROWS_APART


class Held(Message):
    """A message whose weights do not travel, since its client has them from the one before."""

    @cached_property
    def nbytes(self) -> int:
        return Message(self.tensors, self.scalars).nbytes - self.weight_bytes


class Traffic:
    """Counts them each way.

    Args:
        memory: Who holds which weights. It lasts for a stage, and is checkpointed.
    """

    def __init__(self, memory: dict[str, Any]) -> None:
        self.down = self.up = 0
        self._memory, self._holders = memory, set(memory.get("holders", ()))
        self._held = Message(), Held()

    def add(self, client: str, sent: Message, reply: Message) -> Message:
        """Returns the message as it travelled."""
        if self._count_holders([client], sent):
            if self._held[0] is not sent:
                self._held = sent, Held(sent.tensors, sent.scalars)
            sent = self._held[1]
        self.down += sent.nbytes
        self.up += reply.nbytes
        return sent

    def add_apart(self, clients: Sequence[str], sent: Message, total: Message) -> None:
        """For a cohort that sent the sum of its replies, as if each member had sent its own."""
        rows, count = total.scalars.get(ROWS_APART, 0), len(clients)
        self.down += nbytes_apart(sent, count, rows)
        self.down -= self._count_holders(clients, sent) * sent.weight_bytes
        self.up += nbytes_apart(Message(total.tensors), count, rows) - count * Message().nbytes
        # A list takes two characters of its own for each entry.
        self.up += len(json.dumps(total.scalars.get(MEMBERS, ()))) - 2 * count

    def _count_holders(self, clients: Sequence[str], sent: Message) -> int:
        if not sent.weight_bytes:
            return 0
        if self._memory.get("mark") != sent.mark:
            self._memory.update(mark=sent.mark, holders=[])
            self._holders = set()
        new = [name for name in clients if name not in self._holders]
        self._memory["holders"] += new
        self._holders.update(new)
        return len(clients) - len(new)
