"""The stage that learns from checked rows how labels go wrong. See `noise/beliefs.py`.

The second model is fitted once without each fold of the checked rows, and once on all of them. The
folds that were left out decide how far to trust it, and whether a condition on the input helps.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.description.small_counts import MIN_COUNT, count_token_holders
from fedbeat.federation.aggregation.sparse_rows import sparse_rows
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.learners.exact import round_total
from fedbeat.learners.fisher import FisherFit, FisherScoring
from fedbeat.learners.rows import FOLDS
from fedbeat.methods.stages.auto.fitting import answer_each, bundle, fit_together, unbundle
from fedbeat.methods.stages.checks.rows import ClassifierStage, labelled_samples
from fedbeat.methods.stages.checks.second_model import DrawnRows, SecondModel, first_model_outputs
from fedbeat.noise import beliefs, conditions
from fedbeat.noise.beliefs import FirstModelOutputs
from fedbeat.noise.compact_logits import compress_logits
from fedbeat.noise.conditions import Condition

log = logging.getLogger(__name__)

MAX_EXCHANGES_PER_FIT, MAX_CONDITIONS = 25, 3
# A condition is kept if left-out checks gain so many nats by it.
MIN_GAIN = 2.0
# With this many checks, an outvoted client's beliefs are good enough to train on.
MIN_CHECKS_TO_RETURN = 20


@dataclass(frozen=True)
class Checking(Stage[SecondModel]):
    """Gives each row a belief, from the checks and the classifier of the stage `first`."""

    name: str
    first: ClassifierStage = field(compare=False)
    needs_every_client: bool = field(default=True, compare=False, kw_only=True)

    state_type = SecondModel

    @property
    def hands_over(self) -> Product:
        return "beliefs"

    # On the server

    def round(self, server: Server, state: SecondModel) -> SecondModel:
        server.aggregate(self.recall, self.first.classifier(server))
        model, loss = self._fit(server, [])
        candidates = self._candidates(server)
        while candidates and len(model.conditions) < MAX_CONDITIONS:
            if (condition := self._find_condition(server, model, candidates)) is None:
                break
            richer, richer_loss = self._fit(server, [*model.conditions, list(condition)])
            if richer_loss > loss - MIN_GAIN:
                break
            model, loss = richer, richer_loss
        return model

    def finish(self, server: Server, state: SecondModel) -> SecondModel:
        message = bundle({"first": self.first.classifier(server), "second": state.message})
        server.aggregate(self.hand_over, message)
        server.log("trust", state.trust)
        for condition in state.conditions:
            where = conditions.describe(Condition(*condition), server.description)
            log.info("The checks show that labels are wrong more often where %s.", where)
        return state

    def _fit(self, server: Server, chosen: list[Any]) -> tuple[SecondModel, float]:
        """Fit each fold's model under the conditions. Also return the loss of left-out checks."""
        size = beliefs.weight_count(server.description.num_classes, len(chosen))
        names = [str(fold) for fold in range(FOLDS + 1)]
        fitters = dict.fromkeys(names, FisherScoring(server.description.drawn, _standard_normal))
        starts = dict.fromkeys(names, FisherFit({"weights": torch.zeros(size)}))
        fits = fit_together(
            server, self.sum_up, fitters, starts, MAX_EXCHANGES_PER_FIT, conditions=chosen
        )
        weights = torch.stack([fits[name].parameters["weights"] for name in names])
        like = {"losses": torch.zeros(len(beliefs.TRUSTS), len(beliefs.SPREADS)).double()}
        totals = server.aggregate(self.validate, SecondModel(weights, chosen).message, like=like)
        losses = round_total(totals.tensors["losses"])
        row, column = divmod(int(losses.argmin()), len(beliefs.SPREADS))
        trust, spread = float(beliefs.TRUSTS[row]), float(beliefs.SPREADS[column])
        return SecondModel(weights, chosen, trust, spread), float(losses.min())

    def _candidates(self, server: Server) -> list[Condition]:
        """Return the conditions to search. A pixel or an encoder's feature means too little."""
        description = server.description
        if description.tokenizer and description.kind == "text":
            like = {"texts": torch.empty(description.tokenizer.size)}
            holders = server.aggregate(self.count_words, like=like).tensors["texts"]
            return conditions.word_conditions(holders)
        is_plain_vector = description.kind == "vector" and not description.encoder
        return conditions.vector_conditions(description) if is_plain_vector else []

    def _find_condition(
        self, server: Server, model: SecondModel, candidates: Sequence[Condition]
    ) -> Condition | None:
        """Search on all checks at once. Sums by fold would be of too few rows to hide any."""
        inputs, cuts, _ = map(torch.tensor, zip(*candidates, strict=True))
        message = bundle(
            {"second": model.message, "tried": Message({"inputs": inputs, "cuts": cuts})}
        )
        like = {"sums": torch.zeros(len(candidates) + 1, 3, dtype=torch.int32)}
        sums = server.aggregate(self.search, message, like=like).tensors["sums"]
        return conditions.best_condition(candidates, sums)

    # On a client. The first exchange is `recall`, which fills its memory.

    @additive
    def recall(self, batch: ClientBatch, message: Message) -> None:
        """Keep in memory the first model's outputs, and apart from them the drawn rows."""
        outputs = _memory(batch)["outputs"] = self._run_first_model(batch, message)
        pairs = zip(batch.members, outputs, strict=True)
        _memory(batch)["drawn"] = DrawnRows.join(
            [DrawnRows.of(client, *output) for client, output in pairs]
        )

    def count_words(self, client: Client, message: Message) -> Message:
        samples = labelled_samples(client)
        drawn = samples[client.checks(samples).is_drawn]
        holders = count_token_holders(drawn, None) if len(drawn) >= MIN_COUNT else {}
        counts = torch.tensor(list(holders.values()), dtype=torch.float32)
        return Message(sparse_rows("texts", torch.tensor(list(holders), dtype=torch.long), counts))

    @additive
    def sum_up(self, batch: ClientBatch, message: Message) -> Message:
        """Return the loss, gradient and Hessian of each fold's model."""
        drawn_rows, chosen = _memory(batch)["drawn"], message.scalars["conditions"]

        def statistics(fold: str, query: Message) -> Tensors:
            return drawn_rows.statistics(int(fold), chosen, query.tensors["weights"])

        return answer_each(message, statistics)

    @additive
    def validate(self, batch: ClientBatch, message: Message) -> Message:
        """Return the loss of left-out checks under each trust and each spread."""
        return Message(
            {"losses": _memory(batch)["drawn"].validation_losses(SecondModel.of(message))}
        )

    @additive
    def search(self, batch: ClientBatch, message: Message) -> Message:
        """Sum the residuals under each candidate."""
        parts = unbundle(message)
        tried = (parts["tried"].tensors[name].tolist() for name in ("inputs", "cuts"))
        candidates = list(map(Condition, *tried))
        sums = _memory(batch)["drawn"].residual_sums(SecondModel.of(parts["second"]), candidates)
        return Message({"sums": sums})

    @additive
    def hand_over(self, batch: ClientBatch, message: Message) -> None:
        """Have each client save its beliefs. After a restart, the first model runs again."""
        parts = unbundle(message)
        outputs = _memory(batch).pop("outputs", None) or self._run_first_model(
            batch, parts["first"]
        )
        second_model = SecondModel.of(parts["second"])
        for client in batch.members:
            first, is_outvoted = outputs.pop(0)  # Free each client's once it is saved.
            checks = client.checks(labelled_samples(client))
            log_beliefs = second_model.log_beliefs(client, first, is_outvoted)
            client.save(
                {
                    "beliefs": compress_logits(log_beliefs.float(), checks.labels),
                    "first_predictions": first.logits.argmax(1),
                    "outvoted": is_outvoted and int(checks.is_drawn.sum()) < MIN_CHECKS_TO_RETURN,
                }
            )

    def _run_first_model(
        self, batch: ClientBatch, message: Message
    ) -> list[tuple[FirstModelOutputs, bool]]:
        return [first_model_outputs(client, self.first, message) for client in batch.members]


def _memory(batch: ClientBatch) -> dict[str, Any]:
    return batch.cached("memory", dict)


def _standard_normal(parameters: Tensors) -> Tensor:
    return parameters["weights"].square().sum() / 2
