"""Weighing and calibrating the candidates on out-of-fold predictions, through T if there is one.

T is kept only if it explains the labels far better, as it does where beliefs pile up short of
certainty, or where some clients' labels follow them much less than others'. Only then has the stage
rounds. Each fits the linear model through T, and T to the new model, as JointTransition does.

A model that is fitted to the labels as they are can learn a regular mistake, and so hide it. So a
linear model on its own also gets rounds on trial, which count only if they gain a great deal.
They start from counts of predictions against labels. All clients have one T in them, so that sicker
patients at one gain nothing.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import Cohort, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.blend import exact
from fedbeat.methods.stages.blend import mixture as mixtures
from fedbeat.methods.stages.blend.assembling import blended, module_of
from fedbeat.methods.stages.blend.candidates import Candidates
from fedbeat.methods.stages.blend.regression import Regression, slope
from fedbeat.methods.stages.blend.rows import raise_cache_lost
from fedbeat.methods.stages.blend.trees import Forests
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.diagnostics import report_table
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.methods.stages.scoring import report_own, report_test
from fedbeat.modules.abridged_logits import abridged
from fedbeat.modules.beliefs import even_transition, posterior
from fedbeat.modules.joint_classifier import label_counts, transition_of

log = logging.getLogger(__name__)

MOST_ROUNDS = 15
# In nats over all samples: what T must gain, besides one for each of its free numbers.
EVIDENCE = 2.0
# In nats a sample: after a round that gains less, the next tries a lower penalty.
PROGRESS = 0.003
# In nats a sample: what rounds on trial must gain, besides T's free numbers. A gain below this may
# only show that the classes are not quite linear.
TRIAL_GAIN = 0.03
# Up to the first, each entry of T is fitted. Up to the second, it is if that gains enough.
FEW_CLASSES, MANY_CLASSES = 30, 100
FIRST_NOISE = 0.15
# Without evidence of noise, the audit still ranks labels, as if this share were wrong.
LEAST_NOISE = 0.005


@dataclass(frozen=True)
class Blended:
    """The best blend so far.

    Args:
        linear: The fields of its `Regression`, or none.
        mixture: See `mixture`.
        loss: Its out-of-fold loss over all samples.
        evidence: By how many nats T beat the labels taken as true, less its free numbers.
        penalty: For the next round, or None if there is to be none.
        fallback: While T is on trial, the fields of the blend without it.
    """

    linear: dict[str, Any]
    mixture: Tensors
    loss: float
    evidence: float | None = None
    penalty: float | None = None
    fallback: dict[str, Any] | None = None


@dataclass(frozen=True)
class Blending(Stage[Blended]):
    name: str
    with_linear: bool
    with_trees: bool
    correct: bool

    state_type = Blended
    needs_every_client = True

    @property
    def rounds(self) -> int:
        return MOST_ROUNDS

    # On the server

    def start(self, server: Server) -> Blended:
        linear = server.result("vote").best if self.with_linear else {}
        server.aggregate(self.predict, _models(linear, self._forests(server)))
        count, classes = self.with_linear + self.with_trees, server.description.num_classes
        plain, loss = mixtures.fitted(server, self.weigh, mixtures.plain_start(count, classes))
        if not self.correct:
            return Blended(linear, plain, loss)
        noisy, evidence = self._tested(server, plain)
        if evidence > EVIDENCE:
            noisy, loss = mixtures.fitted(server, self.weigh, noisy)
            return Blended(linear, noisy, loss, evidence, linear.get("penalty"))
        trusting = Blended(linear, plain, loss, evidence)
        if self.with_trees or classes > MANY_CLASSES:
            return trusting
        like = {"counts": torch.zeros(classes, classes, dtype=torch.long)}
        counts = server.aggregate(self.count, like=like).tensors["counts"]
        counted = {**plain, "noise": transition_of(counts.float()).log()}
        return Blended(linear, counted, math.inf, evidence, linear["penalty"], vars(trusting))

    def is_done(self, state: Blended) -> bool:
        return state.penalty is None

    def round(self, server: Server, state: Blended) -> Blended:
        state = self._refitted(server, state)
        if state.fallback is None:
            return state
        described = server.description
        gain = state.fallback["loss"] - state.loss - state.mixture["noise"].numel()
        if gain > max(TRIAL_GAIN * described.size, EVIDENCE):
            mixture, loss = mixtures.fitted(server, self.weigh, mixtures.with_spread(state.mixture))
            return replace(state, mixture=mixture, loss=loss, evidence=gain, fallback=None)
        is_over = state.penalty != state.linear["penalty"] or server.round == self.rounds
        return Blended(**state.fallback) if is_over else state

    def finish(self, server: Server, state: Blended) -> Blended:
        message = _models(state.linear, self._forests(server), state.mixture)
        like = {"wrong": torch.zeros(2, dtype=torch.long)}
        wrong, rows = server.aggregate(self.hand_over, message, like=like).tensors["wrong"].tolist()
        server.log("out_of_fold_loss", state.loss / server.description.size)
        if state.evidence is not None:
            server.log("noise_evidence", state.evidence)
        names = ["the linear model"] * self.with_linear + ["boosted trees"] * self.with_trees
        shares = zip(state.mixture["shares"].tolist(), names, strict=True)
        noise = " They show no evidence of wrong labels." * self.correct
        if "noise" in state.mixture:
            server.log("estimated_noise", rate := wrong * exact.UNIT / max(rows, 1))
            noise = f" They show that about {rate:.0%} of all are wrong, which is corrected for."
        blend = " + ".join(f"{share:.2f} × {name}" for share, name in shares)
        log.info("Labels left out of training are best explained by %s.%s", blend, noise)
        return replace(state)  # Another object, so that it is evaluated.

    def evaluate(self, server: Server, state: Blended) -> None:
        model = self._model(server, state)
        server.test(self.test, model)
        described = server.description
        if server.round > self.rounds and (described.held_out or described.client_tests):
            server.aggregate(self.test_own, model)

    def checkpoint(self, server: Server, state: Blended) -> dict[str, Any]:
        model = self._model(server, state)
        return module_checkpoint(module_of(model), model.tensors)

    def _refitted(self, server: Server, state: Blended) -> Blended:
        assert state.penalty is not None
        server.aggregate(self.predict, _models(state.linear, self._forests(server), state.mixture))
        new = Regression(**state.linear).refitted(server, self.slope, state.penalty)
        server.aggregate(self.predict, new.message(with_terms=False))
        mixture, loss = mixtures.fitted(server, self.weigh, state.mixture)
        server.log("out_of_fold_loss", loss / server.description.size)
        has_gained = state.loss - loss > PROGRESS * server.description.size
        is_lower = state.penalty < state.linear["penalty"]
        penalty = state.penalty if has_gained else None if is_lower else state.penalty / 10**0.5
        if loss >= state.loss:
            return replace(state, penalty=penalty)
        return replace(state, linear=vars(new), mixture=mixture, loss=loss, penalty=penalty)

    def _tested(self, server: Server, plain: Tensors) -> tuple[Tensors, float]:
        """A mixture with T, and the evidence for it.

        Here each client has class shares of its own, so that sicker patients are no evidence.
        """
        beside, classes = Message.of_groups(plain=plain).tensors, len(plain["bias"])

        def fit(start: Tensors) -> tuple[Tensors, float]:
            return mixtures.fitted(server, self.weigh, start, beside)

        trusting, loss = fit({**plain, "own_shares": torch.ones(1)})
        noisy, even_loss = fit(mixtures.with_even_noise(trusting, FIRST_NOISE))
        evidence = loss - even_loss - 2
        if classes <= MANY_CLASSES:
            full, full_loss = fit(mixtures.with_full_noise(noisy))
            full_evidence = loss - full_loss - classes * (classes - 1) - 1
            noisy = full if classes <= FEW_CLASSES or full_evidence > evidence else noisy
            evidence = max(evidence, full_evidence)
        return {name: each for name, each in noisy.items() if name != "own_shares"}, evidence

    def _forests(self, server: Server) -> Forests | None:
        return server.result("trees") if self.with_trees else None

    def _model(self, server: Server, state: Blended) -> Message:
        linear = Regression(**state.linear) if state.linear else None
        return blended(server.description, state.mixture, linear, self._forests(server))

    # On a client

    @additive
    def predict(self, cohort: Cohort, message: Message) -> None:
        """With a mixture, each client also works out its T, for `slope`."""
        own = cohort.cached("candidates", lambda: Candidates(cohort))
        own.renew(cohort, message, self.with_linear)
        if mixture := message.group("mixture"):
            own.settle(mixture)

    @additive
    def weigh(self, cohort: Cohort, message: Message) -> Message:
        own: Candidates = cohort.cached("candidates", raise_cache_lost)
        plain = message.group("plain")
        shifts = cohort.cached("shifts", lambda: own.shifts(plain)) if plain else None
        return mixtures.slope(message.weights, own.logits, own.labels, shifts)

    @additive
    def count(self, cohort: Cohort, message: Message) -> Message:
        own: Candidates = cohort.cached("candidates", raise_cache_lost)
        logits, labels = own.logits[own.labels.is_counted, 0], own.labels.counted
        return Message({"counts": label_counts(logits, labels).long()})

    @additive
    def slope(self, cohort: Cohort, message: Message) -> Message:
        own: Candidates = cohort.cached("candidates", raise_cache_lost)
        columns = raise_cache_lost() if own.columns is None else own.columns
        return slope(cohort, message, own.labels.is_counted, columns)

    @additive
    def hand_over(self, cohort: Cohort, message: Message) -> Message:
        """Each client keeps its T and its samples' out-of-fold logits, to audit its labels by."""
        own = cohort.cached("candidates", lambda: Candidates(cohort))
        own.renew(cohort, message, self.with_linear)
        mixture, wrong = message.group("mixture"), torch.zeros(2, dtype=torch.long)
        for client, logits, transition in zip(cohort.members, *own.judged(mixture), strict=True):
            labels = client.train.labels
            if outvoted := is_outvoted(client, "vote"):
                client.report("outvoted", 1)
            if outvoted or transition is None:
                transition = even_transition(logits.shape[1], LEAST_NOISE)
            else:
                belief = posterior(logits, transition.T[labels].log()).scatter(
                    1, labels[:, None], 0
                )
                wrong[0] += exact.total(belief[~client.trusted].flatten())
                wrong[1] += len(labels)
                report_table(client, transition)
            kept = abridged(logits, labels)
            client.save({"transition": transition, "out_of_fold": kept, "outvoted": outvoted})
        return Message({"wrong": wrong})

    def test(self, client: Client, message: Message) -> None:
        module = client.module(module_of(message), message.tensors)
        report_test(client, module, client.test, with_ranking=client.round > self.rounds)

    def test_own(self, client: Client, message: Message) -> None:
        if not is_outvoted(client, "vote"):
            report_own(client, client.module(module_of(message), message.tensors))


def _models(
    linear: dict[str, Any], forests: Forests | None, mixture: Tensors | None = None
) -> Message:
    trees = {"binning": forests.binning, "trees": forests.best} if forests else {}
    groups = Message.of_groups(**trees, mixture=mixture or {}).tensors
    return Message({**(Regression(**linear).message().tensors if linear else {}), **groups})
