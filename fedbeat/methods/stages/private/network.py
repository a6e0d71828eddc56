"""A network under differential privacy: DP-SGD (Abadi et al., 2016), with Adam on the server."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.private_server import PrivateServer
from fedbeat.federation.server import Server
from fedbeat.methods.stages.building import initial, network_for
from fedbeat.methods.stages.private.descent import Descended, Descent, transition_in
from fedbeat.methods.stages.private.gradients import Clipping
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.images import SmallCNN
from fedbeat.networks.mlp import MLP
from fedbeat.noise.beliefs import with_trust
from fedbeat.privacy.noise import Bounded, portions, sampled, secret_row_draws

# A step takes about so many rows, but no smaller share of all.
BATCH, LEAST_RATE = 2000, 1 / 30
# Adam's learning rate times the root of the number of steps: about how far noise moves a weight.
WANDER = 0.1
BETAS = 0.9, 0.99


def private_network(description: Description, network: Blueprint | None) -> Blueprint:
    """The user's choice, without batch norm. By default one with few weights to noise."""
    require(
        description.kind != "text",
        "ε covers texts with --method Auto and no --network, or through a --data.encoder.",
    )
    is_image = description.kind == "image"
    network = network or (Blueprint(SmallCNN, hidden=0) if is_image else Blueprint(MLP, hidden=[]))
    require(
        network.target in (SmallCNN, MLP),
        f"ε covers the networks SmallCNN and MLP. In {network.target.__name__}, one row might "
        "change what is learnt from the others, as through batch norm or seeded random draws.",
    )
    if network.target is SmallCNN:
        network = Blueprint(SmallCNN, **{**network.init_args, "norm": "group"})
    return network_for(description, network)


@dataclass(frozen=True)
class PrivateNetwork(Descent):
    """`loss` serves until there is a T."""

    network: Blueprint
    loss: Blueprint

    steps_a_round = 10

    @classmethod
    def on_labels(
        cls, rounds: int, description: Description, network: Blueprint | None, loss: Blueprint
    ) -> "PrivateNetwork":
        """With the labels as they are."""
        return cls("train", rounds, rounds, "never", private_network(description, network), loss)

    # On the server

    def start(self, server: Server) -> Descended:
        point = _flat(self._blank(server))
        return Descended(point, point, dict.fromkeys(("mean", "power"), torch.zeros_like(point)))

    def step(self, server: PrivateServer, state: Descended, number: int) -> Descended:
        steps, rate = self.rounds * self.steps_a_round, _rate(server.description)
        noise = server.noise_for(self.gradient_share, steps, rate)
        message = self.with_transition(Message({"point": state.point}), state)
        total = server.release(self.slope, message, state.point.shape, noise, rate)
        mean = state.memory["mean"].cpu().lerp(total, 1 - BETAS[0])
        power = state.memory["power"].cpu().lerp(total.square(), 1 - BETAS[1])
        first, second = (1 - beta ** (number + 1) for beta in BETAS)
        direction = mean / first / ((power / second).sqrt() + 1e-8)
        point = state.point.cpu() - WANDER / steps**0.5 * direction
        return replace(state, point=point, memory={"mean": mean, "power": power})

    def model(self, server: Server, state: Descended) -> Message:
        module: Any = self._blank(server)
        vector_to_parameters(state.average.cpu().clone(), module.parameters())
        for each in module.network.head.parameters():
            each.data /= state.temperature
        return Message(weights_of(module))

    def module_of(self, model: Message) -> Blueprint:
        return Blueprint(NoisyClassifier, network=self.network)

    def _blank(self, server: Server) -> nn.Module:
        return initial(self.module_of(Message()), server.description, server.seed)

    # On a client

    def slope(self, client: Client, message: Message) -> Bounded:
        units, rate = client.units, _rate(client.description)
        samples = client.train.with_targets(client.train.labels, client.trusted, portions(units))
        point = message.tensors["point"].to(client.device)
        clipping = Clipping(self.network(), point)
        losses = partial(self._losses, transition_in(message, client))
        total, chosen = torch.zeros_like(point), samples[sampled(units, rate)]
        for start in range(0, len(chosen), clipping.piece_rows):
            piece = chosen[start : start + clipping.piece_rows]
            draw = partial(secret_row_draws, piece.rows)
            raw = piece.inputs.take(piece.rows)
            if client.augment:
                raw = client.augment.apply_draws(raw, draw(3))
            x = client.description.prepare(raw).to(client.device)
            labels, is_trusted, row_portions = (each.to(client.device) for each in piece.targets)
            total += clipping.sum_gradients(losses, draw, row_portions, x, labels, is_trusted)
        return Bounded({"sum": total}, rate=rate)

    def logits(self, client: Client, model: Message) -> Tensor:
        return client.predict(client.module(self.module_of(model), model.weights), client.train)

    def _losses(
        self, transition: Tensor | None, logits: Tensor, labels: Tensor, is_trusted: Tensor
    ) -> Tensor:
        """One for each row. Under `vmap`, a loss cannot see the other rows."""
        if transition is None:
            return torch.vmap(self.loss())(logits[:, None], labels[:, None])
        log_columns = with_trust(transition.to(logits).T[labels].log(), labels, is_trusted)
        return -(logits.log_softmax(1) + log_columns).logsumexp(1)


def _rate(description: Description) -> float:
    return min(max(BATCH / description.size, LEAST_RATE), 1.0)


def _flat(module: nn.Module) -> Tensor:
    return parameters_to_vector(each.detach().contiguous() for each in module.parameters())
