"""Weighing the linear model against the trees, and calibrating both, on out-of-fold predictions.

That is fitted twice: with the labels taken as true, and through a matrix T. T is kept only if it
explains the labels far better, as it does where beliefs pile up short of certainty.
"""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.folds import FOLDS, Rows, minimise
from fedbeat.methods.stages.linear import linear_logits
from fedbeat.methods.stages.scoring import report_agreement, report_holdout_by_class, report_test
from fedbeat.methods.stages.trees import Scores
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.blend import Blend, as_logits

log = logging.getLogger(__name__)

STEPS, TOLERANCE = 60, 1e-7
# In nats over all samples: what T must gain, besides one for each of its free entries.
EVIDENCE = 1.0
# The pull of the candidates' weights towards equal shares, and of the bias towards zero.
PULL = 10.0
# Without evidence of noise, the audit still ranks labels, as if this share were wrong.
LEAST_NOISE = 0.005
FIRST_NOISE = 0.1


@dataclass(frozen=True)
class Blended:
    """The weights and the sizes of a `Blend`, and T."""

    weights: Tensors = field(default_factory=dict)
    sizes: dict[str, Any] = field(default_factory=dict)
    transition: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True)
class Blending(Stage[Blended]):
    name: str
    with_trees: bool
    correct: bool

    state_type = Blended

    # On the server

    def round(self, server: Server, state: Blended) -> Blended:
        classes, linear = server.description.num_classes, server.result("linear").best.cpu()
        forests = server.result("trees") if self.with_trees else None
        groups = {"binning": forests.binning, "trees": forests.best} if forests else {}
        server.aggregate(self.predict, Message.of_groups(linear={"weights": linear}, **groups))
        shares = torch.full((1 + self.with_trees,), 1 / (1 + self.with_trees))
        loss, plain = self._fitted(server, torch.cat([shares, torch.zeros(classes)]))
        fitted, transition = plain, _even(classes, LEAST_NOISE)
        if self.correct:
            start = torch.cat([plain, _even(classes, FIRST_NOISE).log().flatten()])
            noisy_loss, noisy = self._fitted(server, start)
            server.log("noise_evidence", evidence := loss - noisy_loss - classes * (classes - 1))
            if evidence > EVIDENCE:
                fitted, transition = noisy, _parts(noisy, len(shares), classes)[2].exp()
        shares, bias, _ = _parts(fitted, len(shares), classes)
        server.aggregate(self.hand_over, Message({"fitted": fitted, "transition": transition}))
        self._announce(server, shares, None if fitted is plain else transition)
        weights = {
            "linear.weight": shares[0] * linear[1:, -1].T.contiguous(),
            "linear.bias": shares[0] * linear[0, -1] + bias,
        }
        sizes = {"input_shape": [len(linear) - 1], "num_classes": classes}
        if forests:
            weights["linear.bias"] += shares[1] * as_logits(forests.binning["prior"].cpu())
        if forests and len((trees := forests.best)["leaves"]):
            weights |= {name: forests.binning[name] for name in ("coding", "edges")}
            weights |= {name: each.flatten(0, 1) for name, each in trees.items()}
            weights["leaves"] = weights["leaves"] * shares[1] / FOLDS
            count, nodes, bins = weights["goes_right"].shape
            sizes |= {"trees": count, "depth": nodes.bit_length(), "bins": bins}
            sizes["features"] = len(weights["edges"])
        return Blended(
            {f"network.{name}": each for name, each in weights.items()}, sizes, transition
        )

    def evaluate(self, server: Server, state: Blended) -> None:
        message = Message(state.weights, state.sizes)
        server.test(self.test, message)
        if server.description.held_out or server.description.client_tests:
            server.aggregate(self.test_own, message)

    def checkpoint(self, server: Server, state: Blended) -> dict[str, Any]:
        return module_checkpoint(_module(state.sizes), state.weights)

    def _fitted(self, server: Server, start: Tensor) -> tuple[float, Tensor]:
        """The least loss, summed over all samples, and where it is."""
        size, classes = sum(server.description.sizes.values()), server.description.num_classes
        count, losses = 1 + self.with_trees, []

        def objective(point: Tensor) -> tuple[float, Tensor]:
            message = Message({"fitted": point.clone()})
            totals = server.aggregate(self.slope, message, like=message.tensors, numbers=["loss"])
            with torch.enable_grad():
                own = point.detach().requires_grad_()
                shares, bias, _ = _parts(own, count, classes)
                pull = PULL * ((shares - shares.mean()).square().sum() + bias.square().sum() / 10)
                pull = pull + PULL / 10 * shares.sum().clamp(min=0.01).log().square()
                (slope,) = torch.autograd.grad(pull, own)
            losses.append(totals.scalars["loss"] + pull.item())
            return losses[-1] / size, (totals.tensors["fitted"] + slope) / size

        fitted = minimise(objective, start, STEPS, TOLERANCE)
        return min(losses), fitted

    def _announce(self, server: Server, shares: Tensor, transition: Tensor | None) -> None:
        names = ("the linear model", "boosted trees")
        parts = [
            f"{share:.2f} × {name}" for share, name in zip(shares.tolist(), names, strict=False)
        ]
        noise = "They show no evidence of wrong labels."
        if transition is not None:
            server.log("estimated_noise", rate := 1 - float(transition.diagonal().mean()))
            noise = (
                f"They show that about {rate:.0%} of each class is mislabelled, which is corrected."
            )
        log.info(
            "Labels left out of training are best explained by %s. %s", " + ".join(parts), noise
        )

    # On a client

    def predict(self, client: Client, message: Message) -> None:
        rows = Rows.of(client)
        logits = [linear_logits(rows.x, message.group("linear")["weights"].cpu())]
        if self.with_trees:
            scores = Scores(rows, message.group("binning"))
            scores.add(message.group("trees"))
            logits.append(as_logits(scores.values.permute(2, 1, 0)))
        client.save({"candidates": torch.stack([rows.out_of_fold(each) for each in logits])})

    def slope(self, client: Client, message: Message) -> Message:
        fitted = message.tensors["fitted"].cpu().clone().requires_grad_()
        with torch.enable_grad():
            logits, log_transition = self._beliefs(client, fitted)
            columns = log_transition.T[client.train.labels]
            loss = -(logits.log_softmax(1) + columns).logsumexp(1).double().sum()
        return Message({"fitted": torch.autograd.grad(loss, fitted)[0]}, {"loss": loss.item()})

    def hand_over(self, client: Client, message: Message) -> None:
        """Each client keeps T and its samples' out-of-fold logits, to audit its labels by."""
        logits = self._beliefs(client, message.tensors["fitted"].cpu())[0]
        client.save({"transition": message.tensors["transition"], "out_of_fold": logits})

    def test(self, client: Client, message: Message) -> None:
        report_test(client, client.module(_module(message.scalars), message.tensors), client.test)

    def test_own(self, client: Client, message: Message) -> None:
        module = client.module(_module(message.scalars), message.tensors)
        report_agreement(client, "holdout_agreement", module, client.holdout)
        report_agreement(client, "client_accuracy", module, client.test)
        report_holdout_by_class(client, module)

    def _beliefs(self, client: Client, fitted: Tensor) -> tuple[Tensor, Tensor]:
        candidates = client.cached("candidates", lambda: (client.load() or {})["candidates"])
        shares, bias, log_transition = _parts(fitted, len(candidates), candidates.shape[2])
        return torch.tensordot(shares, candidates, 1) + bias, log_transition


def _parts(fitted: Tensor, candidates: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The candidates' weights, the bias and log T. With no entries for it, T is the identity."""
    shares, bias, rest = fitted.tensor_split([candidates, candidates + classes])
    scores = rest.view(classes, classes) if len(rest) else 1e4 * torch.eye(classes)
    return shares, bias, nn.functional.log_softmax(scores, 1)


def _even(classes: int, rate: float) -> Tensor:
    return torch.full((classes, classes), rate / (classes - 1)).fill_diagonal_(1 - rate)


def _module(sizes: Any) -> Blueprint:
    return Blueprint(NoisyClassifier, network=Blueprint(Blend, **sizes))
