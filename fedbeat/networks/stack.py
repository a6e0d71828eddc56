"""Several networks whose logits are weighed and added."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import instantiate


class Stack(nn.Module):
    """The network that `Auto` hands over.

    Args:
        members: Each learner's network, as `{class_path, init_args}`.
        num_classes: It is taken from the data.
        has_transition: Whether the probabilities then go through a C×C table, `transition`.
        error_model: A network for the size of the error, whose outputs are appended to the others.
    """

    transition: Tensor | None

    def __init__(
        self,
        members: Sequence[Mapping[str, Any]],
        num_classes: int,
        has_transition: bool = False,
        error_model: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(instantiate(member, nn.Module) for member in members)
        self.weights = nn.Parameter(torch.full((len(members),), 1 / len(members)))
        self.bias = nn.Parameter(torch.zeros(num_classes))
        self.error_model = instantiate(error_model, nn.Module) if error_model else None
        self.register_buffer("transition", torch.eye(num_classes) if has_transition else None)

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.weights, self.members, strict=True)
        logits = sum((weight * member(x) for weight, member in pairs), self.bias)
        if self.error_model is not None:
            return torch.cat([logits, self.error_model(x)], 1)
        if self.transition is None:
            return logits
        return (logits.softmax(1) @ self.transition).clamp(min=1e-30).log()
