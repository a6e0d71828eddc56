"""Vectorised tasks: a batch of clients runs side by side, and each client gives its own reply.

The replies travel as one stacked message, whose tensors have the clients along their first axis.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import singledispatch

from fedbeat.data.description import Description
from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import MEMBERS, METRICS, Call


@dataclass(frozen=True)
class VectorizedTasks:
    """Vectorised versions of some of a stage's tasks.

    Args:
        tasks: By the name of the task that each replaces. Each returns tensors of shape
            [clients, ...], and scalars as lists with an entry for each client. A client's part must
            not depend on the other clients of the batch.
        size: How many clients to run at once.
    """

    tasks: Mapping[str, Callable[[ClientBatch, Message], Message]]
    size: int

    def covers(self, call: Call) -> bool:
        """Return whether every task of the call has a vectorised version."""
        return call.task in self.tasks and call.before in ("", *self.tasks)

    def run(self, call: Call, batch: ClientBatch, message: Message) -> Message:
        """Return the stacked reply, with a dict of scalars for each client under `MEMBERS`."""
        earlier_scalars = self.tasks[call.before](batch, message).scalars if call.before else {}
        reply = self.tasks[call.task](batch, message)
        columns = {**earlier_scalars, **reply.scalars}
        rows = zip(*columns.values(), strict=True)
        members = [dict(zip(columns, row, strict=True)) for row in rows]
        return Message(reply.tensors, {MEMBERS: members})


@singledispatch
def vectorized_tasks(stage: object, description: Description) -> VectorizedTasks | None:
    """Return the stage's vectorised tasks, or None. A class of stage that has some registers."""
    return None


def attach_metrics(stacked: Message, batch: ClientBatch) -> Message:
    """End each client's visit, and add the metrics that it reported to its scalars."""
    pairs = zip(stacked.scalars[MEMBERS], batch.members, strict=True)
    members = [{**scalars, METRICS: client.end_visit()} for scalars, client in pairs]
    return Message(stacked.tensors, {MEMBERS: members})


def unstack_replies(stacked: Message, count: int) -> list[Message]:
    """Return the replies of the `count` clients in a stacked one. Their tensors are views."""
    if MEMBERS not in stacked.scalars:  # The whole batch has failed, with one error.
        return [stacked] * count
    slices = {name: tensor.unbind() for name, tensor in stacked.tensors.items()}
    replies = [
        Message({name: parts[index] for name, parts in slices.items()}, scalars)
        for index, scalars in enumerate(stacked.scalars[MEMBERS])
    ]
    # One check of the whole spares each reply its own, since the replies' scalars are only counts.
    if stacked.is_finite:
        for reply in replies:
            vars(reply)["is_finite"] = True
    return replies
