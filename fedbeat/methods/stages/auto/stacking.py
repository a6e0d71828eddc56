"""The stage that weighs Auto's learners by their out-of-fold predictions, for any target."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.errors import require
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.learners.exact import round_total
from fedbeat.learners.fisher import FisherFit, FisherScoring
from fedbeat.learners.rows import Rows
from fedbeat.learners.stacking import equal_weights, negative_log_prior
from fedbeat.learners.weighing import stack_outputs, stack_statistics
from fedbeat.methods.stages.auto.fitting import answer_each, bundle, fit_together, unbundle
from fedbeat.methods.stages.auto.learning import Learning
from fedbeat.methods.stages.building import module_checkpoint, supervised_module
from fedbeat.networks.stack import Stack
from fedbeat.settings import plain
from fedbeat.targets.target import Target

log = logging.getLogger(__name__)

MAX_EXCHANGES = 8


@dataclass(frozen=True)
class Stacked:
    """A stack, as `learners/stacking.py` defines it, and its out-of-fold loss over all rows."""

    stack: Tensors
    loss: float


@dataclass(frozen=True)
class Stacking(Stage[Any]):
    """Fits a weight for each learner of an earlier stage, and a bias, all in `start`.

    At the end, each client keeps the stack's out-of-fold outputs, to calibrate and audit by.
    """

    name: str
    learning: Learning = field(compare=False)

    state_type: ClassVar[type] = Stacked
    needs_every_client = True

    def __post_init__(self) -> None:
        names = [learner.name for learner in self.learning.learners]
        require(
            len({*names, "stack"}) == len(names) + 1,
            f"Each learner needs a name of its own, other than 'stack'. They have {names}.",
        )

    @property
    def _target(self) -> Target:
        return self.learning.learners[0].problem.target

    # On the server

    def start(self, server: Server) -> Stacked:
        learners = len(self.learning.learners)
        like = {"losses": torch.empty(learners, dtype=torch.float64)}
        totals = server.aggregate(self.predict, self._models(self.states(server)), like=like)
        least_loss = float(round_total(totals.tensors["losses"]).min())
        dispersion = self._target.dispersion(least_loss / server.description.size)
        starts = {"stack": equal_weights(learners, self._target.width)}
        fit = self._fit_stacks(server, starts, MAX_EXCHANGES, dispersion=dispersion)["stack"]
        return Stacked(fit.parameters, fit.loss * dispersion)

    def is_done(self, state: Any) -> bool:
        return True

    def round(self, server: Server, state: Any) -> Any:
        return state

    def finish(self, server: Server, state: Any) -> Any:
        server.aggregate(self.hand_over, self._finished_models(server, state))
        self._announce(server, state)
        return state

    def checkpoint(self, server: Server, state: Any) -> dict[str, Any]:
        model = self.classifier(server, state)
        return module_checkpoint(self._module(model), model.tensors)

    def states(self, server: Server, state: Any = None) -> dict[str, Any]:
        """Return each learner's state."""
        return server.result(self.learning.name).states_of(self.learning.learners)

    def classifier(self, server: Server, state: Any = None) -> Message:
        """Return the weights of the final `Stack`, and as scalars its members' arguments."""
        state = state or server.result(self.name)
        states, members = self.states(server, state), []
        weights = self._stack_weights(state)
        for index, learner in enumerate(self.learning.learners):
            arguments, member = learner.network(states[learner.name])
            members.append(arguments)
            weights |= {f"members.{index}.{name}": tensor for name, tensor in member.items()}
        weights = {f"network.{name}": tensor for name, tensor in weights.items()}
        return Message(weights, {"members": members})

    def _stack_weights(self, state: Any) -> dict[str, Tensor]:
        return {name: state.stack[name].float().cpu() for name in ("weights", "bias")}

    def _announce(self, server: Server, state: Stacked, finding: str = "") -> None:
        server.log("out_of_fold_loss", state.loss / server.description.size)
        weights = zip(state.stack["weights"].tolist(), self.learning.learners, strict=True)
        blend = " + ".join(f"{weight:.2f} × {learner.title}" for weight, learner in weights)
        log.info("Labels left out of training are best explained by %s%s.", blend, finding)

    def _fit_stacks(
        self, server: Server, starts: Mapping[str, Tensors], max_exchanges: int, **scalars: Any
    ) -> dict[str, FisherFit]:
        fitters = dict.fromkeys(starts, FisherScoring(server.description.size, negative_log_prior))
        states = {name: FisherFit(start) for name, start in starts.items()}
        return fit_together(server, self.weigh, fitters, states, max_exchanges, **scalars)

    def _models(self, states: Mapping[str, Any], stack: Tensors | None = None) -> Message:
        learners = (learner for learner in self.learning.learners if learner.name in states)
        models = {learner.name: learner.model(states[learner.name]) for learner in learners}
        return bundle(models | ({"stack": Message(stack)} if stack else {}))

    def _finished_models(self, server: Server, state: Any) -> Message:
        return self._models(self.states(server), state.stack)

    def _module(self, model: Message) -> Blueprint:
        """Return how to build the module whose weights `classifier` gave."""
        description = self.learning.learners[0].problem.description
        return supervised_module(description, self._network(model))

    def _network(self, model: Message) -> Blueprint:
        pairs = zip(self.learning.learners, model.scalars["members"], strict=True)
        members = [Blueprint(learner.network_class, **arguments) for learner, arguments in pairs]
        return Blueprint(
            Stack,
            members=plain(members),
            num_classes=len(model.tensors["network.bias"]),
            has_transition="network.transition" in model.tensors,
        )

    # On a client

    @additive
    def predict(self, batch: ClientBatch, message: Message) -> Message | None:
        """Work out the learners' out-of-fold outputs, for `weigh`, and return each one's loss."""
        by_learner = self._out_of_fold(batch, unbundle(message)).unbind(1)
        labels = self._rows(batch).labels.double()
        losses = [self._target.losses(outputs, labels).sum() for outputs in by_learner]
        return Message({"losses": torch.stack(losses)})

    @additive
    def weigh(self, batch: ClientBatch, message: Message) -> Message:
        """Return the loss, gradient and Hessian of each stack in the message, in nats."""
        outputs, labels = self._out_of_fold(batch, {}), self._rows(batch).labels
        sums = answer_each(
            message, lambda _, stack: stack_statistics(self._target, outputs, labels, stack.tensors)
        )
        dispersion = message.scalars["dispersion"]
        return Message({name: total / dispersion for name, total in sums.tensors.items()})

    @additive
    def hand_over(self, batch: ClientBatch, message: Message) -> Message | None:
        """Have each client keep the stack's out-of-fold outputs."""
        outputs = self._finished_outputs(batch, unbundle(message))
        for client, client_outputs in zip(batch.members, outputs.split(batch.sizes), strict=True):
            client.save({"out_of_fold": client_outputs.clone()})
        return None

    def load_classifier(self, client: Client, message: Message) -> nn.Module:
        return client.module(self._module(message), message.tensors)

    def _finished_outputs(self, batch: ClientBatch, models: dict[str, Message]) -> Tensor:
        return stack_outputs(self._out_of_fold(batch, models), models["stack"].tensors).float()

    def _rows(self, batch: ClientBatch) -> Rows:
        return batch.cached("rows", lambda: self.learning.make_rows(batch))

    def _out_of_fold(self, batch: ClientBatch, models: Mapping[str, Message]) -> Tensor:
        """Return all learners' out-of-fold outputs, [N, learners, W].

        They are kept in memory, so only a round's first exchange must bring the `models`. If a
        client restarts, that round is played again from its first exchange.
        """
        rows = self._rows(batch)
        outputs: dict[str, Tensor] = rows.remember("outputs", dict)
        for learner in self.learning.learners:
            if learner.name not in outputs:
                outputs[learner.name] = learner.out_of_fold(rows, models[learner.name]).double()
        return torch.stack([outputs[learner.name] for learner in self.learning.learners], 1)
