"""The stage that stacks a number's learners, and then learns where the stack's errors are large.

A few small trees are fitted to the logarithm of each row's out-of-fold error. They become the
network's last output, which scales the row's interval. They are cross-validated like any learner,
so intervals are calibrated on rows that they never saw, and few or none stay if errors are even.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.learners.rows import Rows
from fedbeat.learners.trees.learner import Forests, Trees
from fedbeat.learners.weighing import stack_outputs
from fedbeat.methods.stages.auto.fitting import answer_each, bundle, fit_together, unbundle
from fedbeat.methods.stages.auto.stacking import Stacked, Stacking
from fedbeat.runs import checkpoints
from fedbeat.settings import plain
from fedbeat.targets.number import Number

# This share of the usual error is added to each error, so that a lucky row's logarithm is finite.
ERROR_FLOOR = 0.03
# Huber's threshold for the logarithms.
LOG_THRESHOLD = 3.0


@dataclass(frozen=True)
class StackedWithErrors(Stacked):
    """A stack, with the fields of the `Forests` that predict the size of its errors."""

    error_forests: dict[str, Any]


@dataclass(frozen=True)
class StackingWithErrors(Stacking):
    """Fits the stack, and in eight further exchanges the trees for the size of its errors."""

    state_type = StackedWithErrors

    @cached_property
    def _trees(self) -> Trees:
        problem = replace(self.learning.learners[0].problem, target=Number(threshold=LOG_THRESHOLD))
        return Trees(
            problem,
            depth=2,
            trees_at_once=3,
            steps=6,
            buckets=6,
            learning_rate=0.4,
            feature_share=1.0,
        )

    # On the server

    def start(self, server: Server) -> StackedWithErrors:
        state = super().start(server)
        forests = fit_together(
            server,
            self.sum_errors,
            {"errors": self._trees},
            {"errors": self._trees.start(server.seed)},
            stack={name: part.tolist() for name, part in state.stack.items()},
            usual_error=math.sqrt(self._target.dispersion(state.loss / server.description.size)),
        )
        return StackedWithErrors(state.stack, state.loss, vars(forests["errors"]))

    def classifier(self, server: Server, state: Any = None) -> Message:
        state = state or server.result(self.name)
        model = super().classifier(server, state)
        arguments, weights = self._trees.network(_forests(state))
        weights = {f"network.error_model.{name}": tensor for name, tensor in weights.items()}
        return Message({**model.tensors, **weights}, {**model.scalars, "error_model": arguments})

    def _finished_models(self, server: Server, state: Any) -> Message:
        parts = unbundle(super()._finished_models(server, state))
        return bundle(parts | {"errors": self._trees.model(_forests(state))})

    def _network(self, model: Message) -> Blueprint:
        error_model = Blueprint(self._trees.network_class, **model.scalars["error_model"])
        return super()._network(model).with_arguments(error_model=plain(error_model))

    # On a client

    @additive
    def sum_errors(self, batch: ClientBatch, message: Message) -> Message:
        """Return the trees' sums, for labels that are the logarithms of the stack's errors."""
        error_rows = batch.cached("error rows", lambda: self._error_rows(batch, message))
        return answer_each(message, lambda _, query: self._trees.statistics(error_rows, query))

    def _error_rows(self, batch: ClientBatch, message: Message) -> Rows:
        rows = self._rows(batch)
        stack = {name: torch.tensor(part) for name, part in message.scalars["stack"].items()}
        errors = (stack_outputs(self._out_of_fold(batch, {}), stack)[:, 0] - rows.labels).abs()
        sizes = (errors / message.scalars["usual_error"] + ERROR_FLOOR).log().float()
        return replace(rows, labels=sizes, memory={})

    def _finished_outputs(self, batch: ClientBatch, models: dict[str, Message]) -> Tensor:
        sizes = self._trees.out_of_fold(self._rows(batch), models["errors"])
        return torch.cat([super()._finished_outputs(batch, models), sizes], 1)


def _forests(state: StackedWithErrors) -> Forests:
    return Forests(**checkpoints.on_device(state.error_forests, "cpu"))
