"""Many small clients train one MLP each, all in the same batched products.

Every client's batches are padded to a size that depends on that client alone, and every tensor is
laid out alike for one client and for many. So the result does not depend on who is beside whom.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.client.stack import Stacking
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.modules.losses import GeneralisedCrossEntropy, SymmetricCrossEntropy
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.mlp import MLP

# It pays with at least so many clients, whose average has at most so many batches.
LEAST_CLIENTS, MOST_BATCHES = 32, 4
# The weights of all clients in a stack together.
MOST_WEIGHTS = 2**20
# Batches and weights are padded to multiples of these, which kernels treat all alike.
ROWS, NUMBERS = 8, 32
# Each of these losses is a mean over samples, and each optimiser takes the weights one by one.
LOSSES = (nn.CrossEntropyLoss, GeneralisedCrossEntropy, SymmetricCrossEntropy)
OPTIMIZERS = ("SGD", "Adam", "AdamW")


def side_by_side(
    module: Blueprint, build: Callable[[], Any], plan: Plan, description: Description
) -> Stacking | None:
    """None unless the module, the plan and the clients allow it."""
    if not (
        len(description.sizes) >= LEAST_CLIENTS
        and fmean(description.sizes.values()) <= MOST_BATCHES * plan.batch_size
        and plan.optimizer in OPTIMIZERS
        and module.target is NoisyClassifier
    ):
        return None
    with torch.device("meta"):
        blank = build()
    is_plain = (
        type(blank.network) is MLP
        and not any(each.p for each in blank.modules() if isinstance(each, nn.Dropout))
        and not blank.proximal
        and type(blank.loss) in LOSSES
        and getattr(blank.loss, "weight", None) is None
    )
    size, own = (
        MOST_WEIGHTS // sum(each.numel() for each in blank.parameters()),
        _Tasks(build, plan),
    )
    tasks = {"train": own.train, "validate": own.validate}
    return Stacking(tasks, size) if is_plain and size > 1 else None


@dataclass(frozen=True)
class _Tasks:
    """Those of `Averaging`, for a cohort."""

    build: Callable[[], Any]
    plan: Plan

    def train(self, cohort: Cohort, message: Message) -> Message:
        module = cohort.members[0].module(self.build, weights := message.weights)
        flat = {
            name: nn.functional.pad(each.flatten(), (0, -each.numel() % NUMBERS))
            for name, each in weights.items()
        }
        stacks = {name: each.repeat(len(cohort.members), 1) for name, each in flat.items()}
        epochs, start = self.plan.epochs_for(cohort.description), 0
        visits = [(client, self._batches(client, epochs)) for client in cohort.members]
        for _, alike in groupby(visits, lambda visit: [_padded(len(each)) for each in visit[1]]):
            clients, batches = zip(*alike, strict=True)
            own = slice(start, start := start + len(clients))
            leaves = [each[own].requires_grad_() for each in stacks.values()]
            self._fit(module, leaves, [each.shape for each in weights.values()], clients, batches)
        trained = {name: _shaped(stacks[name], each.shape) for name, each in weights.items()}
        return Message(trained, {"count": [len(client.train) for client in cohort.members]})

    def validate(self, cohort: Cohort, message: Message) -> Message:
        first, parts = cohort.members[0], [client.holdout for client in cohort.members]
        rows, labels = torch.cat([p.rows for p in parts]), torch.cat([p.labels for p in parts])
        module, samples = first.module(self.build, message.weights), Samples(parts[0].inputs, rows)
        is_right = first.predict(module, samples).argmax(1) == labels
        sizes = [len(each) for each in parts]
        owners = torch.repeat_interleave(torch.tensor(sizes))
        agreed = owners[is_right].bincount(minlength=len(sizes)).tolist()
        for client, own, size in zip(cohort.members, agreed, sizes, strict=True):
            client.report("holdout_agreement", own, size)
        return Message(scalars={"score": agreed, "held_out": sizes})

    def _batches(self, client: Client, epochs: int) -> list[Samples]:
        """Those of `Client.fit`. Samples that fill only one need no shuffling."""
        samples, size = client.train, self.plan.batch_size
        passes = (
            [samples] if 0 < len(samples) <= size + 1 else samples.shuffled(size, client.random)
            for _ in range(epochs)
        )
        return list(islice(chain.from_iterable(passes), self.plan.max_steps))

    def _fit(
        self,
        module: NoisyClassifier,
        leaves: list[Tensor],
        shapes: list[torch.Size],
        clients: Sequence[Client],
        batches: Sequence[list[Samples]],
    ) -> None:
        """Train the leaves in place. All of these clients' batches are padded alike."""
        optimizer, described = module.make_optimizer(leaves), clients[0].description
        optimizer.param_groups[0]["lr"] *= self.plan.lr_factor(clients[0].round)
        for step in zip(*batches, strict=True):
            rows, labels, is_real = _in_one(step)
            x = described.prepare(step[0].inputs.take(rows.flatten())).view(*rows.shape, -1)
            logits = _forward(x, list(map(_shaped, leaves, shapes)))
            totals = (_losses(module.loss, logits, labels) * is_real).sum(1)
            (totals / is_real.sum(1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            for client, total, own in zip(clients, totals.tolist(), step, strict=True):
                client.report("loss", total, len(own))


def _in_one(batches: Sequence[Samples]) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, labels, and which are no padding, [K, rows]. A batch is padded with its last sample."""
    sizes = np.array([len(each) for each in batches])[:, None]
    places = np.arange(_padded(len(batches[0])))
    chosen = torch.from_numpy(sizes.cumsum(0) - sizes + np.minimum(places, sizes - 1))
    rows, labels = torch.cat([b.rows for b in batches]), torch.cat([b.labels for b in batches])
    return rows.take(chosen), labels.take(chosen).long(), torch.from_numpy(places < sizes)


def _forward(x: Tensor, weights: list[Tensor]) -> Tensor:
    """From [K, rows, inputs] to [K, rows, C]. With the rows last, no gradient is transposed."""
    x = x.mT
    for layer, (weight, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = torch.baddbmm(bias[:, :, None], weight, x.relu() if layer else x)
    return x.mT


def _losses(loss: nn.Module, logits: Tensor, labels: Tensor) -> Tensor:
    """Each sample's, [K, rows]."""
    alone = logits.flatten(0, 1)[:, None], labels.view(-1, 1)
    return torch.vmap(loss)(*alone).view(labels.shape)


def _shaped(stack: Tensor, shape: torch.Size) -> Tensor:
    return stack[:, : shape.numel()].view(-1, *shape)


def _padded(rows: int) -> int:
    return ROWS * math.ceil(rows / ROWS)
