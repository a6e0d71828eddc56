"""The stage in which Auto's learners are fitted, all in the same exchanges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedbeat.errors import require
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.learners.learner import Learner
from fedbeat.learners.linear.inputs import inputs_by_client
from fedbeat.learners.linear.learner import LinearFit
from fedbeat.learners.rows import Rows
from fedbeat.methods.stages.auto.fitting import answer_each, fit_together
from fedbeat.methods.stages.outvoting import Voting, is_outvoted
from fedbeat.noise.contradiction import Parts
from fedbeat.runs import checkpoints

EXCHANGES_PER_ROUND, MAX_ROUNDS = 15, 60


@dataclass(frozen=True)
class Fits:
    """The learners so far.

    Args:
        fields: By learner, the fields of its state.
        has_voted: Whether the clients have judged their labels by the others'.
        rounds: Those that have been played.
    """

    fields: dict[str, dict[str, Any]]
    has_voted: bool = False
    rounds: int = 0

    def states_of(self, learners: Sequence[Learner[Any]]) -> dict[str, Any]:
        """Return each learner's state, on the CPU."""
        fields = checkpoints.on_device(self.fields, "cpu")
        return {learner.name: learner.state_type(**fields[learner.name]) for learner in learners}


def labelled_rows(batch: ClientBatch) -> Rows:
    """Return all of the batch's training rows, with their labels."""
    return Rows.of(batch, batch.repeat_per_row(lambda _: True))


@dataclass(frozen=True)
class Learning(Voting, Stage[Fits]):
    """Fits each learner once for every cross-validation fold, on the other folds.

    With `may_outvote`, clients vote after the first exchange, on the inputs of the linear model,
    which must be among the learners. The labels of an outvoted client then count for nothing.
    `make_rows` gives the rows to fit, with their targets.
    """

    name: str
    learners: Sequence[Learner[Any]] = field(compare=False)
    may_outvote: bool
    make_rows: Callable[[ClientBatch], Rows] = field(
        default=labelled_rows, compare=False, kw_only=True
    )

    state_type = Fits
    needs_every_client = True

    @property
    def rounds(self) -> int:
        return MAX_ROUNDS

    @property
    def max_rounds(self) -> int:
        exchanges = max(learner.max_exchanges for learner in self.learners)
        return math.ceil(exchanges / EXCHANGES_PER_ROUND) or MAX_ROUNDS

    @property
    def hands_over(self) -> Product | None:
        return None

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "learners": [learner.name for learner in self.learners]}

    # On the server

    def start(self, server: Server) -> Fits:
        server.require_plain_sums()
        return self._unfitted(server.seed)

    def round(self, server: Server, state: Fits) -> Fits:
        if not self.may_outvote or state.has_voted:
            return self._fit(server, state, EXCHANGES_PER_ROUND)
        is_first_round = not state.rounds
        if is_first_round:
            state = replace(self._fit(server, state, 1), rounds=0)
        fits = state.states_of(self.learners).values()
        linear = next((fit for fit in fits if isinstance(fit, LinearFit)), None)
        if linear is not None:
            context = Message.of_groups(terms=linear.terms).tensors
            ballot = self.hold_vote(server, server.clients, linear.width, linear.products, context)
            if ballot.stop_level and is_first_round:
                # Commit a round before stopping. The run is then bound to these sites and labels,
                # so that the same command can only ask for the same totals again.
                return replace(state, rounds=1)
            self.carry_out(server, ballot)
            state = self._unfitted(server.seed) if ballot.left_out else state
        return self._fit(server, replace(state, has_voted=True), EXCHANGES_PER_ROUND - 1)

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

    def _fit(self, server: Server, state: Fits, exchanges: int) -> Fits:
        learners, states = self._by_name, state.states_of(self.learners)
        states = fit_together(
            server, self.sum_up, learners, states, exchanges, has_voted=state.has_voted
        )
        for name, learner in learners.items():
            for metric, value in learner.metrics(states[name]).items():
                server.log(metric, value)
        fields = {name: vars(fit) for name, fit in states.items()}
        return replace(state, fields=fields, rounds=state.rounds + 1)

    # On a client

    @additive
    def sum_up(self, batch: ClientBatch, message: Message) -> Message:
        rows = self._rows(batch, message.scalars["has_voted"])
        reply = answer_each(
            message, lambda name, query: self._by_name[name].statistics(rows, query)
        )
        batch.member_row_count = rows.memory.get("unbatched sparse rows", 0)
        return reply

    def inputs_to_judge_by(self, batch: ClientBatch, message: Message) -> Sequence[Parts]:
        return inputs_by_client(self._rows(batch, False), message.group("terms"))

    def _rows(self, batch: ClientBatch, has_voted: bool) -> Rows:
        """Return the batch's rows. Those after the vote share the memory of those before it."""
        rows = batch.cached("rows", lambda: self.make_rows(batch))

        def without_outvoted() -> Rows:
            is_left_out = batch.repeat_per_row(lambda client: is_outvoted(client, self.name))
            return replace(rows, is_counted=~is_left_out)

        return batch.cached("counted rows", without_outvoted) if has_voted else rows

    @property
    def _by_name(self) -> dict[str, Learner[Any]]:
        return {learner.name: learner for learner in self.learners}
