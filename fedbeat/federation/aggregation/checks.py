"""What is wrong with a single reply, as the rest of a sentence about its client."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import torch

from fedbeat.federation.aggregation.some_rows import as_if_whole
from fedbeat.federation.message import ROWS, Message, Tensors
from fedbeat.federation.protocol import FAILURE, REFUSAL


@dataclass(frozen=True)
class Expected:
    """What a reply must have.

    Args:
        like: Tensors with its names, shapes and types. None takes any.
        numbers: The names of scalars that must be numbers.
    """

    like: Tensors | None
    numbers: Sequence[str]

    def fault(self, reply: Message, size: int, held_out: int) -> str | None:
        """`size` is the client's number of samples, and `held_out` that of all clients together."""
        scalars = reply.scalars
        if FAILURE in scalars:
            return f"raised an error.\n{scalars[FAILURE].rstrip()}"
        if REFUSAL in scalars:
            return scalars[REFUSAL]
        if wrong := self._misfits(reply.tensors):
            return f"sent tensors of the wrong name, shape or type, such as {min(wrong)}."
        if missing := [name for name in self.numbers if not isinstance(scalars.get(name), Real)]:
            return f"sent no number for {', '.join(missing)}."
        if not reply.is_finite:
            return "sent values that are not finite. Its training diverged: try a lower lr."
        if "held_out" in self.numbers and not 0 <= scalars["held_out"] <= held_out:
            return f"claims {scalars['held_out']} held-out samples."
        if "worth" in self.numbers and not 0 <= scalars["worth"] <= 1:
            return f"claims a worth of {scalars['worth']}, which is not from 0 to 1."
        count = scalars.get("count", 0)
        if not (isinstance(count, int | float) and 0 <= count <= size):
            return f"claims {count} samples, but has {size}."
        return None

    def _misfits(self, tensors: Tensors) -> list[str]:
        if self.like is None or _layout(tensors) == self._layout:
            return []
        own = _layout(as_if_whole(tensors, self.like))
        return [name for name, _ in own.items() ^ self._layout.items()]

    @cached_property
    def _layout(self) -> dict[str, tuple[torch.Size, torch.dtype]]:
        return _layout(self.like or {})

    def share(self, reply: Message) -> float:
        """How much a sound reply weighs in a mean."""
        worth = reply.scalars["worth"] if "worth" in self.numbers else 1
        return reply.scalars.get("count", 1) * worth


def plausible(tensors: Tensors, like: Tensors, size: int) -> Tensors:
    """Those that `like` names, on the CPU. No client's `counts` weigh more than its samples."""
    own = {name: each.cpu() for name, each in tensors.items() if name.removesuffix(ROWS) in like}
    if "counts" in own:
        counts = own["counts"].clamp(min=0)
        whole = counts.sum(dtype=torch.float32)
        own["counts"] = (counts * (size / whole)).to(counts.dtype) if whole > size else counts
    return own


def _layout(tensors: Tensors) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}
