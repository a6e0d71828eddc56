"""The server of a private run. Stages use it as any other, and it sees only totals."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.updates import NewWeights
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Metrics
from fedbeat.federation.privacy.budget import epsilon_of
from fedbeat.federation.privacy.summands import Request, Summands
from fedbeat.federation.privacy.sums import Sums
from fedbeat.federation.protocol import ORDER, TALLY, Call, TooFewReplies
from fedbeat.federation.server import Server, Task, Totals

log = logging.getLogger(__name__)

# Where the stage's memory keeps its noised releases.
RELEASES = "(releases)"


def server_of(
    federation: Federation, stage: str, round: int, memory: dict[str, Any] | None = None
) -> Server:
    return (PrivateServer if federation.terms else Server)(federation, stage, round, memory)


class PrivateServer(Server):
    def __init__(
        self, federation: Federation, stage: str, round: int, memory: dict[str, Any] | None = None
    ) -> None:
        super().__init__(federation, stage, round, memory)
        assert federation.terms is not None
        self.terms = federation.terms
        self._sums = Sums(self.terms, federation.transport, self._exchanges.note)
        # By client, the exchanges whose metrics it still holds.
        self._untallied: dict[str, list[int]] = defaultdict(list)
        self._has_lost_any = False

    def aggregate(
        self,
        task: Task,
        message: Message | None = None,
        clients: Iterable[str] | None = None,
        *,
        weights: Tensors | None = None,
        like: Tensors | None = None,
        numbers: Sequence[str] = (),
        with_variance: bool = False,
        before: Task | None = None,
        average_by: Mapping[str, float] | None = None,
    ) -> Totals:
        weights, like, message = weights or {}, like or {}, message or Message()
        call = self._call(task, weights=len(weights), before=before.__name__ if before else "")
        if not (weights or like or numbers):
            return Totals({}, {}, {}, {}, self._total(call, message, clients, {})[1])
        new = NewWeights(weights, self._federation.aggregation, with_variance=False)
        layout = {name: (str(each.dtype), each.shape) for name, each in like.items()}
        request = Request(layout, numbers, with_variance, average_by)
        summands = Summands(request, new.update, self.description)
        sent = Message({**weights, **message.tensors}, {**message.scalars, ORDER: asdict(request)})
        total, counted = self._total(call, sent, clients, summands.like)
        return Totals(
            new.stepped(summands.mean_weights(total), self._memory.setdefault(call.task, {})),
            summands.variance(total),
            summands.tensors(total),
            summands.scalars(total),
            counted,
        )

    def noise_for(self, share: float, steps: int = 1, rate: float = 1.0) -> float:
        """For releases that use this share of the budget that the description has left."""
        budget = self.terms.budget
        left = 1 - budget.share_of(self.description.releases)
        return budget.noise_for(share * left, steps, rate)

    def release(
        self, task: Task, message: Message, shape: Sequence[int], noise: float, rate: float = 1.0
    ) -> Tensor:
        """The noised total of a task whose reply is `Bounded`, with one tensor named `sum`."""
        call, like = self._call(task, noise=noise), {"sum": torch.empty(tuple(shape))}
        self._memory.setdefault(RELEASES, []).append([noise, rate])
        return self._total(call, message, self.choose(), like)[0]["sum"]

    def stream(self, task: Task, *_: Any, **__: Any) -> Iterator[tuple[str, Message]]:
        raise UserError(
            f"The stage {self._stage} needs each client's own reply to {task.__name__}, and "
            "--trainer.privacy lets out totals alone. Use another method."
        )

    def test(self, task: Task, message: Message) -> None:
        if not self._federation.aggregation.personal:
            super().test(task, message)
        elif self._federation.test_size or self.description.client_tests:
            self._total(self._call(task, is_test=True), message, None, {})

    def _total(
        self, call: Call, message: Message, clients: Iterable[str] | None, like: Tensors
    ) -> tuple[Tensors, list[str]]:
        names = list(self.clients if clients is None else clients)
        connected = set(filter(self._federation.is_connected, names))
        is_whole = not self._has_lost_any and all(map(self._federation.is_connected, self.clients))
        require(
            not (like and is_whole and 0 < len(names) < self.terms.quorum),
            f"The stage {self._stage} asks {len(names)} of the clients for {call.task}, and a "
            f"secure sum is of {self.terms.quorum} or more. Use another method.",
        )
        total, counted = self._sums.total(call, message, names, like)
        faults = {name: fault for name, fault in self._sums.faults.items() if name not in counted}
        self._exchanges.judge(call, faults, len(names), connected)
        self._has_lost_any |= bool(connected - set(counted)) or 0 < len(counted) < self.terms.quorum
        for name in counted:
            self._untallied[name].append(call.exchange)
        return total, counted

    def _chosen_of(self, present: int, share: float) -> int:
        quorum = self.terms.quorum
        return max(quorum, super()._chosen_of(present, share)) if present >= quorum else 0

    def _metrics(self) -> Metrics:
        privacy, exchanges, self._untallied = self.terms.privacy, self._untallied, defaultdict(list)
        if privacy.epsilon:
            releases = [*self.description.releases, *self._memory.get(RELEASES, ())]
            self.log("epsilon", epsilon_of(releases, privacy.delta))
        elif exchanges and not self._has_lost_any:
            self._sum_metrics(exchanges)
        return super()._metrics()

    def _sum_metrics(self, exchanges: Mapping[str, list[int]]) -> None:
        """Of all that took part, or not at all: a total of fewer would expose the missing one."""
        call = Call(self._stage, TALLY, self.round, exchange=0)
        try:
            total = self._sums.sparse_total(call, Message(), list(exchanges), exchanges=exchanges)
        except TooFewReplies as reason:
            log.warning("The clients' metrics are left out. %s", reason)
        else:
            counts = {name: (own["total"], own.get("count")) for name, own in total.items()}
            self._exchanges.tally.add(counts)
