"""Fitting the user's choice of network to the data, and making its first weights."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint, instantiate
from fedbeat.data.description import Description
from fedbeat.errors import UserError, require
from fedbeat.federation.client.hooks import check_before_training, user_hooks
from fedbeat.federation.plan import Plan
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.modules.supervised import Supervised
from fedbeat.networks.images import SmallCNN
from fedbeat.networks.mlp import MLP
from fedbeat.networks.pretrained import FineTuned
from fedbeat.networks.texts import TextBag
from fedbeat.seeding import seeded
from fedbeat.settings import plain

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

DEFAULT_NETWORKS = {"image": SmallCNN, "vector": MLP, "text": TextBag}


def network_for(
    description: Description,
    network: Blueprint | None = None,
    outputs: int | None = None,
    *,
    own_loss: bool = False,
) -> Blueprint:
    """Fill in `input_shape`, `num_classes` and `vocabulary_size`, and try the network once.

    Args:
        description: The data that it must suit.
        network: The user's choice. By default one is picked by the kind of input.
        outputs: The number of outputs, if it is not the target's `width`.
        own_loss: Accept a LightningModule that brings its `training_step`. Pass it only if a plain
            `supervised_module` alone trains the network, since that gives way to such a step.
    """
    outputs = outputs or description.target.width
    data_arguments: dict[str, Any] = {
        "input_shape": list(description.shape),
        "num_classes": outputs,
    }
    if description.tokenizer is not None:
        data_arguments["vocabulary_size"] = description.tokenizer.size
    default: type = DEFAULT_NETWORKS[description.kind]
    if (encoder := description.encoder) and not encoder.digest:
        data_arguments["pretrained"] = encoder.arguments
        default = FineTuned
    network = (network or Blueprint(default)).with_arguments(**data_arguments)
    name = network.target.__name__
    is_text = description.kind == "text"
    x = torch.ones(2, 3, dtype=torch.long) if is_text else torch.zeros(2, *description.shape)
    try:
        built = build_seeded(lambda: instantiate(network, nn.Module), description)
        _check_hooks(type(built), description, own_loss)
        with torch.no_grad():
            shape = built.eval()(x).shape
    except UserError:
        raise
    except Exception as error:  # A user's network may fail in any way.
        raise UserError(
            f"The network {name} does not run on {description.kind}s of shape "
            f"{list(description.shape)}: {error}"
        ) from error
    require(
        shape == (2, outputs),
        f"The network {name} gives {list(shape[1:])} scores a sample, but the labels need "
        f"{outputs}. Let it take `num_classes`, and leave that to be filled in.",
    )
    return network


def supervised_module(description: Description, network: Blueprint, **options: Any) -> Blueprint:
    """Return the module that trains a network on the labels as they are, with these options."""
    if description.predicts_classes:
        return Blueprint(NoisyClassifier, network=network, **options)
    return Blueprint(Supervised, network=network, outcome=description.outcome, **options)


def _check_hooks(network_class: type, description: Description, own_loss: bool) -> None:
    """Refuse a network that is a LightningModule, if its hooks would go uncalled."""
    if not (hooks := user_hooks(network_class)):
        return
    found = f"The network {network_class.__name__} defines {', '.join(sorted(hooks))}"
    remedy = "name a plain nn.Module with the same layers in its place"
    require("training_step" in hooks, f"{found}, but no training_step. Add one, or {remedy}.")
    require(
        own_loss,
        f"{found}, but this method trains by a loss of its own. To train by the network's loss, "
        f"use --method FedAvg, with it as --network and no other method's options. Or {remedy}.",
    )
    check_before_training(network_class, description)
    if "configure_optimizers" in hooks:
        log.info("%s.configure_optimizers replaces the plan's optimiser.", network_class.__name__)


def build_seeded(build: Callable[[], M], description: Description, *keys: str | int) -> M:
    """Build a module with weights that depend only on the seed's `keys` and on any word vectors."""
    with seeded("initial weights", *keys):
        module = build()
    for part in module.modules():
        if description.tokenizer and callable(hook := getattr(part, "use_vocabulary", None)):
            hook(description.tokenizer.word_id, description.tokenizer.text.glove)
    return module


def module_checkpoint(
    module: Blueprint, weights: Mapping[str, Tensor], plan: Plan | None = None
) -> dict[str, Any]:
    """Return what the module's `load_from_checkpoint` needs, and `Predictor` too.

    Args:
        plan: The plan that trained the module, whose optimiser the loaded module then has.
    """
    arguments = dict(module.init_args)
    if plan is not None:
        arguments["optimizer"] = optimizer = plan.optimizer_blueprint()
        if "fused" not in plan.optimizer_args:  # A stock Trainer cannot always clip when fused.
            optimizer.init_args.pop("fused", None)
    checkpoint = {"state_dict": weights, "hyper_parameters": plain(arguments)}
    if "on_save_checkpoint" not in user_hooks(module.target):
        return checkpoint
    # `on_load_checkpoint` will look for its entries. Clients keep theirs, so these are the first.
    built = module(**arguments)
    built.load_state_dict(weights)
    added = {"state_dict": built.state_dict(), "epoch": 0, "global_step": 0}
    built.on_save_checkpoint(added)
    return added | checkpoint
