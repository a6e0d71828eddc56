"""Fitting the user's choice of network to the data, and making its first weights."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint, instantiate
from fedbeat.data.description import Description
from fedbeat.errors import UserError, require
from fedbeat.networks.images import SmallCNN
from fedbeat.networks.mlp import MLP
from fedbeat.networks.pretrained import FineTuned
from fedbeat.networks.texts import TextBag
from fedbeat.seeding import seeded
from fedbeat.settings import plain

M = TypeVar("M", bound=nn.Module)

DEFAULT_NETWORKS = {"image": SmallCNN, "vector": MLP, "text": TextBag}


def network_for(
    description: Description, network: Blueprint | None = None, outputs: int | None = None
) -> Blueprint:
    """Fill in `input_shape`, `num_classes` and `vocabulary_size`, and try the network once.

    Args:
        description: The data that it must suit.
        network: The user's choice. By default one is picked by the kind of input.
        outputs: The number of logits, if it is not the number of classes.
    """
    outputs = outputs or description.num_classes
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
        with torch.no_grad():
            shape = (
                build_seeded(lambda: instantiate(network, nn.Module), description).eval()(x).shape
            )
    except UserError:
        raise
    except Exception as error:  # A user's network may fail in any way.
        raise UserError(
            f"The network {name} does not run on {description.kind}s of shape "
            f"{list(description.shape)}: {error}"
        ) from error
    require(
        shape == (2, outputs),
        f"The network {name} gives {list(shape[1:])} scores a sample, but there are {outputs} "
        "classes. Let it take `num_classes`, and leave that to be filled in.",
    )
    return network


def build_seeded(build: Callable[[], M], description: Description, *keys: str | int) -> M:
    """Build a module with weights that depend only on the seed's `keys` and on any word vectors."""
    with seeded("initial weights", *keys):
        module = build()
    for part in module.modules():
        if description.tokenizer and callable(hook := getattr(part, "use_vocabulary", None)):
            hook(description.tokenizer.word_id, description.tokenizer.text.glove)
    return module


def module_checkpoint(module: Blueprint, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return what the module's `load_from_checkpoint` needs, and `Predictor` too."""
    return {"state_dict": weights, "hyper_parameters": plain(module.init_args)}
