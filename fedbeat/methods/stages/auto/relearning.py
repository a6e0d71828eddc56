"""Auto's two stages once more, on the beliefs that follow from checked labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import Tensor

from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.learners.learner import Learner
from fedbeat.learners.linear.learner import Linear
from fedbeat.learners.rows import Rows
from fedbeat.methods.stages.auto.blending import Blending
from fedbeat.methods.stages.auto.learning import Fits, Learning
from fedbeat.methods.stages.checks.assessing import Assess
from fedbeat.methods.stages.checks.checking import Checking
from fedbeat.methods.stages.checks.rows import load_beliefs, weighted_beliefs
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.noise.saved_state import CHECKS


@dataclass(frozen=True)
class Relearning(Learning):
    """Fits the learners again, starting from the linear model of the stage `first`."""

    first: Blending = field(compare=False)

    def start(self, server: Server) -> Fits:
        """Go on from the first linear model, and keep its penalty.

        Beliefs hold what that model has learnt from other folds' labels, so out-of-fold beliefs
        would reward too weak a penalty.
        """
        linear = cast(Linear, self.learners[0])
        fit = self.first.states(server, server.result(self.first.name))[linear.name]
        return Fits(
            super().start(server).fields | {linear.name: vars(linear.restart(fit, fit.penalty))}
        )


def _rows_with_weighted_beliefs(batch: ClientBatch) -> Rows:
    """Return the rows for learners whose target is `BelievedClasses`."""
    is_left_out = batch.repeat_per_row(lambda client: is_outvoted(client, CHECKS))
    return replace(Rows.of(batch, ~is_left_out), labels=batch.concatenate(weighted_beliefs))


def _training_beliefs(client: Client) -> Tensor:
    return load_beliefs(client)[: len(client.train)]


def relearning_stages(first: Blending, learners: Sequence[Learner[Any]]) -> list[Stage[Any]]:
    """Return the stages that follow `blend` if enough drawn rows have been checked."""
    linear, *others = learners
    assert isinstance(linear, Linear)
    linear = replace(linear, max_per_penalty=linear.max_evaluations)
    learning = Relearning(
        "relearn",
        [linear, *others],
        may_outvote=False,
        first=first,
        make_rows=_rows_with_weighted_beliefs,
    )
    # Stacking on the plain beliefs calibrates the learners to the true classes.
    blending = Blending(
        "reblend", learning, correct=False, beliefs_of=_training_beliefs, outvoted_in=CHECKS
    )
    return [Checking(CHECKS, first), learning, blending, Assess("assess", blending)]
