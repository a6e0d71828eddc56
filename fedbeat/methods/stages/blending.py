"""The stage that stacks Auto's learners, through T if there is evidence of wrong labels.

There is evidence if a T explains the out-of-fold labels far better than their being true. That is
so where beliefs pile up short of certainty, or some clients' labels follow them much less than
others'. Only then has the stage rounds. Each fits the linear model through T, and T to that model.

A model that is fitted to the labels as they are can learn a regular mistake, and so hide it. So a
linear model on its own also gets rounds on trial, which count only if they gain a great deal. All
clients have one T in those, so that sicker patients at one gain nothing.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.learners.exact import round_total
from fedbeat.learners.linear.learner import PENALTY_FACTOR, Linear, LinearFit
from fedbeat.learners.rows import Rows
from fedbeat.learners.stacking import Predictions, StackFit, Stacking, equal_weights
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.diagnostics import report_shared_transition
from fedbeat.methods.stages.fitting import answer_each, bundle, fit_together, unbundle
from fedbeat.methods.stages.learning import EXCHANGES_PER_ROUND, Learning
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.methods.stages.scoring import report_client_scores, report_test
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.networks.stack import Stack
from fedbeat.noise.by_client import ClientLabels
from fedbeat.noise.compact_logits import compress_logits
from fedbeat.noise.evidence import (
    MAX_CLASSES_FOR_FULL_T,
    MIN_EVIDENCE,
    START_SPREAD,
    hypotheses,
    rare_mistakes,
    weigh_evidence,
)
from fedbeat.noise.likelihood import posterior, select_log_columns
from fedbeat.noise.noisy_classes import NoisyClasses
from fedbeat.noise.transition import (
    MIN_NOISE_RATE,
    confusion_counts,
    estimate_transition,
    uniform_transition,
)
from fedbeat.runs import checkpoints
from fedbeat.settings import plain

log = logging.getLogger(__name__)

# In nats a row: after a round that gains less, the next tries a lower penalty.
MIN_PROGRESS = 0.003
# In nats a row: what rounds on trial must gain, besides T's free numbers. A gain below this may
# only show that the classes are not quite linear.
MIN_TRIAL_GAIN = 0.03


class Effort(NamedTuple):
    """The most rounds, and the most exchanges of each fit in them."""

    rounds: int
    test: int
    first_stack: int
    linear: int
    stack: int


# A linear model on its own gains much from being fitted through T. Beside other learners it gains
# little, so that a whole fit can keep within 80 exchanges.
THOROUGH = Effort(rounds=15, test=60, first_stack=60, linear=300, stack=60)
BRIEF = Effort(rounds=2, test=10, first_stack=1, linear=3, stack=3)
# What the learners leave of so many exchanges, as they do on noisy labels, goes to the test.
LEARNING_BUDGET = 45


@dataclass(frozen=True)
class Blended:
    """The best stack so far.

    Args:
        stack: See `learners/stacking.py`.
        loss: Its out-of-fold loss over all rows.
        evidence: By how many nats T beat the labels taken as true, less its free numbers.
        linear: The fields of the linear model, once it has been fitted again through T.
        penalty: The linear model's in the next round, or None if there is to be none.
        fallback: While T is on trial, the fields of this state without it.
        kept_mistakes: At the end, the part of T that predictions still go through, [C, C].
    """

    stack: Tensors
    loss: float
    evidence: float | None = None
    linear: dict[str, Any] | None = None
    penalty: float | None = None
    fallback: dict[str, Any] | None = None
    kept_mistakes: Tensor | None = None


@dataclass(frozen=True)
class Blending(Stage[Blended]):
    """Stacks the learners of an earlier stage. With `correct`, the first must be `Linear`."""

    name: str
    learning: Learning = field(compare=False)
    correct: bool

    state_type = Blended
    needs_every_client = True

    @property
    def rounds(self) -> int:
        return self._effort.rounds

    @property
    def _effort(self) -> Effort:
        return THOROUGH if len(self.learning.learners) == 1 else BRIEF

    # On the server

    def start(self, server: Server) -> Blended:
        learners, classes = len(self.learning.learners), server.description.num_classes
        states = self._states(server)
        server.aggregate(self.predict, self._models(states))
        start = equal_weights(learners, classes)
        starts = {"plain": start} | (hypotheses(start) if self.correct else {})
        used = EXCHANGES_PER_ROUND * server.result(self.learning.name).rounds
        fits = self._fit_stacks(server, starts, self._effort.test + max(LEARNING_BUDGET - used, 0))
        trusting = Blended(fits["plain"].stack, fits["plain"].loss)
        if not self.correct:
            return trusting
        noisy, evidence = weigh_evidence(
            {name: (fit.stack, fit.loss) for name, fit in fits.items()}
        )
        trusting, penalty = replace(trusting, evidence=evidence), states[Linear.name].penalty
        if evidence > MIN_EVIDENCE:
            fit = self._fit_stack(server, noisy, self._effort.first_stack)
            return Blended(fit.stack, fit.loss, evidence, penalty=penalty)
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
            fit = self._fit_stack(server, by_client, self._effort.stack)
            return replace(state, stack=fit.stack, loss=fit.loss, evidence=gain, fallback=None)
        return Blended(**state.fallback) if is_stalled or server.round == self.rounds else state

    def finish(self, server: Server, state: Blended) -> Blended:
        message = self._models(self._states(server, state), state.stack)
        totals = server.aggregate(self.hand_over, message, like=_zero_counts(state.stack)).tensors
        server.log("out_of_fold_loss", state.loss / server.description.size)
        if state.evidence is not None:
            server.log("noise_evidence", state.evidence)
        finding = " They show no evidence of wrong labels." if self.correct else ""
        if "noise" in state.stack:
            wrong, rows = round_total(totals["wrong"]).tolist()
            rate = wrong / max(rows, 1)
            server.log("estimated_noise", rate)
            finding = f" They show that about {rate:.0%} of all are wrong, which is corrected for."
        weights = zip(state.stack["weights"].tolist(), self.learning.learners, strict=True)
        blend = " + ".join(f"{weight:.2f} × {learner.title}" for weight, learner in weights)
        log.info("Labels left out of training are best explained by %s.%s", blend, finding)
        kept_mistakes = rare_mistakes(round_total(totals["joint"])) if "joint" in totals else None
        return replace(state, kept_mistakes=kept_mistakes)

    def evaluate(self, server: Server, state: Blended) -> None:
        model, description = self._network(server, state), server.description
        server.test(self.test, model)
        if server.round > self.rounds and (description.held_out or description.client_tests):
            server.aggregate(self.test_own, model)

    def checkpoint(self, server: Server, state: Blended) -> dict[str, Any]:
        model = self._network(server, state)
        return module_checkpoint(self._module(model), model.tensors)

    def _refit(self, server: Server, state: Blended) -> tuple[Blended, bool]:
        """Fit the linear model through T, and then the stack. Also tell if that gained little."""
        assert state.penalty is not None
        states, learner = self._states(server, state), {Linear.name: self._through_transition}
        server.aggregate(self.predict, self._models(states, state.stack))
        start = {Linear.name: self._through_transition.restart(states[Linear.name], state.penalty)}
        refitted = fit_together(server, self.sum_up, learner, start)
        server.aggregate(self.predict, self._models(refitted))
        fit = self._fit_stack(server, state.stack, self._effort.stack)
        server.log("out_of_fold_loss", fit.loss / server.description.size)
        is_stalled = state.loss - fit.loss <= MIN_PROGRESS * server.description.size
        is_lowered = state.penalty < states[Linear.name].penalty
        penalty = state.penalty
        if is_stalled:
            state = replace(state, penalty=None if is_lowered else penalty / PENALTY_FACTOR)
        if fit.loss < state.loss:
            state = replace(
                state, stack=fit.stack, loss=fit.loss, linear=vars(refitted[Linear.name])
            )
        return state, is_stalled

    def _fit_stacks(
        self, server: Server, starts: Mapping[str, Tensors], max_exchanges: int
    ) -> dict[str, StackFit]:
        fitters = dict.fromkeys(starts, Stacking(server.description.size))
        states = {name: StackFit(start) for name, start in starts.items()}
        return fit_together(server, self.weigh, fitters, states, max_exchanges)

    def _fit_stack(self, server: Server, start: Tensors, max_exchanges: int) -> StackFit:
        return self._fit_stacks(server, {"stack": start}, max_exchanges)["stack"]

    def _states(self, server: Server, state: Blended | None = None) -> dict[str, Any]:
        """Return each learner's state, with the linear model as this stage has refitted it."""
        states = server.result(self.learning.name).states_of(self.learning.learners)
        if state and state.linear:
            states[Linear.name] = LinearFit(**checkpoints.on_device(state.linear, "cpu"))
        return states

    def _models(self, states: Mapping[str, Any], stack: Tensors | None = None) -> Message:
        learners = (learner for learner in self.learning.learners if learner.name in states)
        models = {learner.name: learner.model(states[learner.name]) for learner in learners}
        return bundle(models | ({"stack": Message(stack)} if stack else {}))

    def _network(self, server: Server, state: Blended) -> Message:
        """Return the weights of the final `Stack`, and as scalars its members' arguments."""
        states, members = self._states(server, state), []
        weights = {name: state.stack[name].float().cpu() for name in ("weights", "bias")}
        if state.kept_mistakes is not None:
            weights["transition"] = state.kept_mistakes.cpu()
        for index, learner in enumerate(self.learning.learners):
            arguments, member = learner.network(states[learner.name])
            members.append(arguments)
            weights |= {f"members.{index}.{name}": tensor for name, tensor in member.items()}
        weights = {f"network.{name}": tensor for name, tensor in weights.items()}
        return Message(weights, {"members": members})

    def _module(self, model: Message) -> Blueprint:
        """Return how to build the module whose weights `_network` gave."""
        pairs = zip(self.learning.learners, model.scalars["members"], strict=True)
        members = [Blueprint(learner.network_class, **arguments) for learner, arguments in pairs]
        stack = Blueprint(
            Stack,
            members=plain(members),
            num_classes=len(model.tensors["network.bias"]),
            has_transition="network.transition" in model.tensors,
        )
        return Blueprint(NoisyClassifier, network=stack)

    @property
    def _through_transition(self) -> Linear:
        linear = cast(Linear, self.learning.learners[0])
        target = NoisyClasses(linear.problem.description.num_classes)
        return replace(
            linear,
            problem=replace(linear.problem, target=target),
            max_evaluations=self._effort.linear,
            max_per_penalty=self._effort.linear,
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
        predictions: Predictions = self._rows(batch).memory["predictions"]
        return answer_each(message, lambda _, stack: predictions.statistics(stack.tensors))

    @additive
    def sum_up(self, batch: ClientBatch, message: Message) -> Message:
        rows, linear = self._rows(batch).memory["noisy rows"], self._through_transition
        reply = answer_each(message, lambda _, query: linear.statistics(rows, query))
        batch.member_row_count = rows.memory.get("member rows", 0)
        return reply

    @additive
    def count(self, batch: ClientBatch, message: Message) -> Message:
        rows = self._rows(batch)
        logits = rows.memory["predictions"].out_of_fold[rows.is_counted, 0]
        return Message({"counts": confusion_counts(logits, rows.labels[rows.is_counted]).long()})

    @additive
    def hand_over(self, batch: ClientBatch, message: Message) -> Message:
        """Have each client keep its T and its out-of-fold logits, to audit its labels by."""
        parts = unbundle(message)
        predictions, stack = self._renew_predictions(batch, parts), parts["stack"].tensors
        transitions = predictions.transitions(stack) if "noise" in stack else repeat(None)
        by_client = predictions.logits(stack).float().split(batch.sizes)
        sums = _zero_counts(stack)
        for client, logits, transition in zip(batch.members, by_client, transitions, strict=False):
            labels = client.train.labels
            if outvoted := is_outvoted(client, self.learning.name):
                client.report("outvoted", 1)
            if outvoted or transition is None:
                transition = uniform_transition(logits.shape[1], MIN_NOISE_RATE)
            else:
                is_unchecked = ~client.trusted
                belief = posterior(logits, select_log_columns(transition, labels))[is_unchecked]
                sums["wrong"][0] += belief.scatter(1, labels[is_unchecked, None], 0).sum()
                sums["wrong"][1] += len(labels)
                if "joint" in sums:
                    sums["joint"].index_add_(1, labels[is_unchecked], belief.T)
                report_shared_transition(client, transition)
            kept = compress_logits(logits, labels)
            client.save({"transition": transition, "out_of_fold": kept, "outvoted": outvoted})
        return Message(sums)

    def test(self, client: Client, message: Message) -> None:
        module = client.module(self._module(message), message.tensors)
        report_test(client, module, client.test, with_ranking=client.round > self.rounds)

    def test_own(self, client: Client, message: Message) -> None:
        if not is_outvoted(client, self.learning.name):
            report_client_scores(client, client.module(self._module(message), message.tensors))

    def _rows(self, batch: ClientBatch) -> Rows:
        def is_counted(client: Client) -> bool:
            return not is_outvoted(client, self.learning.name)

        return batch.cached("rows", lambda: Rows.of(batch, batch.repeat_per_row(is_counted)))

    def _renew_predictions(self, batch: ClientBatch, models: Mapping[str, Message]) -> Predictions:
        """Only the linear model changes in this stage, so each other learner predicts once."""
        rows = self._rows(batch)
        logits: dict[str, Tensor] = rows.remember("logits", dict)
        for learner in self.learning.learners:
            if learner.name == Linear.name or learner.name not in logits:
                logits[learner.name] = learner.out_of_fold(rows, models[learner.name]).double()
        clients = torch.repeat_interleave(torch.tensor(rows.sizes))
        is_trusted = batch.concatenate(lambda client: client.trusted)
        labels = ClientLabels(rows.labels, clients, len(rows.sizes), rows.is_counted, is_trusted)
        rows.memory["predictions"] = Predictions(torch.stack(list(logits.values()), 1), labels)
        return rows.memory["predictions"]


def _zero_counts(stack: Tensors) -> dict[str, Tensor]:
    """Return room for the wrong and all labels and, with a full T, for true classes by labels."""
    counts = {"wrong": torch.zeros(2, dtype=torch.float64)}
    if "noise" in stack and stack["noise"].ndim == 2:
        counts["joint"] = torch.zeros(stack["noise"].shape, dtype=torch.float64)
    return counts
