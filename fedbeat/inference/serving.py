"""Selecting the model that serves a client: the joint one, or the one that `adapt` kept."""

import logging

from torch import nn

from fedbeat.errors import require
from fedbeat.inference.adapting.adapted_network import AdaptedNetwork
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.listing import format_list
from fedbeat.runs.choices import PENDING, adapted_folder, choice_of, choices_of
from fedbeat.targets.kinds import target_from_plain
from fedbeat.targets.target import Target

log = logging.getLogger(__name__)


def load_serving_network(model: TrainedModel, client: str | None) -> nn.Module:
    """Return the network for a client. If `client` is None, return the joint network."""
    joint = model.network(client)
    choice = None if client is None else choice_of(model.run, client)
    if client is None or choice is None or choice["kept"] == "joint":
        return joint
    require(
        choice["kept"] != PENDING,
        f"Client {client} was adapted in an earlier run, but not yet in this one. Run `fedbeat "
        f"adapt {model.run.path}`, or leave out --client to get the joint model.",
    )
    alone = _local_model(model, client).network()
    if choice["kept"] == "alone":
        return alone
    return AdaptedNetwork(joint, alone, choice["weights"]).eval()


def load_serving_target(model: TrainedModel, client: str | None) -> Target:
    """Return the target that is calibrated for the network of `load_serving_network`."""
    choice = None if client is None else choice_of(model.run, client)
    if client is None or choice is None or choice["kept"] in ("joint", PENDING):
        return model.target_for(model.owner(client) if model.is_personal else client)
    if choice["kept"] == "alone":
        return _local_model(model, client).target_for(client)
    return target_from_plain(choice["target"]) if choice.get("target") else model.target


def _local_model(model: TrainedModel, client: str) -> TrainedModel:
    return TrainedModel.of(adapted_folder(model.run, client) / "alone")


def announce_model(model: TrainedModel, client: str | None) -> None:
    """Say which model serves a client, and warn if the user may expect another model."""
    if model.is_personal:
        return
    if client is None:
        choices = choices_of(model.run)
        adapted = [name for name, choice in choices.items() if choice["kept"] != "joint"]
        if adapted:
            log.warning(
                "This is the joint model. For the one that `adapt` has kept for %s, give --client.",
                format_list(adapted),
            )
    elif choice := choice_of(model.run, client):
        log.info("Client %s gets the model that `adapt` has kept: %s.", client, choice["kept"])
    else:
        log.warning("Client %s gets the joint model: `adapt` has not run for it here.", client)
