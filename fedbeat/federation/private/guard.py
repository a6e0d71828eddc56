"""All that leaves a client in a private run passes here. It trusts nothing that it is sent."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Tally
from fedbeat.federation.protocol import METRICS, ORDER, REFUSAL, TALLY, Call
from fedbeat.files import append_csv
from fedbeat.privacy import sparse
from fedbeat.privacy.accountant import Budget
from fedbeat.privacy.fixed_point import Words
from fedbeat.privacy.ledger import Ledger
from fedbeat.privacy.masks import (
    AGREE,
    CHECK,
    MASKED,
    OFFER,
    Identity,
    Party,
    hash_question,
)
from fedbeat.privacy.noise import Bounded, secret_normal
from fedbeat.privacy.options import Withheld
from fedbeat.privacy.terms import Terms
from fedbeat.runs.run import client_folder

log = logging.getLogger(__name__)

FOLDER, LEDGER = "privacy", "ledger.sqlite"

# Runs the task on a message. Its second argument says what the reply is to be summed as.
Work = Callable[[Message, Mapping[str, Any]], Message]


@dataclass
class Guard:
    """One client's end.

    Args:
        run_dir: Where its own metrics go.
        identity: With it, keys are signed and checked.
        limit: What the site allows all runs on its data together.
        shares_noise: False if it adds all of the noise, even to a secure sum.
    """

    name: str
    terms: Terms
    ledger: Ledger
    run_dir: Path
    identity: Identity | None = None
    limit: Budget | None = None
    shares_noise: bool = True
    _party: Party | None = None
    _leaves: tuple[str, sparse.Leaves] = ("", {})
    _unsent: dict[tuple[str, int], dict[int, Any]] = field(default_factory=dict)

    def answer(self, call: Call, message: Message, work: Work) -> Message:
        try:
            reply = (self._step if call.step else self._unmasked)(call, message, work)
        except Exception as error:
            self._party = None
            if not isinstance(error, Withheld):
                raise
            return Message(scalars={REFUSAL: str(error)})
        return replace(reply, scalars={**reply.scalars, METRICS: {}})

    def _unmasked(self, call: Call, message: Message, work: Work) -> Message:
        """Nothing at all, but for a release that has the whole of its noise."""
        if call.noise and not self.terms.privacy.secure:
            return Message(self._noised(call, message, work))
        try:
            self._work(call, message, work)
        except Exception:
            if not self.terms.privacy.epsilon:
                raise
            log.exception("%s failed. Even that is not sent, since it has no noise.", call.task)
        return Message()

    def _step(self, call: Call, message: Message, work: Work) -> Message:
        """Take one of the steps of `party`."""
        if call.step == OFFER and self.terms.privacy.secure:
            self._party = Party(self.name, self.terms, call.moment, self.identity)
            return Message(scalars={"content": self._party.offer()})
        if self._party is None or call.step not in (AGREE, MASKED):
            raise Withheld("has no keys for this secure sum. It has restarted, or missed a step.")
        if call.step == AGREE:
            self._party.agree(message.scalars["content"])
            return Message()
        question_hash = hash_question(call, message)
        words = Words.of({**self._terms(call, message, work), CHECK: torch.tensor(0)})
        self._party.mask(words, question_hash)
        return Message(vars(words))

    def _terms(self, call: Call, message: Message, work: Work) -> Tensors:
        """This client's part of a secure sum."""
        if self.terms.privacy.epsilon:
            return self._noised(call, message, work)
        if "sparse" not in (order := message.scalars.get(ORDER, {})):
            return self._work(call, message, work).tensors
        part, label = order["sparse"], f"{call.stage} {call.round}.{call.exchange}"
        if part == "size" or self._leaves[0] != label:
            is_tally = call.task == TALLY
            own = self._tally(call, order) if is_tally else self._work(call, message, work).scalars
            self._leaves = label, sparse.leaves_of(own)
        leaves = self._leaves[1]
        if part == "holders":
            return {part: torch.tensor([key in leaves for key in order["keys"]]).long()}
        if part == "values":
            return {part: sparse.values_of(leaves, order["keys"])}
        pieces = list(sparse.pieces_of(leaves))
        if part == "size":
            return {part: torch.tensor(len(pieces))}
        return {part: sparse.table_of(pieces, order["cells"])}

    def _noised(self, call: Call, message: Message, work: Work) -> Tensors:
        """A question that comes again gets the same answer, since a new one would cost again."""
        if not (self.terms.privacy.epsilon and 0 < call.noise < math.inf):
            raise Withheld("sends nothing without noise.")
        shares = self.terms.privacy.noise_shares(len(self.terms.sites)) if self.shares_noise else 1
        deviation = call.noise / shares**0.5
        question = _ledger_key(call, message, deviation)
        for enough in dict.fromkeys([deviation, max(deviation, self._former_deviation(call))]):
            earlier = self.ledger.reply_to(_ledger_key(call, message, enough), call.round)
            if earlier is not None:
                return earlier
        if not isinstance(reply := self._work(call, message, work), Bounded):
            raise Withheld(f"has no bound on what one row can change in {call.task}.")
        noised = {
            name: (each.cpu().double() + deviation * secret_normal(each.shape)).float().contiguous()
            for name, each in reply.tensors.items()
        }
        release = call.noise, reply.rate
        self.ledger.spend(question, call.round, release, noised, self.terms.budget, self.limit)
        return noised

    def _former_deviation(self, call: Call) -> float:
        """Return the noise of a reply stored up to version 0.2, when a fifth could be missing."""
        privacy, sites = self.terms.privacy, len(self.terms.sites)
        present = max(privacy.min_sites, sites - max(1, sites // 5))
        return call.noise / privacy.noise_shares(present) ** 0.5

    def _work(self, call: Call, message: Message, work: Work) -> Message:
        """Run the task, and keep its metrics here."""
        scalars = dict(message.scalars)
        order = scalars.pop(ORDER, {})
        reply = work(Message(message.tensors, scalars), order)
        if METRICS in reply.scalars:
            moment, counts = (call.stage, call.round), reply.scalars[METRICS]
            self._unsent = {moment: self._unsent.get(moment, {})}
            self._unsent[moment][call.exchange] = counts
            (tally := Tally()).add(counts)
            own = tally.metrics().overall.items()
            rows = [
                {"stage": call.stage, "round": call.round, "name": n, "value": v} for n, v in own
            ]
            append_csv(client_folder(self.run_dir / FOLDER, self.name) / "metrics.csv", rows)
        return reply

    def _tally(self, call: Call, order: Mapping[str, Any]) -> dict[str, Any]:
        """Its metrics of the exchanges that the order names."""
        unsent, tally = self._unsent.get((call.stage, call.round), {}), Tally()
        for exchange in order["exchanges"]:
            if exchange not in unsent:
                raise Withheld("has restarted, and lost this round's metrics.")
            tally.add(unsent[exchange])
        return {n: {"total": total, "count": count} for n, (total, count) in tally.counts.items()}


def _ledger_key(call: Call, message: Message, deviation: float) -> str:
    return json.dumps([call.stage, call.exchange, call.task, deviation, message.scalars])
