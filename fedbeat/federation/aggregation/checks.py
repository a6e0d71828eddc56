"""Checking a client's reply before it enters a total."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import torch

from fedbeat.federation.aggregation.sparse_rows import substitute_dense
from fedbeat.federation.message import ROWS, Message, Tensors
from fedbeat.federation.protocol import FAILURE, REFUSAL

Layout = dict[str, tuple[torch.Size, torch.dtype]]


@dataclass(frozen=True)
class ReplySpec:
    """What each reply of an exchange must hold.

    Args:
        like: Tensors with the names, shapes and dtypes of a reply's. None accepts any tensors.
        numbers: The names of the scalars that must be numbers.
    """

    like: Tensors | None
    numbers: Sequence[str]

    def find_fault(self, reply: Message, num_samples: int, held_out: int) -> str | None:
        """Return what is wrong with a reply, as the rest of a sentence about its client, or None.

        Args:
            num_samples: The client's number of training samples.
            held_out: The number of held-out samples of all clients together.
        """
        scalars = reply.scalars
        if FAILURE in scalars:
            return f"raised an error.\n{scalars[FAILURE].rstrip()}"
        if REFUSAL in scalars:
            return scalars[REFUSAL]
        if mismatched := self._find_mismatches(reply.tensors):
            return f"sent tensors of the wrong name, shape or type, such as {min(mismatched)}."
        if missing := [name for name in self.numbers if not isinstance(scalars.get(name), Real)]:
            return f"sent no number for {', '.join(missing)}."
        if not reply.is_finite:
            return "sent values that are not finite. Its training diverged: try a lower lr."
        if "held_out" in self.numbers and not 0 <= scalars["held_out"] <= held_out:
            return f"claims {scalars['held_out']} held-out samples."
        if "worth" in self.numbers and not 0 <= scalars["worth"] <= 1:
            return f"claims a worth of {scalars['worth']}, which is not from 0 to 1."
        count = scalars.get("count", 0)
        if not (isinstance(count, int | float) and 0 <= count <= num_samples):
            return f"claims {count} samples, but has {num_samples}."
        return None

    def averaging_weight(self, reply: Message) -> float:
        """Return how much a valid reply weighs in a mean."""
        worth = reply.scalars["worth"] if "worth" in self.numbers else 1
        return reply.scalars.get("count", 1) * worth

    def _find_mismatches(self, tensors: Tensors) -> list[str]:
        """Return the names of the tensors that are missing, extra, or of another shape or dtype."""
        if self.like is None or _layout_of(tensors) == self._layout:
            return []
        dense_layout = _layout_of(substitute_dense(tensors, self.like))
        return [name for name, _ in dense_layout.items() ^ self._layout.items()]

    @cached_property
    def _layout(self) -> Layout:
        return _layout_of(self.like or {})


def select_summed_tensors(tensors: Tensors, like: Tensors, num_samples: int) -> Tensors:
    """Return the tensors that `like` names, on the CPU.

    A tensor `counts` is scaled down so that it adds up to at most the client's `num_samples`.
    """
    selected = {
        name: tensor.cpu() for name, tensor in tensors.items() if name.removesuffix(ROWS) in like
    }
    if "counts" in selected:
        counts = selected["counts"].clamp(min=0)
        total = counts.sum(dtype=torch.float32)
        if total > num_samples:
            counts = (counts * (num_samples / total)).to(counts.dtype)
        selected["counts"] = counts
    return selected


def _layout_of(tensors: Tensors) -> Layout:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
