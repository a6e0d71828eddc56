"""The server of a private run. Stages use it as any other, and it sees only totals."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fedbeat.errors import UserError
from fedbeat.federation.aggregation.updates import NewWeights
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Metrics
from fedbeat.federation.private.summands import Request, Summands
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import ORDER, TALLY, Call
from fedbeat.federation.server import Server, Task, Totals
from fedbeat.privacy.accountant import epsilon_of

log = logging.getLogger(__name__)

# Where the stage's memory keeps its noised releases, and the metrics that were warned of.
RELEASES, WARNED = "(releases)", "(warned)"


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
        self._untallied: list[int] = []  # The exchanges whose metrics the clients still hold.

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
        self._exchanges.require_attendance(call)
        names = list(self.clients if clients is None else clients)
        try:
            total, counted = self._sums.total(call, message, names, like)
        finally:
            self._exchanges.faults |= self._sums.faults
        self._untallied.append(call.exchange)
        return total, counted

    def _metrics(self) -> Metrics:
        privacy, exchanges, self._untallied = self.terms.privacy, self._untallied, []
        if privacy.epsilon:
            releases = [*self.description.releases, *self._memory.get(RELEASES, ())]
            self.log("epsilon", epsilon_of(releases, privacy.delta))
        elif exchanges:
            self._sum_metrics(exchanges)
        return super()._metrics()

    def _sum_metrics(self, exchanges: list[int]) -> None:
        """Add up the metrics that every client has. A total of fewer could expose the others."""
        call = Call(self._stage, TALLY, self.round, exchange=0)
        total, left_out = self._sums.common_total(call, Message(), exchanges=exchanges)
        whole = {name: metric for name, metric in total.items() if name not in left_out}
        self._exchanges.tally.add({n: (m["total"], m.get("count")) for n, m in whole.items()})
        if unwarned := sorted(left_out - set(self._memory.get(WARNED, ()))):
            self._memory[WARNED] = [*self._memory.get(WARNED, ()), *unwarned]
            log.warning(
                "Only some clients measure %s in %s, so secure sums leave that out. Each client "
                "has its own figures under privacy/clients.",
                *(", ".join(unwarned), self._stage),
            )
