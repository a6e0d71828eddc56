"""Several fits in the same exchanges: each message and each reply has a group for every fit."""

from collections.abc import Callable, Mapping
from itertools import count, islice
from typing import Any

from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.learners.learner import Fitter


def fit_together(
    server: Server,
    task: Task,
    fitters: Mapping[str, Fitter[Any]],
    states: Mapping[str, Any],
    max_exchanges: int | None = None,
    **scalars: Any,
) -> dict[str, Any]:
    """Advance all fits until they are finished, or for so many exchanges, and return their states.

    Args:
        task: Answers each fit's question through `answer_each`.
        fitters: By name, like `states`.
        scalars: Sent along with every message.
    """
    states = dict(states)
    for exchange in islice(count(), max_exchanges):
        queries = {name: fitters[name].query(states[name], exchange == 0) for name in fitters}
        asked = {name: query for name, query in queries.items() if query is not None}
        if not asked:
            break
        message = bundle({name: query.message for name, query in asked.items()}, **scalars)
        like = Message.of_groups(**{name: query.like for name, query in asked.items()}).tensors
        totals = server.aggregate(task, message, like=like)
        states |= {name: fitters[name].update(states[name], totals.group(name)) for name in asked}
    return states


def answer_each(message: Message, statistics: Callable[[str, Message], Tensors]) -> Message:
    """Return a client's reply to `fit_together`, from its sums for each fit's name and question."""
    return Message.of_groups(
        **{name: statistics(name, part) for name, part in unbundle(message).items()}
    )


def bundle(parts: Mapping[str, Message], **scalars: Any) -> Message:
    """Return one message that holds several by name, and further scalars."""
    tensors = Message.of_groups(**{name: part.tensors for name, part in parts.items()}).tensors
    return Message(
        tensors, {"parts": {name: part.scalars for name, part in parts.items()}, **scalars}
    )


def unbundle(message: Message) -> dict[str, Message]:
    """Return the messages that `bundle` was given, on the CPU."""
    on_cpu = Message({name: tensor.cpu() for name, tensor in message.tensors.items()})
    return {
        name: Message(on_cpu.group(name), scalars)
        for name, scalars in message.scalars["parts"].items()
    }
