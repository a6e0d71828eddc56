"""Logistic regression under differential privacy, for tables, vectors and texts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.inputs.batches import PADDING
from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import MOST_ROWS, Cohort
from fedbeat.federation.message import Message
from fedbeat.federation.private_server import PrivateServer
from fedbeat.federation.server import Server
from fedbeat.learners.linear.inputs import input_blocks
from fedbeat.learners.linear.learner import linear_network
from fedbeat.learners.linear.terms import LENGTH
from fedbeat.learners.rows import Rows
from fedbeat.methods.stages.private.descent import Descended, Descent, transition_in
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.blend import Blend
from fedbeat.networks.texts import TextLinear
from fedbeat.noise.beliefs import with_trust
from fedbeat.privacy.noise import Bounded, portions

# A row's gradient is clipped to this share of a typical input's length.
CLIP = 0.35
MOMENTUM = 0.9
# Steps are as long as descent allows, unless the noise in the logits would then exceed `WANDER`.
LONGEST_STEP, WANDER, WANDER_IN_TABLES = 1.0, 1.0, 2.0
# For texts: the budget's share that finds their terms, and how far above its noise one must be.
TERMS_SHARE, SURE = 0.15, 4.0


@dataclass(frozen=True)
class PrivateLinear(Descent):
    """Every step is over all rows. `point` is [1 + D, C], with the bias first."""

    steps_a_round = 5

    # On the server

    def start(self, server: Server) -> Descended:
        described = server.description
        width = 1 if described.kind == "text" else described.shape[0]
        point = torch.zeros(1 + width, described.num_classes)
        return Descended(point, point, {"velocity": point, "terms": {}})

    def step(self, server: PrivateServer, state: Descended, number: int) -> Descended:
        described, steps = server.description, self.rounds * self.steps_a_round
        is_text, length = described.kind == "text", _length(described)
        if is_text and not number:
            state = self._with_terms(server)
        noise = server.noise_for(self.gradient_share - TERMS_SHARE * is_text, steps)
        terms = Message.of_groups(terms=state.memory["terms"]).tensors
        message = self.with_transition(Message({"weights": state.point, **terms}), state)
        scale = CLIP * length / described.size
        gradient = scale * server.release(self.slope, message, state.point.shape, noise)
        wander = scale * server.terms.total_noise(noise) * steps**0.5 / (1 - MOMENTUM) * length
        velocity = MOMENTUM * state.memory["velocity"].cpu() + gradient
        allowed = WANDER_IN_TABLES if described.columns else WANDER
        point = state.point.cpu() - min(LONGEST_STEP, allowed / wander) * velocity
        return replace(state, point=point, memory={**state.memory, "velocity": velocity})

    def model(self, server: Server, state: Descended) -> Message:
        table = state.average.cpu() / state.temperature
        network, weights = linear_network(table, state.memory["terms"], server.description)
        return Message({f"network.{name}": own for name, own in weights.items()}, network.init_args)

    def module_of(self, model: Message) -> Blueprint:
        network = TextLinear if "terms" in model.scalars else Blend
        return Blueprint(NoisyClassifier, network=Blueprint(network, **model.scalars))

    def _with_terms(self, server: PrivateServer) -> Descended:
        assert server.description.tokenizer is not None
        noise, size = server.noise_for(TERMS_SHARE), server.description.tokenizer.size
        counts = server.release(self.count_terms, Message(), [size], noise)
        sure = int((counts > SURE * server.terms.total_noise(noise)).sum())
        ids = counts.topk(max(sure, 1)).indices.sort().values
        idf = (counts.max() / counts[ids]).log().nan_to_num() + 1
        point = torch.zeros(1 + len(ids), server.description.num_classes)
        return Descended(point, point, {"velocity": point, "terms": {"ids": ids.int(), "idf": idf}})

    # On a client

    def count_terms(self, client: Client, message: Message) -> Bounded:
        """Each text is a set of terms, and counts as a vector of length 1."""
        assert client.description.tokenizer is not None
        counts = torch.zeros(client.description.tokenizer.size, dtype=torch.float64)
        for tokens, own in client.train.with_targets(portions(client.units)).batches(MOST_ROWS):
            is_term = tokens != PADDING
            weights = (own.double() / is_term.sum(1).sqrt())[:, None].expand_as(tokens)
            counts += tokens[is_term].bincount(weights[is_term], len(counts))
        return Bounded({"sum": counts})

    def slope(self, client: Client, message: Message) -> Bounded:
        """A row's gradient is its errors times its input, so its norm is the product of theirs."""
        weights, transition = message.tensors["weights"].cpu(), transition_in(message, client)
        weights = weights.view(len(weights), client.description.num_classes)
        is_counted = torch.ones(len(client.train), dtype=torch.bool)
        rows = client.cached("rows", lambda: Rows.of(Cohort([client]), is_counted))
        clip, shares = CLIP * _length(client.description), portions(client.units)
        total = torch.zeros_like(weights)
        for span, inputs in input_blocks(rows, message.group("terms")):
            logits, labels = inputs.times(weights), rows.labels[span]
            columns = (torch.eye(logits.shape[1]) if transition is None else transition).T
            log_columns = with_trust(columns[labels].log(), labels, client.trusted[span])
            errors = logits.softmax(1) - (logits + log_columns).softmax(1)
            norms = errors.norm(dim=1) * (1 + inputs.squared_lengths).sqrt()
            errors = (errors * (shares[span] / norms.clamp(min=clip))[:, None]).nan_to_num(0, 0, 0)
            total += inputs.gradient(errors.T)
        return Bounded({"sum": total})

    def logits(self, client: Client, model: Message) -> Tensor:
        logits = client.predict(client.module(self.module_of(model), model.weights), client.train)
        return logits.view(len(logits), client.description.num_classes)


def _length(description: Description) -> float:
    """That of a typical input, with the bias."""
    if description.kind == "text":
        return LENGTH
    return (1 + (len(description.columns) or description.shape[0])) ** 0.5
