"""Tasks that a cohort runs side by side. Each member still gives a reply of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import singledispatch

from fedbeat.data.description import Description
from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import MEMBERS, METRICS, Call


@dataclass(frozen=True)
class Stacking:
    """What stands in for some of a stage's tasks.

    Args:
        tasks: By name. Each gives a stack: tensors with the members along their first axis, and
            scalars as lists. A member's part must not depend on who else is in the cohort.
        size: How many clients to take at once.
    """

    tasks: Mapping[str, Callable[[Cohort, Message], Message]]
    size: int

    def covers(self, call: Call) -> bool:
        return call.task in self.tasks and call.before in ("", *self.tasks)

    def stack(self, call: Call, cohort: Cohort, message: Message) -> Message:
        """With each member's scalars in the list `MEMBERS`."""
        first = self.tasks[call.before](cohort, message).scalars if call.before else {}
        stack = self.tasks[call.task](cohort, message)
        lists = {**first, **stack.scalars}
        members = [dict(zip(lists, own, strict=True)) for own in zip(*lists.values(), strict=True)]
        return Message(stack.tensors, {MEMBERS: members})


@singledispatch
def stacking_of(stage: object, description: Description) -> Stacking | None:
    """A kind of stage that can stack its clients registers itself here."""
    return None


def with_metrics(stack: Message, cohort: Cohort) -> Message:
    pairs = zip(stack.scalars[MEMBERS], cohort.members, strict=True)
    return Message(stack.tensors, {MEMBERS: [{**own, METRICS: c.leave()} for own, c in pairs]})


def unstacked(stack: Message, count: int) -> list[Message]:
    """The members' replies. Their tensors are views."""
    if MEMBERS not in stack.scalars:  # They have failed together.
        return [stack] * count
    parts = {name: each.unbind() for name, each in stack.tensors.items()}
    replies = [
        Message({name: each[at] for name, each in parts.items()}, scalars)
        for at, scalars in enumerate(stack.scalars[MEMBERS])
    ]
    if stack.is_finite:  # That spares each its own check, since their scalars are only counts.
        for reply in replies:
            vars(reply)["is_finite"] = True
    return replies
