"""The server of a private run. Stages use it as any other, and it sees only totals."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fedbeat.errors import UserError
from fedbeat.federation.aggregation.checks import ReplySpec
from fedbeat.federation.aggregation.updates import WeightAggregator
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.private.encoding import AggregateRequest, SumEncoding
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import SUM_REQUEST, TALLY, Call
from fedbeat.federation.server import Server, Task, Totals
from fedbeat.privacy.accountant import epsilon_of
from fedbeat.runs.metrics import Metrics

log = logging.getLogger(__name__)

# Keys of the server's memory: the stage's noised releases, and the metrics already warned of.
RELEASES, WARNED = "(releases)", "(warned)"


def create_server(
    federation: Federation, stage: str, round: int, memory: dict[str, Any] | None = None
) -> Server:
    """Return the server of one round: a `PrivateServer` in a private run, or else a plain one."""
    server_class = PrivateServer if federation.terms else Server
    return server_class(federation, stage, round, memory)


class PrivateServer(Server):
    """A server that learns only masked or noised totals, and never a single client's reply."""

    def __init__(
        self, federation: Federation, stage: str, round: int, memory: dict[str, Any] | None = None
    ) -> None:
        super().__init__(federation, stage, round, memory)
        assert federation.terms is not None
        self.terms = federation.terms
        self._sums = Sums(
            self.terms, federation.transport, self._exchanges.record, federation.attendance
        )
        # The numbers of the exchanges whose metrics the clients still hold.
        self._unsummed_exchanges: list[int] = []

    def noise_for(
        self, share: float, steps: int = 1, rate: float = 1.0, *, is_exact: bool = False
    ) -> float:
        """Return the noise multiplier at which `steps` releases use this share of the budget.

        The share is of what remains after describing the data. `rate` is the sampling rate.
        `is_exact` takes the exact bound, which holds only if no release of the whole run samples.
        """
        is_exact = is_exact and self.description.allows_exact_bound
        budget = self.terms.budget.exact if is_exact else self.terms.budget
        remaining = 1 - budget.share_of(self.description.releases)
        return budget.noise_for(share * remaining, steps, rate)

    def release(
        self, task: Task, message: Message, shape: Sequence[int], noise: float, rate: float = 1.0
    ) -> Tensor:
        """Return the noised total of a task whose reply is `Bounded`, with one tensor, `sum`."""
        call = self._next_call(task, noise=noise)
        self._memory.setdefault(RELEASES, []).append([noise, rate])
        total, _ = self._sum_replies(
            call, message, self.choose(), {"sum": torch.empty(tuple(shape))}
        )
        return total["sum"]

    def stream(self, task: Task, *_: Any, **__: Any) -> Iterator[tuple[str, Message]]:
        raise UserError(
            f"The stage {self._stage} needs each client's own reply to {task.__name__}, and "
            "--trainer.privacy lets out totals alone. Use another method."
        )

    def test(self, task: Task, message: Message) -> None:
        if not self._federation.aggregation.personal:
            super().test(task, message)
        elif self._federation.test_size or self.description.client_tests:
            self._sum_replies(self._next_call(task, is_test=True), message, None, {})

    def _total(
        self,
        task: Task,
        call: Call,
        message: Message,
        clients: list[str],
        aggregator: WeightAggregator,
        asked: ReplySpec,
        average_by: Mapping[str, float] | None,
    ) -> Totals:
        like = asked.like or {}
        if not (call.weights or like or asked.numbers):
            _, counted = self._sum_replies(call, message, clients, {})
            return Totals({}, {}, {}, {}, counted)
        layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in like.items()}
        request = AggregateRequest(layout, asked.numbers, aggregator.with_variance, average_by)
        encoding = SumEncoding(request, aggregator.update, self.description)
        message = Message(message.tensors, {**message.scalars, SUM_REQUEST: asdict(request)})
        total, counted = self._sum_replies(call, message, clients, encoding.like)
        return Totals(
            encoding.decode_weights(total),
            encoding.decode_variance(total),
            encoding.decode_tensors(total),
            encoding.decode_scalars(total),
            counted,
        )

    def _sum_replies(
        self, call: Call, message: Message, clients: Iterable[str] | None, like: Tensors
    ) -> tuple[Tensors, list[str]]:
        """Return the sum of the clients' replies, and the names of the clients in it."""
        self._exchanges.require_attendance(call)
        names = list(self.clients if clients is None else clients)
        try:
            total = self._sums.total(call, message, names, like)
        finally:
            self._exchanges.faults |= self._sums.faults
        if call.exchange not in self._unsummed_exchanges:  # A thawed weight repeats an exchange.
            self._unsummed_exchanges.append(call.exchange)
        return total, names

    def _collect_metrics(self) -> Metrics:
        privacy = self.terms.privacy
        exchanges, self._unsummed_exchanges = self._unsummed_exchanges, []
        if privacy.epsilon:
            releases = [*self.description.releases, *self._memory.get(RELEASES, ())]
            self.log("epsilon", epsilon_of(releases, privacy.delta))
        elif exchanges:
            self._sum_metrics(exchanges)
        return super()._collect_metrics()

    def _sum_metrics(self, exchanges: list[int]) -> None:
        """Add up the metrics that every client has. A total of fewer could expose the others."""
        call = Call(self._stage, TALLY, self.round, exchange=0)
        total, left_out = self._sums.common_total(call, Message(), exchanges=exchanges)
        for name, metric in total.items():
            if name not in left_out:
                self._exchanges.tally.add({name: (metric["total"], metric.get("count"))})
        warned = self._memory.get(WARNED, ())
        if unwarned := sorted(left_out - set(warned)):
            self._memory[WARNED] = [*warned, *unwarned]
            log.warning(
                "Only some clients measure %s in %s, so secure sums leave that out. Each client "
                "has its own figures under privacy/clients.",
                ", ".join(unwarned),
                self._stage,
            )
