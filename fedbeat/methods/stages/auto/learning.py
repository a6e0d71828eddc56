"""The stage in which Auto's learners are fitted, all in the same exchanges."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fedbeat.errors import require
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.learners.learner import Learner
from fedbeat.learners.rows import FOLDS, Rows
from fedbeat.methods.stages import outvoting
from fedbeat.methods.stages.auto.fitting import answer_each, bundle, fit_together, unbundle
from fedbeat.runs import checkpoints

EXCHANGES_PER_ROUND, MAX_ROUNDS = 15, 60


@dataclass(frozen=True)
class Fits:
    """The learners so far.

    Args:
        fields: By learner, the fields of its state.
        has_voted: Whether the clients have checked their labels against the first learner.
        rounds: Those that the learners have taken since they last started.
    """

    fields: dict[str, dict[str, Any]]
    has_voted: bool = False
    rounds: int = 0

    def states_of(self, learners: Sequence[Learner[Any]]) -> dict[str, Any]:
        """Return each learner's state, on the CPU."""
        fields = checkpoints.on_device(self.fields, "cpu")
        return {learner.name: learner.state_type(**fields[learner.name]) for learner in learners}


@dataclass(frozen=True)
class Learning(outvoting.Doubting, Stage[Fits]):
    """Fits each learner once for every cross-validation fold, on the other folds.

    With `may_outvote`, clients then judge their labels by the first learner. If that changes whose
    labels count, all learners start again.
    """

    name: str
    learners: Sequence[Learner[Any]] = field(compare=False)
    may_outvote: bool

    state_type = Fits
    needs_every_client = True

    @property
    def rounds(self) -> int:
        return MAX_ROUNDS

    @property
    def hands_over(self) -> Product | None:
        return None

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "learners": [learner.name for learner in self.learners]}

    # On the server

    def start(self, server: Server) -> Fits:
        server.require_plain_sums()
        if self.may_outvote:
            self.raise_doubts(server)
        return self._unfitted(server.seed)

    def round(self, server: Server, state: Fits) -> Fits:
        learners, states = self._by_name, state.states_of(self.learners)
        states = fit_together(
            server, self.sum_up, learners, states, EXCHANGES_PER_ROUND, has_voted=state.has_voted
        )
        for name, learner in learners.items():
            for metric, value in learner.metrics(states[name]).items():
                server.log(metric, value)
        fields = {name: vars(fit) for name, fit in states.items()}
        state = replace(state, fields=fields, rounds=state.rounds + 1)
        if self.may_outvote and not state.has_voted and self._are_fitted(state):
            has_changed = self._hold_vote(server, states[self.learners[0].name])
            return replace(self._unfitted(server.seed) if has_changed else state, has_voted=True)
        return state

    def is_done(self, state: Fits) -> bool:
        return self._are_fitted(state)

    def finish(self, server: Server, state: Fits) -> Fits:
        require(
            self._are_fitted(state),
            f"A learner still has a query after {MAX_ROUNDS * EXCHANGES_PER_ROUND} exchanges. Its "
            "`query` must return None once it is fitted.",
        )
        return state

    def _unfitted(self, seed: int) -> Fits:
        return Fits({learner.name: vars(learner.start(seed)) for learner in self.learners})

    def _are_fitted(self, state: Fits) -> bool:
        states = state.states_of(self.learners)
        return all(learner.query(states[learner.name], False) is None for learner in self.learners)

    def _hold_vote(self, server: Server, first_state: Any) -> bool:
        """Return whether other clients are left out from now on than were so far."""
        message = bundle({"model": self.learners[0].model(first_state)})
        like = {"changed": torch.tensor(0)}
        changed = int(server.aggregate(self.vote, message, like=like).tensors["changed"])
        if outvoting.keeps_everyone(server.description):
            outvoting.warn_of_contradictions(server, changed)
            return False
        return changed > 0

    # On a client

    @additive
    def sum_up(self, batch: ClientBatch, message: Message) -> Message:
        rows = self._rows(batch, message.scalars["has_voted"])
        reply = answer_each(
            message, lambda name, query: self._by_name[name].statistics(rows, query)
        )
        batch.member_row_count = rows.memory.get("unbatched sparse rows", 0)
        return reply

    @additive
    def vote(self, batch: ClientBatch, message: Message) -> Message:
        judge, changed = self.learners[0], 0
        logits = judge.out_of_fold(self._rows(batch, False), unbundle(message)["model"])
        for client, client_logits in zip(batch.members, logits.split(batch.sizes), strict=True):
            was_doubted = outvoting.is_doubted(client, self.name)
            is_outvoted = outvoting.judge(client, client_logits, was_doubted, FOLDS)
            if (is_outvoted or was_doubted) and not outvoting.keeps_everyone(client.description):
                client.save({"outvoted": is_outvoted})
            changed += is_outvoted != was_doubted
        return Message({"changed": torch.tensor(changed)})

    def _rows(self, batch: ClientBatch, has_voted: bool) -> Rows:
        sits_out = outvoting.is_outvoted if has_voted else outvoting.is_doubted
        return batch.cached(
            "rows",
            lambda: Rows.of(
                batch, batch.repeat_per_row(lambda client: not sits_out(client, self.name))
            ),
            version=has_voted,
        )

    @property
    def _by_name(self) -> dict[str, Learner[Any]]:
        return {learner.name: learner for learner in self.learners}
