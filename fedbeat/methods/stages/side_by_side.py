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
from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.client.stack import Stacking
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.modules.losses import GeneralisedCrossEntropy, SymmetricCrossEntropy
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.mlp import MLP

# It pays with at least so many clients, whose average has at most so many batches.
LEAST_CLIENTS, MOST_BATCHES = 32, 4
# The weights of all clients in a stack together. Four times as many are a tenth faster, for 50 MB.
MOST_WEIGHTS = 2**19
# Batches, layers and biases are padded with zeros to multiples of these. A kernel rounds otherwise
# on a matrix that starts off a cache line, and on the numbers left over after its last full vector.
ROWS, UNITS, BIASES = 8, 16, 32
# Each of these takes the weights one by one, and so mixes no clients.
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
    )
    size = MOST_WEIGHTS // sum(each.numel() for each in blank.parameters())
    if not (is_plain and size > 1 and (losses := _of_each(blank.loss))):
        return None
    own = _Tasks(build, plan, losses)
    return Stacking({"train": own.train, "validate": own.validate}, size)


@dataclass(frozen=True)
class _Tasks:
    """Those of `Averaging`, for a cohort."""

    build: Callable[[], Any]
    plan: Plan
    losses: Callable[[Tensor, Tensor], Tensor]

    def train(self, cohort: Cohort, message: Message) -> Message:
        module = cohort.members[0].module(self.build, weights := message.weights)
        stacks = _stacks(list(weights.values()), len(cohort.members))
        epochs, start = self.plan.epochs_for(cohort.description), 0
        visits = [(client, self._batches(client, epochs)) for client in cohort.members]
        for _, alike in groupby(visits, lambda visit: [_padded(len(b), ROWS) for b in visit[1]]):
            clients, batches = zip(*alike, strict=True)
            own = slice(start, start := start + len(clients))
            self._fit(module, [each[own].requires_grad_() for each in stacks], clients, batches)
        trained = {
            name: stack[:, *map(slice, each.shape)].contiguous()
            for (name, each), stack in zip(weights.items(), stacks, strict=True)
        }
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
            [samples] if 1 < len(samples) <= size + 1 else samples.shuffled(size, client.random)
            for _ in range(epochs)
        )
        return list(islice(chain.from_iterable(passes), self.plan.max_steps))

    def _fit(
        self,
        module: Any,
        leaves: list[Tensor],
        clients: Sequence[Client],
        batches: Sequence[list[Samples]],
    ) -> None:
        """Train the leaves in place. All of these clients' batches are padded alike."""
        optimizer, described = module.make_optimizer(leaves), clients[0].description
        (options,) = optimizer.param_groups
        options["lr"] *= self.plan.lr_factor(clients[0].round)
        if len(batches[0]) == 1 and options.get("momentum") and not options["nesterov"]:
            options["momentum"] = 0  # It would be written, and never read.
        for step in zip(*batches, strict=True):
            rows, labels, is_real = _in_one(step)
            x = described.prepare(step[0].inputs.take(rows.flatten())).view(*rows.shape, -1)
            logits = _forward(x, leaves)[..., : module.network.head.out_features]
            losses = self.losses(logits.flatten(0, 1), labels.flatten())
            totals = (losses.view(labels.shape) * is_real).sum(1)
            (totals / is_real.sum(1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            for client, total, own in zip(clients, totals.tolist(), step, strict=True):
                client.report("loss", total, len(own))


def _in_one(batches: Sequence[Samples]) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, labels, and which are no padding, [K, rows]. A batch is padded with its last sample."""
    sizes = np.array([len(each) for each in batches])[:, None]
    places = np.arange(_padded(len(batches[0]), ROWS))
    chosen = torch.from_numpy(sizes.cumsum(0) - sizes + np.minimum(places, sizes - 1))
    rows, labels = torch.cat([b.rows for b in batches]), torch.cat([b.labels for b in batches])
    return rows.take(chosen), labels.take(chosen).long(), torch.from_numpy(places < sizes)


def _forward(x: Tensor, weights: list[Tensor]) -> Tensor:
    """From [K, rows, inputs] to [K, rows, C]. With the rows last, no gradient is transposed."""
    x = _widened(x, (*x.shape[:2], weights[0].shape[2])).mT
    for layer, (weight, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = torch.baddbmm(bias[:, : weight.shape[1], None], weight, x.relu() if layer else x)
    return x.mT


def _of_each(loss: nn.Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The loss of each sample, if this loss is known to be their mean."""
    if type(loss) is GeneralisedCrossEntropy or type(loss) is SymmetricCrossEntropy:
        return loss.of_each
    is_usual = type(loss) is nn.CrossEntropyLoss and vars(loss) == vars(nn.CrossEntropyLoss())
    return partial(nn.functional.cross_entropy, reduction="none") if is_usual else None


def _stacks(weights: list[Tensor], count: int) -> list[Tensor]:
    """So many copies of each layer's weight and bias. The padding gets no gradient."""
    widths = [_padded(each.shape[1], UNITS) for each in weights[::2]]
    widths.append(_padded(len(weights[-1]), UNITS // ROWS))
    shapes = [each for a, b in pairwise(widths) for each in ((b, a), (_padded(b, BIASES),))]
    return [_widened(w, s).expand(count, *s).clone() for w, s in zip(weights, shapes, strict=True)]


def _widened(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    spare = [n for size, own in zip(shape, tensor.shape, strict=True) for n in (size - own, 0)]
    return nn.functional.pad(tensor, spare[::-1]) if any(spare) else tensor


def _padded(size: int, multiple: int) -> int:
    return multiple * math.ceil(size / multiple)
