"""The stage that most methods are made of: clients train one model, and the server averages it.

With full participation, all clients score the new weights on their held-out rows after each round.
With partial participation, each client that trains first scores the weights that it was sent, so
nothing more travels. A round's `holdout_agreement` is then that of the previous round's weights,
and `keep_best` compares rounds on different clients. The final scores come from a share
`participation × rounds / 5` of the clients, and at least `participation`.
"""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from lightning import LightningModule

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.errors import UserError
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.client.vectorized import VectorizedTasks, vectorized_tasks
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server, Totals
from fedbeat.federation.stage import Product, Stage
from fedbeat.methods.stages.batched_mlps import batched_tasks
from fedbeat.methods.stages.building import build_seeded, module_checkpoint
from fedbeat.methods.stages.scoring import report_client_scores, report_holdout_score, report_test

log = logging.getLogger(__name__)

SCORE_NAMES = ("score", "held_out")
# A stage's final scores come from as many clients as train in one of every so many of its rounds.
ROUNDS_PER_FINAL_SCORE = 5


@dataclass(frozen=True)
class GlobalModel:
    """The server's state in an averaging stage.

    Args:
        weights: The mean of the clients' weights.
        variance: Their variance, where the stage asks for it and the round may be handed over.
        best: With `keep_best`, the weights, variance, round and score of the best round so far,
            and the sites that were absent from that score.
        members: The clients that may train, in a stage where not all may.
    """

    weights: Tensors
    variance: Tensors = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)


Model = TypeVar("Model", bound=GlobalModel)


@dataclass(frozen=True)
class Averaging(Stage[GlobalModel]):
    """Federated averaging of any LightningModule, weighted by the samples that each client used.

    Args:
        name: The stage's name.
        plan: Rounds, local work and optimiser.
        module: The module. It must also take an `optimizer`, which comes from the plan.
        after: Start from the weights of this stage, as far as their names match.
        keep_best: Hand over the round that did best on the clients' held-out labels.
        with_variance: Also hand over the variance of each weight among the clients.
        needs_every_client: Wait for an absent site, and do not go on without it. See `Stage`.
    """

    name: str
    plan: Plan
    module: Blueprint
    after: str | None = None
    keep_best: bool = False
    with_variance: bool = False
    needs_every_client: bool = field(default=False, compare=False, kw_only=True)

    state_type: ClassVar[type] = GlobalModel

    @property
    def rounds(self) -> int:
        return self.plan.rounds

    @property
    def hands_over(self) -> Product | None:
        return getattr(self.module.target, "product", "classifier")

    # On the server

    def start(self, server: Server) -> GlobalModel:
        if self.keep_best and not server.description.held_out:
            log.warning("No labels are held out, so %s hands over its last round.", self.name)
        module = build_seeded(self.build, server.description, server.seed)
        server.skip_frozen(module)
        weights = weights_of(module)
        earlier = server.result(self.after).weights if self.after else server.first_weights(weights)
        for name in weights.keys() & earlier.keys():
            weights[name] = earlier[name]
        try:
            return self.state_type(weights)
        except TypeError:  # A subclass's state needs more than weights, and its `start` adds that.
            return GlobalModel(weights)

    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        return self.average(server, state, server.choose(self.plan.participation))

    def average(self, server: Server, state: GlobalModel, clients: list[str]) -> GlobalModel:
        """Play one round with the given clients: equations 2, 6 and 8 of the FedBeat paper."""
        return self.aggregate(server, state, clients)[0]

    def aggregate(
        self,
        server: Server,
        state: Model,
        clients: list[str],
        message: Message | None = None,
        like: Tensors | None = None,
        numbers: Sequence[str] = (),
    ) -> tuple[Model, Totals]:
        """Play one round that sends and sums more than weights, as `Server.aggregate` does.

        The totals gain the scalar `holdout_score`, which is None if no held-out label was scored.
        """
        # Where only some clients train, they score the weights that they are sent before they
        # train. That saves sending the new weights to other clients, and lags by one round.
        scores_before_training = (
            self._scoring_share(server) < 1
            and server.round < self.rounds
            and type(self).holdout_score is Averaging.holdout_score
        )
        totals = server.aggregate(
            self.train,
            message,
            clients,
            weights=state.weights,
            like=like,
            numbers=["count", *numbers, *(SCORE_NAMES if scores_before_training else ())],
            with_variance=self.with_variance,
            before=self.validate if scores_before_training else None,
        )
        variance = totals.variance or state.variance
        new_state = replace(state, weights=totals.weights, variance=variance)
        if scores_before_training:
            score = _mean_score(totals)
            scored_state, scored_round = state, server.round - 1
        else:
            score = self.holdout_score(server, new_state.weights)
            scored_state, scored_round = new_state, server.round
        best = self.best_so_far(server, scored_state, scored_round, score)
        new_state = replace(new_state, best=best)
        return new_state, replace(totals, scalars={**totals.scalars, "holdout_score": score})

    def finish(self, server: Server, state: GlobalModel) -> GlobalModel:
        if not (best := state.best):
            return state
        server.log("chosen_round", best["round"])
        self.holdout_score(server, best["weights"])  # The logs then end on the chosen round.
        return replace(state, weights=best["weights"], variance=best["variance"], best={})

    def evaluate(self, server: Server, state: GlobalModel) -> None:
        description = server.description
        server.test(self.test, Message(state.weights))
        if server.round >= self.rounds and (description.client_tests or description.held_out):
            share = 1 if description.client_tests else self._scoring_share(server)
            clients = server.choose(share) if share < 1 else None
            server.aggregate(self.test_locally, Message(state.weights), clients)

    def checkpoint(self, server: Server, state: GlobalModel) -> dict[str, Any]:
        return module_checkpoint(self.module, state.weights, self.plan)

    def classifier(self, server: Server) -> Message:
        """Return the finished stage's weights, for `load_classifier` in a later stage."""
        return Message(server.result(self.name).weights)

    def holdout_score(self, server: Server, weights: Tensors) -> float | None:
        """Return the mean of `validate`'s score over held-out samples, or None without any."""
        if not server.description.held_out:
            return None
        clients = server.choose(self._scoring_share(server))
        totals = server.aggregate(self.validate, Message(weights), clients, numbers=SCORE_NAMES)
        return _mean_score(totals)

    def best_so_far(
        self, server: Server, state: GlobalModel, round: int, score: float | None
    ) -> dict[str, Any]:
        """Return `state.best`, or this round if it scores better at the same sites."""
        best = state.best
        if not (self.keep_best and round and score is not None):
            return best
        latest: dict[str, Any] = {
            "weights": state.weights,
            "variance": state.variance,
            "score": score,
            "round": round,
            "absent": server.absent_clients,
        }
        if best and best.get("absent", []) != latest["absent"]:
            score = self.holdout_score(server, best["weights"])
            best = {**best, "score": score, "absent": server.absent_clients}
        return latest if best.get("score") is None or latest["score"] >= best["score"] else best

    def _scoring_share(self, server: Server) -> float:
        """Return the share of clients that score held-out labels. It rises at a stage's end."""
        if not server.description.held_out:
            return 1
        factor = max(1, self.rounds / ROUNDS_PER_FINAL_SCORE) if server.round >= self.rounds else 1
        return min(1, self.plan.participation * factor)

    # On a client

    def build(self) -> LightningModule:
        """Return a new module, with the plan's optimiser."""
        try:
            inspect.signature(self.module.target).bind_partial(optimizer=None)
        except TypeError:
            raise UserError(
                f"{self.module.target.__name__} must take an argument `optimizer`, which the plan "
                "fills in: call it with the parameters in `configure_optimizers`."
            ) from None
        return self.module(optimizer=self.plan.optimizer_blueprint())

    def load_classifier(self, client: Client, message: Message) -> LightningModule:
        return client.module(self.build, message.tensors)

    def samples(self, client: Client) -> Samples:
        """Return the samples that the client trains on."""
        return client.train

    def train(self, client: Client, message: Message) -> Message:
        module = client.module(self.build, message.tensors)
        samples = self.samples(client)
        client.fit(module, samples, self.plan)
        return Message(weights_of(module), {"count": len(samples)})

    def validate(self, client: Client, message: Message) -> Message:
        """Sum a score over the held-out samples. A higher score is better."""
        module = client.module(self.build, message.tensors)
        score = report_holdout_score(client, module)
        return Message(scalars={"score": score, "held_out": len(client.holdout)})

    def test(self, client: Client, message: Message) -> None:
        module = client.module(self.build, message.tensors)
        report_test(client, module, client.test, with_ranking=client.round >= self.rounds)
        if client.round >= self.rounds:
            client.run_test_hooks(module, self.plan)

    def test_locally(self, client: Client, message: Message) -> None:
        """Score the finished model on the client's own test and held-out samples."""
        report_client_scores(
            client, client.module(self.build, message.tensors), with_agreement=False
        )


@vectorized_tasks.register
def _stacking(stage: Averaging, description: Description) -> VectorizedTasks | None:
    """Let small clients train in batched products, unless a subclass changes what they do."""
    client_steps = ("build", "samples", "train", "validate")
    if any(getattr(type(stage), name) is not getattr(Averaging, name) for name in client_steps):
        return None
    return batched_tasks(stage.module, stage.build, stage.plan, description)


def _mean_score(totals: Totals) -> float | None:
    score, held_out = (totals.scalars[name] for name in SCORE_NAMES)
    return score / held_out if held_out else None
