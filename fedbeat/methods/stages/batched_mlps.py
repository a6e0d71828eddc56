"""Many small clients train one MLP each, all in the same batched products.

Every client's batches are padded to a size that depends on that client alone, and every tensor is
laid out alike for one client and for many. So the result does not depend on who is beside whom.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice, pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.client.vectorized import VectorizedTasks
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.modules.losses import GeneralisedCrossEntropy, SymmetricCrossEntropy
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.mlp import MLP

# Batching pays with at least so many clients, whose average has at most so many batches.
MIN_CLIENTS, MAX_MEAN_BATCHES = 32, 4
# The weights of all clients in a stack together. Four times as many are a tenth faster, for 50 MB.
MAX_STACK_WEIGHTS = 2**19
# Batches, layers and biases are padded with zeros to multiples of these. A kernel rounds otherwise
# on a matrix that starts off a cache line, and on the numbers left over after its last full vector.
ROW_MULTIPLE, UNIT_MULTIPLE, BIAS_MULTIPLE = 8, 16, 32
# Each of these updates every weight on its own, and so mixes no clients.
ELEMENTWISE_OPTIMIZERS = ("SGD", "Adam", "AdamW")

# From logits, [N, C], and labels, [N], to each sample's loss, [N].
SampleLosses = Callable[[Tensor, Tensor], Tensor]


def batched_tasks(
    module: Blueprint, build: Callable[[], Any], plan: Plan, description: Description
) -> VectorizedTasks | None:
    """Return batched forms of `Averaging`'s tasks, or None where they would not fit or not pay."""
    if not (
        len(description.sizes) >= MIN_CLIENTS
        and fmean(description.sizes.values()) <= MAX_MEAN_BATCHES * plan.batch_size
        and plan.optimizer in ELEMENTWISE_OPTIMIZERS
        and module.target is NoisyClassifier
    ):
        return None
    with torch.device("meta"):
        classifier = build()
    has_dropout = any(layer.p for layer in classifier.modules() if isinstance(layer, nn.Dropout))
    if type(classifier.network) is not MLP or has_dropout or classifier.proximal:
        return None
    clients_per_stack = MAX_STACK_WEIGHTS // sum(
        weight.numel() for weight in classifier.parameters()
    )
    sample_losses = _per_sample_form(classifier.loss)
    if clients_per_stack < 2 or sample_losses is None:
        return None
    tasks = _BatchedTasks(build, plan, sample_losses)
    return VectorizedTasks({"train": tasks.train, "validate": tasks.validate}, clients_per_stack)


@dataclass(frozen=True)
class _BatchedTasks:
    """`Averaging.train` and `Averaging.validate` for a batch of K clients at once."""

    build: Callable[[], Any]
    plan: Plan
    sample_losses: SampleLosses

    def train(self, batch: ClientBatch, message: Message) -> Message:
        weights = message.weights
        module = batch.members[0].module(self.build, weights)
        stacks = _stack_weights(list(weights.values()), len(batch.members))
        epochs = self.plan.epochs_for(batch.description)
        visits = [(client, self._batches(client, epochs)) for client in batch.members]
        start = 0
        # Neighbouring clients train together if their batches are padded to the same sizes.
        for _, group in groupby(visits, lambda visit: [_padded_size(batch) for batch in visit[1]]):
            clients, batches = zip(*group, strict=True)
            end = start + len(clients)
            parameters = [stack[start:end].requires_grad_() for stack in stacks]
            self._fit(module, parameters, clients, batches)
            start = end
        unpadded = {
            name: stack[:, *map(slice, weight.shape)].contiguous()
            for (name, weight), stack in zip(weights.items(), stacks, strict=True)
        }
        return Message(unpadded, {"count": [len(client.train) for client in batch.members]})

    def validate(self, batch: ClientBatch, message: Message) -> Message:
        holdouts = [client.holdout for client in batch.members]
        samples = Samples(holdouts[0].inputs, torch.cat([holdout.rows for holdout in holdouts]))
        labels = torch.cat([holdout.labels for holdout in holdouts])
        first_client = batch.members[0]
        module = first_client.module(self.build, message.weights)
        is_hit = first_client.predict(module, samples).argmax(1) == labels
        sizes = [len(holdout) for holdout in holdouts]
        client_of_row = torch.repeat_interleave(torch.tensor(sizes))
        hits = client_of_row[is_hit].bincount(minlength=len(sizes)).tolist()
        for client, client_hits, size in zip(batch.members, hits, sizes, strict=True):
            client.report("holdout_agreement", client_hits, size)
        return Message(scalars={"score": hits, "held_out": sizes})

    def _batches(self, client: Client, epochs: int) -> list[Samples]:
        """Return the batches of `Client.fit`. Samples that fill only one need no shuffling."""
        samples, size = client.train, self.plan.batch_size
        passes = (
            [samples] if 1 < len(samples) <= size + 1 else samples.shuffled(size, client.random)
            for _ in range(epochs)
        )
        return list(islice(chain.from_iterable(passes), self.plan.max_steps))

    def _fit(
        self,
        module: Any,
        parameters: list[Tensor],
        clients: Sequence[Client],
        batches_by_client: Sequence[list[Samples]],
    ) -> None:
        """Train stacked parameters, [K, ...], in place. The clients' batches are padded alike."""
        description = clients[0].description
        optimizer = module.make_optimizer(parameters)
        (options,) = optimizer.param_groups
        options["lr"] *= self.plan.lr_factor(clients[0].round)
        if len(batches_by_client[0]) == 1 and options.get("momentum") and not options["nesterov"]:
            options["momentum"] = 0  # In a single step it would be written, and never read.
        for batches in zip(*batches_by_client, strict=True):
            rows, labels, is_real = _stack_batches(batches)
            x = description.prepare(batches[0].inputs.take(rows.flatten())).view(*rows.shape, -1)
            logits = _forward(x, parameters)[..., : module.network.head.out_features]
            losses = self.sample_losses(logits.flatten(0, 1), labels.flatten())
            totals = (losses.view(labels.shape) * is_real).sum(1)
            (totals / is_real.sum(1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            for client, total, batch in zip(clients, totals.tolist(), batches, strict=True):
                client.report("loss", total, len(batch))


def _stack_batches(batches: Sequence[Samples]) -> tuple[Tensor, Tensor, Tensor]:
    """Return row numbers, labels, and whether each is real and no padding. All are [K, rows].

    A batch is padded with its last sample.
    """
    sizes = np.array([len(batch) for batch in batches])[:, None]
    starts = sizes.cumsum(0) - sizes
    positions = np.arange(_padded_size(batches[0]))
    indices = torch.from_numpy(starts + np.minimum(positions, sizes - 1))
    rows = torch.cat([batch.rows for batch in batches])
    labels = torch.cat([batch.labels for batch in batches])
    return rows.take(indices), labels.take(indices).long(), torch.from_numpy(positions < sizes)


def _forward(x: Tensor, parameters: list[Tensor]) -> Tensor:
    """Map inputs, [K, rows, inputs], to logits, [K, rows, padded C], through K MLPs."""
    weights, biases = parameters[::2], parameters[1::2]
    # With the rows last, no gradient is transposed.
    x = _pad_to(x, (*x.shape[:2], weights[0].shape[2])).mT
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        x = torch.baddbmm(bias[:, : weight.shape[1], None], weight, x.relu() if layer else x)
    return x.mT


def _per_sample_form(loss: nn.Module) -> SampleLosses | None:
    """Return the function of which this loss is the mean over samples, if that is known."""
    if type(loss) is GeneralisedCrossEntropy or type(loss) is SymmetricCrossEntropy:
        return loss.per_sample
    is_default = type(loss) is nn.CrossEntropyLoss and vars(loss) == vars(nn.CrossEntropyLoss())
    return partial(nn.functional.cross_entropy, reduction="none") if is_default else None


def _stack_weights(parameters: list[Tensor], copies: int) -> list[Tensor]:
    """Return padded copies, [K, ...], of each layer's weight and bias. Padding gets no gradient."""
    widths = [_round_up(weight.shape[1], UNIT_MULTIPLE) for weight in parameters[::2]]
    widths.append(_round_up(len(parameters[-1]), UNIT_MULTIPLE // ROW_MULTIPLE))
    shapes: list[tuple[int, ...]] = []
    for inputs, outputs in pairwise(widths):
        shapes += [(outputs, inputs), (_round_up(outputs, BIAS_MULTIPLE),)]
    return [
        _pad_to(parameter, shape).expand(copies, *shape).clone()
        for parameter, shape in zip(parameters, shapes, strict=True)
    ]


def _pad_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the tensor with zeros after the end of each axis, up to the shape."""
    padding: list[int] = []
    for wanted, size in zip(reversed(shape), reversed(tensor.shape), strict=True):
        padding += [0, wanted - size]
    return nn.functional.pad(tensor, padding) if any(padding) else tensor


def _padded_size(batch: Samples) -> int:
    return _round_up(len(batch), ROW_MULTIPLE)


def _round_up(size: int, multiple: int) -> int:
    return multiple * math.ceil(size / multiple)
