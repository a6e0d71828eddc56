"""Logistic regression at its pooled optimum, from summed gradients, with a penalty by folds."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.methods.stages.folds import FOLDS, Rows, minimise

# A round for each λ in (λ/2)·‖W‖², beside a loss that is summed over samples.
PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(6, -7, -1))
STEPS, TOLERANCE = 40, 1e-5
# With more features, clients send only the diagonal of their Gram matrix.
MOST_FOR_FULL_GRAM = 1024


@dataclass(frozen=True)
class Path:
    """The path of penalties so far.

    Args:
        weights: [1 + D, folds + 1, C], with the bias first. The last model has all samples.
        axes: The eigenvectors of the inputs' second moments, or none for the features themselves.
        scales: The eigenvalues.
        curvature: The mean of p·(1 − p), by which the second moments stand in for the Hessian.
        best: The weights at the penalty with the least out-of-fold loss.
        losses: That loss, for each penalty so far.
    """

    weights: Tensor
    axes: Tensor
    scales: Tensor
    curvature: float
    best: Tensor
    losses: list[float]


@dataclass(frozen=True)
class Linear(Stage[Path]):
    name: str

    state_type = Path

    @property
    def rounds(self) -> int:
        return len(PENALTIES)

    @property
    def hands_over(self) -> Product | None:
        return None

    # On the server

    def start(self, server: Server) -> Path:
        width, classes = 1 + server.description.shape[0], server.description.num_classes
        is_full = width <= MOST_FOR_FULL_GRAM
        like = {"gram": torch.zeros((width, width) if is_full else width, dtype=torch.float64)}
        gram = server.aggregate(self.gram, like=like).tensors["gram"]
        scales, axes = torch.linalg.eigh(gram) if is_full else (gram, torch.empty(0))
        weights = torch.zeros(width, FOLDS + 1, classes)
        return Path(weights, axes.float(), scales.float().clamp(min=0), 1 / classes, weights, [])

    def round(self, server: Server, state: Path) -> Path:
        """L-BFGS works in coordinates in which the Hessian is roughly the identity."""
        penalty, size = PENALTIES[server.round - 1], sum(server.description.sizes.values())
        axes, start = state.axes.cpu(), state.weights.cpu()
        stretch = ((state.curvature * state.scales.cpu() + penalty) / size).rsqrt()[:, None, None]
        penalties = torch.full((len(start), 1, 1), penalty).index_fill(0, torch.tensor(0), 1e-3)
        latest: dict[str, float] = {}

        def weights_at(point: Tensor) -> Tensor:
            step = stretch * point
            return start + (torch.tensordot(axes, step, 1) if len(axes) else step)

        def objective(point: Tensor) -> tuple[float, Tensor]:
            weights, numbers = weights_at(point), ("loss", "out_of_fold", "curvature")
            message = Message({"weights": weights})
            totals = server.aggregate(self.slope, message, like=message.tensors, numbers=numbers)
            latest.update({name: each / size for name, each in totals.scalars.items()})
            gradient = (totals.tensors["weights"] + penalties * weights) / size
            gradient = torch.tensordot(axes.T, gradient, 1) if len(axes) else gradient
            cost = float((penalties * weights.double().square()).sum()) / 2
            return latest["loss"] + cost / size, stretch * gradient

        weights = weights_at(minimise(objective, torch.zeros_like(start), STEPS, TOLERANCE))
        server.log("out_of_fold_loss", loss := latest["out_of_fold"])
        best = weights if loss < min(state.losses, default=math.inf) else state.best
        state = replace(state, weights=weights, best=best, losses=[*state.losses, loss])
        return replace(state, curvature=max(latest["curvature"], 1e-3))

    def is_done(self, state: Path) -> bool:
        return min(state.losses[-2:]) > min(state.losses[:-2], default=math.inf) - 1e-4

    def finish(self, server: Server, state: Path) -> Path:
        server.log("out_of_fold_loss", least := min(state.losses))
        server.log("penalty", PENALTIES[state.losses.index(least)])
        return state

    # On a client

    def gram(self, client: Client, message: Message) -> Message:
        x = nn.functional.pad(Rows.of(client).x, (1, 0), value=1).double()
        return Message({"gram": x.T @ x if x.shape[1] <= MOST_FOR_FULL_GRAM else x.square().sum(0)})

    def slope(self, client: Client, message: Message) -> Message:
        """The summed loss and gradient of every fold's model, on the samples that it may see."""
        rows, weights = Rows.of(client), message.tensors["weights"].cpu()
        # With the samples last, since softmax over a short last axis is slow.
        log_beliefs = linear_logits(rows.x, weights).permute(1, 2, 0).contiguous().log_softmax(1)
        labels = rows.labels.expand(FOLDS + 1, 1, -1)
        losses, errors = -log_beliefs.gather(1, labels)[:, 0].double(), log_beliefs.exp()
        curvature = float((errors[-1] * (1 - errors[-1])).mean(0).sum())
        is_seen = rows.folds != torch.arange(FOLDS + 1)[:, None]
        errors.scatter_add_(1, labels, torch.full(labels.shape, -1.0)).mul_(is_seen[:, None])
        gradient = torch.cat([errors.sum(2, keepdim=True), errors @ rows.x], 2).permute(2, 0, 1)
        seen = float((losses * is_seen).sum())
        scalars = {"loss": seen, "out_of_fold": float(losses.sum()) - seen, "curvature": curvature}
        return Message({"weights": gradient.contiguous()}, scalars)


def linear_logits(x: Tensor, weights: Tensor) -> Tensor:
    """[N, models, C]."""
    return weights[0] + torch.tensordot(x, weights[1:], 1)
