"""What a user subclasses to change how updates are aggregated."""

from typing import Any

from torch import Tensor

from fedbeat.settings import Choice


class Step(Choice):
    """Acts on the weights' changes, in every averaging stage. Subclass it as a dataclass.

    A change is one vector, [P]: trained minus sent, over all weights in order. Batch norm's running
    statistics, integer tensors and personal weights are not in it. Frozen weights are zeros in it
    on the server, and are left out on a client.

    Override any of the three hooks. `memory` starts empty in each stage. Tensors and plain values
    put into it are checkpointed, apart from the stage's own state.
    """

    def on_client(self, change: Tensor, memory: dict[str, Any]) -> Tensor:
        """Return what a client sends in place of its change. The memory is that client's."""
        return change

    def merge(self, changes: Tensor, shares: Tensor) -> Tensor:
        """Return one change from K clients' changes, [K, P], and shares, [K], which sum to one.

        Overriding this makes the server hold all of a round's replies.
        """
        return shares @ changes

    def on_server(self, change: Tensor, memory: dict[str, Any]) -> Tensor:
        """Return what is added to the weights in place of the merged change."""
        return change


def overrides(step: Step, hook: str) -> bool:
    """Return whether the step's class has its own version of the hook."""
    return getattr(type(step), hook) is not getattr(Step, hook)
