"""The stage that stacks Auto's learners for classes, and corrects wrong labels given evidence.

T is the matrix of how labels go wrong. `start` fits the plain stack, and tests for noise by a
penalised likelihood ratio (see `noise/evidence.py`). If there is noise, each round refits the
linear model through T, and then the stack and T to that model.

A model that is fitted to noisy labels can learn a regular mistake, and so hide it from the test. So
a linear model on its own plays rounds *on trial* anyway, which count only if they gain much. Trial
rounds share one T, so that clients' different class frequencies are not mistaken for noise.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fedbeat.errors import require
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.learners.exact import round_total
from fedbeat.learners.fisher import FisherFit
from fedbeat.learners.linear.learner import PENALTY_FACTOR, Linear, LinearFit
from fedbeat.learners.rows import Rows
from fedbeat.learners.stacking import Predictions, equal_weights
from fedbeat.methods.stages.auto.audit_state import save_for_audit, zero_noise_counts
from fedbeat.methods.stages.auto.fitting import answer_each, fit_together, unbundle
from fedbeat.methods.stages.auto.learning import EXCHANGES_PER_ROUND
from fedbeat.methods.stages.auto.stacking import Stacked, Stacking
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.methods.stages.scoring import report_client_scores, report_test
from fedbeat.noise.by_client import ClientLabels
from fedbeat.noise.evidence import (
    MAX_CLASSES_FOR_FULL_T,
    MIN_EVIDENCE,
    START_SPREAD,
    hypotheses,
    rare_mistakes,
    weigh_evidence,
)
from fedbeat.noise.likelihood import select_log_columns
from fedbeat.noise.noisy_classes import NoisyClasses
from fedbeat.noise.transition import (
    confusion_counts,
    estimate_transition,
)
from fedbeat.runs import checkpoints

# After a round that lowers the loss by less than this, in nats a row, the L2 penalty is lowered.
MIN_PROGRESS = 0.003
# What rounds on trial must gain, in nats a row, besides one nat for each free parameter of T. A
# smaller gain may only show that the classes are not quite linear.
MIN_TRIAL_GAIN = 0.03


class Budget(NamedTuple):
    """The most rounds, and then the most exchanges that each kind of fit may take."""

    rounds: int
    noise_test: int
    first_stack: int
    linear: int
    stack: int


# A linear model on its own gains much from being fitted through T. Beside other learners it gains
# little, so that a whole fit can keep within 80 exchanges.
THOROUGH = Budget(rounds=15, noise_test=60, first_stack=60, linear=300, stack=60)
BRIEF = Budget(rounds=2, noise_test=10, first_stack=1, linear=3, stack=3)
# If the learners took fewer exchanges than this, as on noisy labels, the noise test gets the rest.
LEARNING_EXCHANGES = 45


@dataclass(frozen=True)
class Blended(Stacked):
    """The best stack so far.

    Args:
        evidence: By how many nats T beat the labels taken as true, less its free parameters.
        linear: The fields of the linear model, once it has been fitted again through T.
        penalty: The linear model's L2 penalty in the next round. None ends the stage.
        fallback: While T is on trial, the fields of this state without it.
        output_transition: At the end, the rows of T with little noise, [C, C]. Predictions still go
            through them, so as not to be overconfident.
    """

    evidence: float | None = None
    linear: dict[str, Any] | None = None
    penalty: float | None = None
    fallback: dict[str, Any] | None = None
    output_transition: Tensor | None = None


@dataclass(frozen=True)
class Blending(Stacking):
    """Stacks the learners for classes. With `correct`, it corrects for label noise.

    Args:
        beliefs_of: Gives what to fit in place of a client's labels, [N, C].
        outvoted_in: The stage that says which clients are left out. By default `learning`.
    """

    correct: bool
    beliefs_of: Callable[[Client], Tensor] | None = field(default=None, compare=False)
    outvoted_in: str | None = field(default=None, compare=False)

    state_type = Blended

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.correct or isinstance(self.learning.learners[0], Linear),
            "To correct for wrong labels, Auto's first learner must be its linear model. Add your "
            "own learners after those of `super().learners(problem)`, or give correct=False.",
        )

    @property
    def rounds(self) -> int:
        return self._budget.rounds

    @property
    def _budget(self) -> Budget:
        return THOROUGH if len(self.learning.learners) == 1 else BRIEF

    # On the server

    def start(self, server: Server) -> Blended:
        learners, classes = len(self.learning.learners), server.description.num_classes
        states = self.states(server)
        server.aggregate(self.predict, self._models(states))
        start = equal_weights(learners, classes)
        starts = {"plain": start} | (hypotheses(start) if self.correct else {})
        used = EXCHANGES_PER_ROUND * server.result(self.learning.name).rounds
        fits = self._fit_stacks(
            server, starts, self._budget.noise_test + max(LEARNING_EXCHANGES - used, 0)
        )
        trusting = Blended(fits["plain"].parameters, fits["plain"].loss)
        if not self.correct:
            return trusting
        noisy, evidence = weigh_evidence(
            {name: (fit.parameters, fit.loss) for name, fit in fits.items()}
        )
        trusting, penalty = replace(trusting, evidence=evidence), states[Linear.name].penalty
        if evidence > MIN_EVIDENCE:
            fit = self._fit_stack(server, noisy, self._budget.first_stack)
            return Blended(fit.parameters, fit.loss, evidence, penalty=penalty)
        if learners > 1 or classes > MAX_CLASSES_FOR_FULL_T:
            return trusting
        like = {"counts": torch.zeros(classes, classes, dtype=torch.long)}
        counts = server.aggregate(self.count, like=like).tensors["counts"]
        on_trial = {**trusting.stack, "noise": estimate_transition(counts.float()).log()}
        return Blended(on_trial, math.inf, evidence, penalty=penalty, fallback=vars(trusting))

    def is_done(self, state: Blended) -> bool:
        return state.penalty is None

    def round(self, server: Server, state: Blended) -> Blended:
        state, is_stalled = self._refit(
            server, Blended(**checkpoints.on_device(vars(state), "cpu"))
        )
        if state.fallback is None:
            return state
        gain = state.fallback["loss"] - state.loss - state.stack["noise"].numel()
        if gain > max(MIN_TRIAL_GAIN * server.description.size, MIN_EVIDENCE):
            by_client = {**state.stack, "spread": torch.tensor([START_SPREAD])}
            fit = self._fit_stack(server, by_client, self._budget.stack)
            return replace(state, stack=fit.parameters, loss=fit.loss, evidence=gain, fallback=None)
        return Blended(**state.fallback) if is_stalled or server.round == self.rounds else state

    def finish(self, server: Server, state: Blended) -> Blended:
        message = self._models(self.states(server, state), state.stack)
        totals = server.aggregate(
            self.hand_over, message, like=zero_noise_counts(state.stack)
        ).tensors
        if state.evidence is not None:
            server.log("noise_evidence", state.evidence)
        finding = ""
        if "noise" in state.stack:
            rate = float(round_total(totals["expected_wrong"]) / totals["labels"].clamp(min=1))
            server.log("assumed_noise", rate)
            finding = ", and by allowing for wrong labels"
        self._announce(server, state, finding)
        output_transition = (
            rare_mistakes(round_total(totals["joint"])) if "joint" in totals else None
        )
        return replace(state, output_transition=output_transition)

    def evaluate(self, server: Server, state: Blended) -> None:
        model, description = self.classifier(server, state), server.description
        server.test(self.test, model)
        if server.round > self.rounds and (description.held_out or description.client_tests):
            server.aggregate(self.test_locally, model)

    def _refit(self, server: Server, state: Blended) -> tuple[Blended, bool]:
        """Fit the linear model through T, and then the stack. Also tell if that gained little."""
        assert state.penalty is not None
        states, linear = self.states(server, state), self._through_transition
        server.aggregate(self.predict, self._models(states, state.stack))
        start = {Linear.name: linear.restart(states[Linear.name], state.penalty)}
        refitted = fit_together(server, self.sum_up, {Linear.name: linear}, start)
        server.aggregate(self.predict, self._models(refitted))
        fit = self._fit_stack(server, state.stack, self._budget.stack)
        server.log("out_of_fold_loss", fit.loss / server.description.size)
        is_stalled = state.loss - fit.loss <= MIN_PROGRESS * server.description.size
        is_lowered = state.penalty < states[Linear.name].penalty
        if is_stalled:
            state = replace(state, penalty=None if is_lowered else state.penalty / PENALTY_FACTOR)
        if fit.loss < state.loss:
            state = replace(
                state, stack=fit.parameters, loss=fit.loss, linear=vars(refitted[Linear.name])
            )
        return state, is_stalled

    def _fit_stack(self, server: Server, start: Tensors, max_exchanges: int) -> FisherFit:
        return self._fit_stacks(server, {"stack": start}, max_exchanges)["stack"]

    def states(self, server: Server, state: Blended | None = None) -> dict[str, Any]:
        """Return each learner's state, with the linear model as this stage has refitted it."""
        states = super().states(server)
        if state and state.linear:
            states[Linear.name] = LinearFit(**checkpoints.on_device(state.linear, "cpu"))
        return states

    def _stack_weights(self, state: Blended) -> dict[str, Tensor]:
        weights = super()._stack_weights(state)
        if state.output_transition is not None:
            weights["transition"] = state.output_transition.cpu()
        return weights

    @property
    def _through_transition(self) -> Linear:
        linear = cast(Linear, self.learning.learners[0])
        target = NoisyClasses(linear.problem.description.num_classes)
        return replace(
            linear,
            problem=replace(linear.problem, target=target),
            max_evaluations=self._budget.linear,
            max_per_penalty=self._budget.linear,
        )

    # On a client. The first exchange of each round is `predict`, which fills its memory.

    @additive
    def predict(self, batch: ClientBatch, message: Message) -> None:
        """Work out the out-of-fold logits and, given a stack, each row's column of T."""
        rows, parts = self._rows(batch), unbundle(message)
        predictions = self._renew_predictions(batch, parts)
        if "stack" in parts:
            transitions = predictions.transitions(parts["stack"].tensors)
            log_columns = [
                select_log_columns(transition, client.train.labels, client.trusted)
                for transition, client in zip(transitions, batch.members, strict=True)
            ]
            rows.memory["noisy rows"] = rows.with_labels(torch.cat(log_columns).exp())

    @additive
    def weigh(self, batch: ClientBatch, message: Message) -> Message:
        """Return the loss, gradient and Fisher information of each stack in the message."""
        predictions: Predictions = self._rows(batch).memory["predictions"]
        return answer_each(message, lambda _, stack: predictions.statistics(stack.tensors))

    @additive
    def sum_up(self, batch: ClientBatch, message: Message) -> Message:
        """Return the linear model's loss and gradient through T."""
        rows, linear = self._rows(batch).memory["noisy rows"], self._through_transition
        reply = answer_each(message, lambda _, query: linear.statistics(rows, query))
        batch.member_row_count = rows.memory.get("unbatched sparse rows", 0)
        return reply

    @additive
    def count(self, batch: ClientBatch, message: Message) -> Message:
        """Count the linear model's out-of-fold predictions against the labels."""
        rows = self._rows(batch)
        logits = rows.memory["predictions"].out_of_fold[rows.is_counted, 0]
        return Message({"counts": confusion_counts(logits, rows.labels[rows.is_counted]).long()})

    @additive
    def hand_over(self, batch: ClientBatch, message: Message) -> Message:
        """Have each client keep its T and its out-of-fold logits, to audit its labels by."""
        parts = unbundle(message)
        predictions, stack = self._renew_predictions(batch, parts), parts["stack"].tensors
        outvoted = list(map(self._is_left_out, batch.members))
        return Message(save_for_audit(batch, predictions, stack, outvoted))

    def test(self, client: Client, message: Message) -> None:
        module = self.load_classifier(client, message)
        report_test(client, module, client.test, with_ranking=client.round > self.rounds)

    def test_locally(self, client: Client, message: Message) -> None:
        """Score the model on the client's held-out and test rows."""
        if not self._is_left_out(client):
            report_client_scores(client, self.load_classifier(client, message))

    def _is_left_out(self, client: Client) -> bool:
        return is_outvoted(client, self.outvoted_in or self.learning.name)

    def _rows(self, batch: ClientBatch) -> Rows:
        return batch.cached(
            "rows", lambda: Rows.of(batch, ~batch.repeat_per_row(self._is_left_out))
        )

    def _renew_predictions(self, batch: ClientBatch, models: Mapping[str, Message]) -> Predictions:
        """Only the linear model changes in this stage, so each other learner predicts once."""
        rows = self._rows(batch)
        rows.memory.get("outputs", {}).pop(Linear.name, None)
        clients = torch.repeat_interleave(torch.tensor(rows.sizes))
        is_checked = batch.concatenate(lambda client: client.trusted)
        labels = ClientLabels(rows.labels, clients, len(rows.sizes), rows.is_counted, is_checked)
        beliefs = batch.concatenate(self.beliefs_of) if self.beliefs_of else None
        rows.memory["predictions"] = Predictions(self._out_of_fold(batch, models), labels, beliefs)
        return rows.memory["predictions"]
