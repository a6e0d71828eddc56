"""The network that serves one client: the joint one, or what `adapt` has kept for it."""

import logging

import torch
from torch import Tensor, nn

from fedbeat.data.source import listed
from fedbeat.errors import require
from fedbeat.inference.trained import Trained
from fedbeat.runs.choices import PENDING, adapted_folder, choice_of, choices_of

log = logging.getLogger(__name__)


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


def serving(trained: Trained, client: str | None) -> nn.Module:
    """Return the network for a client, or with None the one that all share."""
    joint = trained.network(client)
    choice = None if client is None else choice_of(trained.run, client)
    if client is None or choice is None or choice["kept"] == "joint":
        return joint
    require(
        choice["kept"] != PENDING,
        f"Client {client} was adapted in an earlier run, but not yet in this one. Run `fedbeat "
        f"adapt {trained.run.path}`, or leave out --client to get the joint model.",
    )
    alone = Trained.of(adapted_folder(trained.run, client) / "alone").network()
    return alone if choice["kept"] == "alone" else Stacked(joint, alone, choice["weights"]).eval()


def announce_model(trained: Trained, client: str | None) -> None:
    """Say which model serves a client, and warn if the user may expect another."""
    if trained.is_personal:
        return
    if client is None:
        choices = choices_of(trained.run)
        adapted = [name for name, choice in choices.items() if choice["kept"] != "joint"]
        if adapted:
            log.warning(
                "This is the joint model. For the one that `adapt` has kept for %s, give --client.",
                listed(adapted, len(adapted)),
            )
    elif choice := choice_of(trained.run, client):
        log.info("Client %s gets the model that `adapt` has kept: %s.", client, choice["kept"])
    else:
        log.warning("Client %s gets the joint model: `adapt` has not run for it here.", client)
