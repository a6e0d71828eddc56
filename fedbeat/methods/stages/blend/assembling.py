"""The linear model, the trees and their weights, put together as one network."""

from typing import Any

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.message import Message, Tensors
from fedbeat.methods.stages.blend.regression import Regression
from fedbeat.methods.stages.blend.rows import FOLDS
from fedbeat.methods.stages.blend.terms import network_weights
from fedbeat.methods.stages.blend.trees import Forests
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.blend import Blend, as_logits
from fedbeat.networks.texts import TextLinear


def blended(
    described: Description, mixture: Tensors, linear: Regression | None, forests: Forests | None
) -> Message:
    shares = mixture["shares"].cpu()
    if linear:
        table = shares[0] * linear.table
    else:
        table = torch.zeros(1 + described.shape[0], described.num_classes)
    table[0] += mixture["bias"].cpu()
    return assembled(described, table, linear.terms if linear else {}, forests, shares[-1])


def assembled(
    described: Description,
    table: Tensor,
    terms: Tensors,
    forests: Forests | None = None,
    share: Tensor | float = 1.0,
) -> Message:
    """The weights of `module_of`, with the sizes to give it as scalars.

    `table` is the linear model, [1 + D, C], with the bias first, and `share` weighs the trees.
    """
    sizes = dict[str, Any](num_classes=described.num_classes)
    if terms and described.tokenizer:
        sizes |= {"vocabulary_size": described.tokenizer.size, "terms": len(table) - 1}
        return _message(network_weights(terms, table, described.tokenizer.size), sizes)
    sizes["input_shape"] = [len(table) - 1]
    weights = {"linear.weight": table[1:].T.contiguous(), "linear.bias": table[0].clone()}
    if forests:
        weights["linear.bias"] += share * as_logits(forests.binning["prior"].cpu())
    if forests and len((trees := forests.best)["leaves"]):
        weights |= {name: forests.binning[name] for name in ("coding", "edges")}
        weights |= {name: each.flatten(0, 1) for name, each in trees.items()}
        weights["leaves"] = weights["leaves"] * share / FOLDS
        count, nodes, bins = weights["goes_right"].shape
        sizes |= {"trees": count, "depth": nodes.bit_length(), "bins": bins}
        sizes["features"] = len(weights["edges"])
    return _message(weights, sizes)


def module_of(message: Message) -> Blueprint:
    network = TextLinear if "terms" in message.scalars else Blend
    return Blueprint(NoisyClassifier, network=Blueprint(network, **message.scalars))


def _message(weights: dict[str, Tensor], sizes: dict[str, Any]) -> Message:
    return Message({f"network.{name}": each for name, each in weights.items()}, sizes)
