"""The network that serves one client: the joint one, or what `adapt` has kept for it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.inference.trained import Trained
from fedbeat.results.run import Run, client_folder, read_stamped


class Stacked(nn.Module):
    """The joint and a client's own network. `weights` holds a factor for each, and then a bias."""

    weights: Tensor

    def __init__(self, joint: nn.Module, alone: nn.Module, weights: list[float]) -> None:
        super().__init__()
        self.joint, self.alone = joint, alone
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, x: Tensor) -> Tensor:
        classes = len(self.weights) - 2
        return stacked(self.weights, self.joint(x)[:, :classes], self.alone(x)[:, :classes])


def stacked(weights: Tensor, joint: Tensor, alone: Tensor) -> Tensor:
    return weights[0] * joint + weights[1] * alone + weights[2:]


def adapted_folder(run: Run, client: str) -> Path:
    """It holds `choice.json`, and under `alone` the run of that client by itself."""
    return client_folder(run.path / "adapted", client)


def choice_of(run: Run, client: str) -> dict[str, Any]:
    path = adapted_folder(run, client) / "choice.json"
    return read_stamped(path, json.loads) if path.exists() else {"kept": "joint"}


def serving(trained: Trained, client: str | None) -> nn.Module:
    joint = trained.network(client)
    if client is None or (choice := choice_of(trained.run, client))["kept"] == "joint":
        return joint
    alone = Trained.of(adapted_folder(trained.run, client) / "alone").network()
    return alone if choice["kept"] == "alone" else Stacked(joint, alone, choice["weights"]).eval()
