"""The linear model under differential privacy, for tables, vectors and texts.

Each of a table's numbers also gets a curve, whose knots are fixed and so cost nothing to find.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

import torch
from scipy.sparse import csr_array

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.description.description import MAX_BATCH_ROWS
from fedbeat.data.inputs.batches import PADDING
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.private_server import PrivateServer
from fedbeat.federation.server import Server
from fedbeat.learners.linear.inputs import Vectors, input_blocks
from fedbeat.learners.linear.learner import linear_network
from fedbeat.learners.linear.terms import LENGTH, Bags
from fedbeat.learners.rows import Rows
from fedbeat.methods.stages.private.descent import (
    Descended,
    Descent,
    attach_transition,
    read_transition,
    row_weights,
)
from fedbeat.networks.additive import KNOTS, Additive, interpolation_weights
from fedbeat.networks.blend import Blend
from fedbeat.networks.texts import TextLinear
from fedbeat.noise.likelihood import forward_corrected_gradient, select_log_columns
from fedbeat.noise.transition import shift_diagonal_odds
from fedbeat.privacy.noise import Bounded

# A row's gradient is clipped to this share of a typical input's norm.
CLIP_SHARE = 0.35
MOMENTUM, MOMENTUM_FOR_ENCODERS = 0.9, 0.7
# An encoder's labels are trusted less than T says, by so much in log-odds. That helps where wrong
# labels depend on the input, since the model learns some of them, and T counts those as right.
DISTRUST_FOR_ENCODERS = 0.4
MAX_LEARNING_RATE = 1.0
# The learning rate is lowered until the noise of all steps moves a logit by at most this much.
MAX_LOGIT_NOISE, MAX_LOGIT_NOISE_IN_TABLES = 1.0, 2.0
# For texts: the share of the privacy budget that is spent on finding their terms.
TERMS_SHARE = 0.15
# A term is kept if its count is so many deviations of the noise above zero.
MIN_TERM_DEVIATIONS = 4.0
# The mean of t² + (1 − t)², for a number at a uniform share t of the way between two knots.
KNOTS_SQUARED_NORM = 2 / 3


@dataclass(frozen=True)
class VectorsWithKnots:
    """A block of inputs, and each row's weights on the curves' knots, [N, knots], as more inputs.

    Args:
        squared_lengths: Each row's, over both parts, [N].
    """

    vectors: Vectors
    knots: csr_array
    squared_lengths: torch.Tensor

    @classmethod
    def of(cls, vectors: Vectors, slots: list[int]) -> "VectorsWithKnots":
        numbers = torch.cat([part[:, slots] for part in vectors.parts])
        knots, weights = interpolation_weights(numbers)
        row_starts = torch.arange(len(knots) + 1) * knots.shape[1]
        entries = weights.flatten().numpy(), knots.flatten().numpy(), row_starts.numpy()
        matrix = csr_array(entries, shape=(len(knots), KNOTS * len(slots)))
        return cls(vectors, matrix, vectors.squared_lengths + weights.square().sum(1))

    def times(self, weights: torch.Tensor) -> torch.Tensor:
        """Return the logits, [N, C], under weights of [1 + inputs + knots, C]."""
        linear, curves = weights.tensor_split([-self.knots.shape[1]])
        return self.vectors.times(linear) + torch.from_numpy(self.knots @ curves.numpy())

    def gradient(self, errors: torch.Tensor) -> torch.Tensor:
        """Return the gradient by the weights, from that by the logits, [C, N]."""
        by_knots = torch.from_numpy(self.knots.T @ errors.T.numpy())
        return torch.cat([self.vectors.gradient(errors), by_knots])


@dataclass(frozen=True)
class PrivateLinear(Descent):
    """Full-batch descent with momentum. `point` is [1 + inputs + knots, O], the bias first."""

    steps_per_round = 5
    is_full_batch = True

    # On the server

    def start(self, server: Server) -> Descended:
        description = server.description
        # The first step finds a text's terms, and starts anew with one input for each.
        inputs = 1 if description.kind == "text" else description.shape[0]
        knots = KNOTS * len(_curved_slots(description))
        return _zero_state(inputs + knots, _output_count(description), terms={})

    def step(self, server: PrivateServer, state: Descended, index: int) -> Descended:
        description = server.description
        budget_share = self.gradient_share(description)
        if description.kind == "text":
            budget_share -= TERMS_SHARE
            if index == 0:
                state = self._choose_terms(server)

        momentum, transition = MOMENTUM, state.transition
        if description.encoder:
            momentum = MOMENTUM_FOR_ENCODERS
            if len(transition):
                transition = shift_diagonal_odds(transition, -DISTRUST_FOR_ENCODERS)

        noise = server.noise_for(budget_share, self.total_steps, is_exact=True)
        terms = Message.of_groups(terms=state.memory["terms"]).tensors
        message = attach_transition(Message({"weights": state.point, **terms}), transition)
        input_norm = _typical_input_norm(description)
        scale = CLIP_SHARE * input_norm / description.size
        gradient = scale * server.release(self.slope, message, state.point.shape, noise)

        # How far the noise of all steps would move a logit, at a learning rate of 1.
        gradient_noise = scale * server.terms.total_noise(noise)
        logit_noise = gradient_noise * self.total_steps**0.5 / (1 - momentum) * input_norm
        allowed_noise = MAX_LOGIT_NOISE_IN_TABLES if description.columns else MAX_LOGIT_NOISE
        learning_rate = min(MAX_LEARNING_RATE, allowed_noise / logit_noise)

        velocity = momentum * state.memory["velocity"].cpu() + gradient
        point = state.point.cpu() - learning_rate * velocity
        return replace(state, point=point, memory={**state.memory, "velocity": velocity})

    def model(self, server: Server, state: Descended) -> Message:
        table = state.average.cpu() / state.temperature
        if not server.description.predicts_classes:
            table = server.description.target.network_outputs(table)
        slots = _curved_slots(server.description)
        linear, curves = table.tensor_split([len(table) - KNOTS * len(slots)])
        network, weights = linear_network(linear, state.memory["terms"], server.description)
        if slots:
            network = Blueprint(Additive, **network.init_args, slots=slots)
            weights = {"curves": curves.clone(), **weights}
        tensors = {f"network.{name}": weight for name, weight in weights.items()}
        return Message(tensors, network.init_args)

    def network_of(self, model: Message) -> Blueprint:
        for_vectors = Additive if "slots" in model.scalars else Blend
        network = TextLinear if "terms" in model.scalars else for_vectors
        return Blueprint(network, **model.scalars)

    def _choose_terms(self, server: PrivateServer) -> Descended:
        """Return a first state for the terms whose counts stand out from the noise."""
        tokenizer = server.description.tokenizer
        assert tokenizer is not None
        noise = server.noise_for(TERMS_SHARE, is_exact=True)
        counts = server.release(self.count_terms, Message(), [tokenizer.size], noise)
        term_count = int((counts > MIN_TERM_DEVIATIONS * server.terms.total_noise(noise)).sum())
        ids = counts.topk(max(term_count, 1)).indices.sort().values
        idf = (counts.max() / counts[ids]).log().nan_to_num() + 1
        terms = {"ids": ids.int(), "idf": idf}
        return _zero_state(len(ids), _output_count(server.description), terms)

    # On a client

    def count_terms(self, client: Client, message: Message) -> Bounded:
        """Count the texts that hold each term. A text counts as a vector of norm 1."""
        assert client.description.tokenizer is not None
        counts = torch.zeros(client.description.tokenizer.size, dtype=torch.float64)
        texts = client.train.with_targets(row_weights(client))
        for tokens, text_weights in texts.batches(MAX_BATCH_ROWS):
            is_term = tokens != PADDING
            term_weights = text_weights.double() / is_term.sum(1).sqrt()
            token_weights = term_weights[:, None].expand_as(tokens)
            counts += tokens[is_term].bincount(token_weights[is_term], len(counts))
        return Bounded({"sum": counts})

    def slope(self, client: Client, message: Message) -> Bounded:
        """Sum the rows' clipped gradients, in units of the clipping norm.

        A row's gradient is the outer product of its input and its errors, which are the gradient
        by its logits. So its norm is the product of their norms, and it need never be formed.
        """
        weights = message.tensors["weights"].cpu().view(-1, _output_count(client.description))
        transition = read_transition(message, client)
        is_counted = torch.ones(len(client.train), dtype=torch.bool)
        rows = client.cached("rows", lambda: Rows.of(ClientBatch([client]), is_counted))
        is_checked = client.trusted
        clip_norm = CLIP_SHARE * _typical_input_norm(client.description)
        total = torch.zeros_like(weights)
        blocks = input_blocks(rows, message.group("terms"))
        for span, inputs in client.cached("blocks", lambda: _add_curves(blocks, rows.description)):
            raw, labels = inputs.times(weights), rows.labels[span]
            errors = _row_errors(rows.description, raw, labels, transition, is_checked[span])
            norms = errors.norm(dim=1) * (1 + inputs.squared_lengths).sqrt()
            scales = row_weights(client)[span] / norms.clamp(min=clip_norm)
            clipped_errors = (errors * scales[:, None]).nan_to_num(0, 0, 0)
            total += inputs.gradient(clipped_errors.T)
        return Bounded({"sum": total})


def _row_errors(
    description: Description,
    raw: torch.Tensor,
    labels: torch.Tensor,
    transition: torch.Tensor | None,
    is_checked: torch.Tensor,
) -> torch.Tensor:
    """Return each row's gradient by its raw predictions. Both are [N, outputs]."""
    if not description.predicts_classes:
        return description.target.derivatives(raw.T[:, None], labels).gradient[:, 0].T
    if transition is None:
        transition = torch.eye(description.num_classes)
    return forward_corrected_gradient(raw, select_log_columns(transition, labels, is_checked))


def _output_count(description: Description) -> int:
    """Return the number of raw predictions. T needs a logit for each class, even of two."""
    return description.num_classes if description.predicts_classes else description.target.outputs


def _zero_state(inputs: int, outputs: int, terms: Tensors) -> Descended:
    zeros = torch.zeros(1 + inputs, outputs)
    return Descended(zeros, zeros, {"velocity": zeros, "terms": terms})


def _curved_slots(description: Description) -> list[int]:
    """Return the positions of the inputs that get a curve: a table's numbers."""
    columns = description.columns if description.allows_curves else ()
    first_slots = accumulate((column.width for column in columns), initial=0)
    pairs = zip(columns, first_slots, strict=False)
    return [slot for column, slot in pairs if column.categories is None]


def _add_curves(
    blocks: list[tuple[slice, Vectors | Bags]], description: Description
) -> list[tuple[slice, Vectors | Bags | VectorsWithKnots]]:
    if not (slots := _curved_slots(description)):
        return list(blocks)
    return [(span, VectorsWithKnots.of(cast(Vectors, inputs), slots)) for span, inputs in blocks]


def _typical_input_norm(description: Description) -> float:
    """Return the norm of a typical input, with the 1 that multiplies the bias."""
    if description.kind == "text":
        return LENGTH
    features = len(description.columns) or description.shape[0]
    return (1 + features + KNOTS_SQUARED_NORM * len(_curved_slots(description))) ** 0.5
