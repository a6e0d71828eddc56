"""A network under differential privacy: DP-SGD (Abadi et al., 2016), with Adam on the server."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.adam import adam

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.private_server import PrivateServer
from fedbeat.federation.server import Server
from fedbeat.methods.stages.building import build_seeded, network_for
from fedbeat.methods.stages.private.descent import (
    Descended,
    Descent,
    attach_transition,
    read_transition,
    row_weights,
)
from fedbeat.methods.stages.private.gradients import GradientClipper
from fedbeat.networks.images import SmallCNN
from fedbeat.networks.mlp import MLP
from fedbeat.noise.likelihood import forward_corrected_losses, select_log_columns
from fedbeat.privacy.noise import Bounded, poisson_sample, secret_row_draws

# A step samples about so many rows, but no smaller share of all rows than this.
BATCH_SIZE, MIN_SAMPLING_RATE = 2000, 1 / 30
# It is divided by the root of the number of steps, and so is about how far noise moves a weight.
BASE_LEARNING_RATE = 0.1
ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


def private_network(description: Description, network: Blueprint | None) -> Blueprint:
    """Return the user's network without batch norm, or by default one with few weights."""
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
    """DP-SGD of a network. For classes it trains by `loss` until there is a T, and then through T.

    Any other target brings its own loss.
    """

    network: Blueprint
    loss: Blueprint

    steps_per_round = 10

    @classmethod
    def on_labels(
        cls, rounds: int, description: Description, network: Blueprint | None, loss: Blueprint
    ) -> "PrivateNetwork":
        """Return a stage that takes the labels as true, and never counts T."""
        return cls("train", rounds, rounds, "never", private_network(description, network), loss)

    # On the server

    def start(self, server: Server) -> Descended:
        parameters = self._initial_module(server).parameters()
        point = parameters_to_vector(parameter.detach().contiguous() for parameter in parameters)
        moments = {"mean": torch.zeros_like(point), "power": torch.zeros_like(point)}
        return Descended(point, point, moments)

    def step(self, server: PrivateServer, state: Descended, index: int) -> Descended:
        rate = _sampling_rate(server.description)
        noise = server.noise_for(self.gradient_share(server.description), self.total_steps, rate)
        message = attach_transition(Message({"point": state.point}), state.transition)
        gradient = server.release(self.slope, message, state.point.shape, noise, rate)
        # Adam works in place, and the old state must stay whole in case the round is played again.
        point = state.point.to("cpu", copy=True)
        moments = {name: moment.to("cpu", copy=True) for name, moment in state.memory.items()}
        adam(
            params=[point],
            grads=[gradient],
            exp_avgs=[moments["mean"]],
            exp_avg_sqs=[moments["power"]],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(index))],
            lr=BASE_LEARNING_RATE / self.total_steps**0.5,
            **ADAM_OPTIONS,
        )
        return replace(state, point=point, memory=moments)

    def model(self, server: Server, state: Descended) -> Message:
        module: Any = self._initial_module(server)
        vector_to_parameters(state.average.cpu().clone(), module.parameters())
        for parameter in module.network.head.parameters():
            parameter.data /= state.temperature
        return Message(weights_of(module))

    def network_of(self, model: Message) -> Blueprint:
        return self.network

    def _initial_module(self, server: Server) -> nn.Module:
        module = self.module_of(Message(), server.description)
        return build_seeded(module, server.description, server.seed)

    # On a client

    def slope(self, client: Client, message: Message) -> Bounded:
        """Sum the clipped gradients of a Poisson sample of the client's rows or groups."""
        rate = _sampling_rate(client.description)
        rows = client.train.with_targets(client.train.labels, client.trusted, row_weights(client))
        batch = rows[poisson_sample(client.units, rate)]
        point = message.tensors["point"].to(client.device)
        clipping = GradientClipper(self.network(), point)
        row_losses = partial(self._row_losses, client.description, read_transition(message, client))
        total = torch.zeros_like(point)
        for start in range(0, len(batch), clipping.chunk_rows):
            chunk = batch[start : start + clipping.chunk_rows]
            draw = partial(secret_row_draws, chunk.rows)
            raw_inputs = chunk.inputs.take(chunk.rows)
            if client.augment:
                raw_inputs = client.augment.apply_draws(raw_inputs, draw(3))
            x = client.description.prepare(raw_inputs).to(client.device)
            labels, is_checked, weights = (target.to(client.device) for target in chunk.targets)
            total += clipping.sum_gradients(row_losses, draw, weights, x, labels, is_checked)
        return Bounded({"sum": total}, rate=rate)

    def _row_losses(
        self,
        description: Description,
        transition: Tensor | None,
        logits: Tensor,
        labels: Tensor,
        is_checked: Tensor,
    ) -> Tensor:
        """Return each row's loss, [N]. Under `vmap`, `loss` cannot see the other rows."""
        if not description.predicts_classes:
            return description.target.losses(logits, labels)
        if transition is None:
            return torch.vmap(self.loss())(logits[:, None], labels[:, None])
        log_columns = select_log_columns(transition.to(logits), labels, is_checked)
        return forward_corrected_losses(logits, log_columns)


def _sampling_rate(description: Description) -> float:
    return min(max(BATCH_SIZE / description.size, MIN_SAMPLING_RATE), 1.0)
