"""A site's end of a private run. All that leaves passes the guard, which trusts no message."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Counts, Tally
from fedbeat.federation.protocol import METRICS, REFUSAL, SUM_REQUEST, TALLY, Call
from fedbeat.files import append_csv
from fedbeat.privacy import sparse
from fedbeat.privacy.accountant import Budget
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.fixed_point import FixedPoint
from fedbeat.privacy.ledger import Ledger
from fedbeat.privacy.masks import AGREE, CHECK, MASKED, OFFER, Identity, Party
from fedbeat.privacy.noise import Bounded, secret_normal
from fedbeat.privacy.options import Withheld
from fedbeat.runs.run import client_folder
from fedbeat.targets.target import Target

log = logging.getLogger(__name__)

FOLDER, LEDGER = "privacy", "ledger.sqlite"
# If a message has this scalar, the task finds there the folder of its client's own private files.
OWN_FOLDER = "own_folder"

# Runs the task on a message. Its second argument says how the reply is to be summed.
RunTask = Callable[[Message, Mapping[str, Any]], Message]


@dataclass
class Guard:
    """Masks or noises one client's replies, and withholds those that would break its limits.

    Args:
        run_dir: The folder under which the client's own metrics are written.
        identity: Signs this site's keys and checks those of the others. None does neither.
        limit: The budget that the site allows all runs on its data together.
        shares_noise: False if the site adds all of the noise, even to a secure sum.
        on_result: Is shown each task's call, message and unprotected result, in a dry run.
        target: Derives the metrics for the client's own log, once the run has agreed on it.
    """

    name: str
    terms: PrivacyAgreement
    ledger: Ledger
    run_dir: Path
    identity: Identity | None = None
    limit: Budget | None = None
    shares_noise: bool = True
    run_id: str = field(default="", init=False)
    on_result: Callable[[Call, Message, Message], None] | None = None
    target: Target | None = None
    _party: Party | None = None
    # A sparse sum takes several questions. This holds its exchange, and the result of its task.
    _sparse_exchange: str = ""
    _sparse_leaves: sparse.Leaves = field(default_factory=dict)
    # For the latest stage and round, the metrics of each exchange.
    _unsent_metrics: dict[tuple[str, int], dict[int, Any]] = field(default_factory=dict)

    def enlist(self, run_id: str) -> None:
        """Note the run of a new connection, and drop the keys of any earlier connection."""
        self.run_id = run_id
        self._party = None

    def answer(self, call: Call, message: Message, run_task: RunTask) -> Message:
        """Return the reply that may leave the client, or a refusal. Any error voids the keys."""
        respond = self._answer_secure_step if call.step else self._answer_unmasked
        try:
            reply = respond(call, message, run_task)
        except Exception as error:
            self._party = None
            if not isinstance(error, Withheld):
                raise
            return Message(scalars={REFUSAL: str(error)})
        return replace(reply, scalars={**reply.scalars, METRICS: {}})

    def _answer_unmasked(self, call: Call, message: Message, run_task: RunTask) -> Message:
        """Return a release that has all of its noise. Run any other task, and return nothing."""
        if call.noise and not self.terms.privacy.secure:
            return Message(self._noised(call, message, run_task))
        try:
            self._run_task(call, message, run_task)
        except Exception:
            if not self.terms.privacy.epsilon:
                raise
            log.exception("%s failed. Even that is not sent, since it has no noise.", call.task)
        return Message()

    def _answer_secure_step(self, call: Call, message: Message, run_task: RunTask) -> Message:
        """Take the step of a secure sum that the call names. `privacy.masks` describes them."""
        if call.step == OFFER and self.terms.privacy.secure:
            self._party = Party(self.name, self.terms, self.run_id, self.identity)
            return Message(scalars={"content": self._party.offer()})
        if self._party is None or call.step not in (AGREE, MASKED):
            raise Withheld("has no keys for this secure sum. It has restarted, or missed a step.")
        if call.step == AGREE:
            self._party.agree(message.scalars["content"])
            return Message()
        question_hash = _hash_question(call, message)
        summands = {**self._summands(call, message, run_task), CHECK: torch.tensor(0)}
        encoded = FixedPoint.encode(summands)
        self._party.mask(encoded, question_hash)
        return Message(vars(encoded))

    def _summands(self, call: Call, message: Message, run_task: RunTask) -> Tensors:
        """Return this client's part of a secure sum, before it is masked."""
        if self.terms.privacy.epsilon:
            return self._noised(call, message, run_task)
        if "sparse" in message.scalars.get(SUM_REQUEST, {}):
            return self._sparse_summands(call, message, run_task)
        return self._run_task(call, message, run_task).tensors

    def _sparse_summands(self, call: Call, message: Message, run_task: RunTask) -> Tensors:
        """Answer one question of a sparse sum: for its `table` of keys, or for their `values`."""
        order = message.scalars[SUM_REQUEST]
        part = order["sparse"]
        exchange = f"{call.stage} {call.round}.{call.exchange}"
        if not order["is_repeat"] or self._sparse_exchange != exchange:
            if call.task == TALLY:
                content: Mapping[str, Any] = self._unsent_totals(call, order["exchanges"])
            else:
                content = self._run_task(call, message, run_task).scalars
            self._sparse_leaves = sparse.flatten(content)
            self._sparse_exchange = exchange
        if part == "values":
            return {part: sparse.to_vector(self._sparse_leaves, order["keys"])}
        chunks = list(sparse.split_into_chunks(self._sparse_leaves))
        return {part: sparse.build_table(chunks, order["cells"])}

    def _noised(self, call: Call, message: Message, run_task: RunTask) -> Tensors:
        """Return the task's tensors with Gaussian noise, once the ledger has recorded the cost.

        A question that comes again gets the stored answer, since new noise would cost again.
        """
        if not (self.terms.privacy.epsilon and 0 < call.noise < math.inf):
            raise Withheld("sends nothing without noise.")
        shares = self.terms.privacy.noise_shares(len(self.terms.sites)) if self.shares_noise else 1
        deviation = call.noise / shares**0.5
        former = max(deviation, self._former_deviation(call))
        for enough in dict.fromkeys([deviation, former, call.noise]):
            stored = self.ledger.reply_to(_ledger_key(call, message, enough), call.round)
            if stored is not None:
                return stored
        reply = self._run_task(call, message, run_task)
        if not isinstance(reply, Bounded):
            raise Withheld(f"has no bound on what one row can change in {call.task}.")
        noised = {name: _add_noise(tensor, deviation) for name, tensor in reply.tensors.items()}
        question = _ledger_key(call, message, deviation)
        release = call.noise, reply.rate
        self.ledger.spend(question, call.round, release, noised, self.terms.budget, self.limit)
        return noised

    def _former_deviation(self, call: Call) -> float:
        """Return the noise in replies that version 0.2 stored, which let a fifth of sites miss."""
        privacy, sites = self.terms.privacy, len(self.terms.sites)
        present = max(3, privacy.min_sites, sites - max(1, sites // 5))
        return call.noise / privacy.noise_shares(present) ** 0.5

    def _run_task(self, call: Call, message: Message, run_task: RunTask) -> Message:
        """Run the task, and keep its metrics at this site."""
        scalars = dict(message.scalars)
        order = scalars.pop(SUM_REQUEST, {})
        if OWN_FOLDER in scalars:
            scalars[OWN_FOLDER] = str(self._own_folder)
        reply = run_task(Message(message.tensors, scalars), order)
        if self.on_result:
            self.on_result(call, message, reply)
        if METRICS in reply.scalars:
            self._keep_metrics(call, reply.scalars[METRICS])
        return reply

    @property
    def _own_folder(self) -> Path:
        return client_folder(self.run_dir / FOLDER, self.name)

    def _keep_metrics(self, call: Call, counts: Counts) -> None:
        """Hold an exchange's metrics for the round's sum, and write them to the site's own log."""
        moment = call.stage, call.round
        self._unsent_metrics = {moment: self._unsent_metrics.get(moment, {})}
        self._unsent_metrics[moment][call.exchange] = counts
        tally = Tally(self.target)
        tally.add(counts)
        rows = [
            {"stage": call.stage, "round": call.round, "name": name, "value": value}
            for name, value in tally.metrics().overall.items()
        ]
        append_csv(self._own_folder / "metrics.csv", rows)

    def _unsent_totals(self, call: Call, exchanges: Sequence[int]) -> dict[str, Any]:
        """Return the total and the count of each metric, over these exchanges of the round."""
        by_exchange = self._unsent_metrics.get((call.stage, call.round), {})
        tally = Tally()
        for exchange in exchanges:
            if exchange not in by_exchange:
                raise Withheld("has restarted, and lost this round's metrics.")
            tally.add(by_exchange[exchange])
        return {
            name: {"total": total, "count": count} for name, (total, count) in tally.counts.items()
        }


def _add_noise(tensor: torch.Tensor, deviation: float) -> torch.Tensor:
    """Add Gaussian noise in float64, and round the result to float32."""
    noised = tensor.cpu().double() + deviation * secret_normal(tensor.shape)
    return noised.float().contiguous()


def _ledger_key(call: Call, message: Message, deviation: float) -> str:
    return json.dumps([call.stage, call.exchange, call.task, deviation, message.scalars])


def _hash_question(call: Call, message: Message) -> bytes:
    """Return the SHA-256 of all that a site is asked, tensors included."""
    tensors = sorted(message.tensors.items())
    layout = [[name, str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors]
    digest = hashlib.sha256(json.dumps([asdict(call), message.scalars, layout]).encode())
    for _, tensor in tensors:
        if tensor.numel():
            raw_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
            digest.update(raw_bytes.numpy().data)
    return digest.digest()
