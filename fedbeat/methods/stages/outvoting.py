"""The vote on clients whose labels would mislead the others: swapped, or one for everything.

Each client judges its own labels by the others' model, as `noise/contradiction.py` describes. With
open sums the worst client is left out, and all judge again. A secure sum must hold every client,
so there the worst client is told, and the run stops.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.errors import UserError
from fedbeat.federation.aggregation.sparse_rows import select_rows
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import FOLDER, OWN_FOLDER
from fedbeat.federation.server import Server
from fedbeat.files import create_private_file
from fedbeat.learners.exact import COARSE_UNIT
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.noise.contradiction import (
    ENOUGH_ROWS,
    Agreement,
    ClassSums,
    Contradiction,
    Geometry,
    Parts,
    Swap,
    find_contradiction,
    squared_length,
)
from fedbeat.notices import Serious
from fedbeat.runs.run import client_folder

log = logging.getLogger(__name__)

# A client sends the weight of its finding as one of these levels, or 0 if it has none.
LEVELS, LEVELS_PER_DOUBLING = 256, 4
# One count of the votes leaves out the worst client, and more up to this share of all rows.
MAX_SHARE_AT_ONCE, MAX_COUNTS = 0.1, 12
# To spare the warm-up a client of one label, others need this share of their mean class's rows.
ENOUGH_SHARE = 0.25
# A site that insists on its labels creates this file in its own folder.
INSISTENCE_FILE = "labels-are-right"

STOPPED = (
    "A site's labels contradict the other sites'. Secure sums cannot leave it out without giving "
    "it away, so the run stops. Only that site has been told, "
    "in its own output. If it insists on its labels, the same commands go on with this run. "
    "Otherwise start a new run, with a new --run_dir everywhere, once it has mended its labels or "
    "agreed to be left out."
)
CHOICES = (
    "Secure sums cannot leave it out, so the run stops. Nobody is told which site it is.\n"
    "- If the labels are wrong, mend them and agree to a new run, or agree to one without this "
    "site. Whoever sees both runs' totals can subtract them. That shows how many labels changed "
    "and the sum of those rows' inputs or, if the site leaves, all of its sums. Either can show "
    "which site it was.\n"
    "- If the labels are right, run the same commands again, and add --labels_are_right to this "
    "site's `join`. In a simulation, create the empty file {file}."
)


@dataclass(frozen=True)
class Ballot:
    """The outcome of a vote.

    Args:
        question: What the `clients` were last asked. It names those that are left out.
        stop_level: With secure sums, the level of the finding that stops the run, or else 0.
    """

    question: Message
    clients: Sequence[str]
    stop_level: int = 0

    @property
    def left_out(self) -> list[str]:
        return self.question.scalars["left_out"]


class Voting(ABC):
    """A mixin for a stage: `hold_vote`, and then `carry_out`. Its tasks send only sums."""

    name: str

    @abstractmethod
    def inputs_to_judge_by(self, batch: ClientBatch, message: Message) -> Sequence[Parts]:
        """Return each member's inputs. The message has the `context` of `hold_vote`."""

    # On the server

    def hold_vote(
        self,
        server: Server,
        clients: Sequence[str],
        width: int,
        products: Tensor | None = None,
        context: Mapping[str, Tensor] | None = None,
    ) -> Ballot:
        """Find the clients whose labels contradict the others'. Nobody is told yet.

        Args:
            width: The number of inputs.
            products: XᵀX over all those clients, [width, width], if it is known.
        """
        question = Message(context or {}, {"left_out": []})
        if len(clients) < 2:
            return Ballot(question, clients)
        sums, squares, clients = self._sum_by_class(server, question, clients, width)
        geometry = Geometry.of(sums, squares, None if products is None else products.numpy())
        first = question = _with_sums(_with_geometry(question, geometry), sums)
        if keeps_everyone(server.description):
            return self._count_secretly(server, question, clients)

        sizes = server.description.sizes
        for _ in range(MAX_COUNTS):
            levels, agreeing = self._count_openly(server, question, clients)
            left_out = _next_left_out(question.scalars["left_out"], levels, sizes)
            if left_out == question.scalars["left_out"]:
                if agreeing or not left_out:
                    return Ballot(question, clients)
                break  # No two of the others bear each other out, so it is one word against one.
            remaining = sorted(sizes[name] for name in set(clients) - set(left_out))
            if len(remaining) <= len(left_out) or sum(remaining[:-1]) < ENOUGH_ROWS:
                break
            question = Message(question.tensors, {**question.scalars, "left_out": left_out})
            sums, _, clients = self._sum_by_class(server, question, clients, width)
            question = _with_sums(question, sums)
        _warn_of_stalemate(server, left_out, clients)
        return Ballot(first, clients)

    def carry_out(self, server: Server, ballot: Ballot) -> None:
        """Tell the clients that the vote went against. With secure sums, then stop the run."""
        scalars = {**ballot.question.scalars, "stop_level": ballot.stop_level}
        if ballot.stop_level or ballot.left_out:
            told = ballot.left_out or ballot.clients
            server.aggregate(self.hear_verdict, Message(ballot.question.tensors, scalars), told)
        if ballot.stop_level:
            raise UserError(STOPPED)

    def _sum_by_class(
        self, server: Server, question: Message, clients: Sequence[str], width: int
    ) -> tuple[ClassSums, float, list[str]]:
        """Return the class sums and the squared lengths of the rows that count, and who replied."""
        classes = server.description.num_classes
        shapes = {"inputs": (width, classes), "labels": (classes,), "squares": ()}
        like = {name: torch.empty(shape, dtype=torch.long) for name, shape in shapes.items()}
        totals = server.aggregate(self.sum_classes, question, clients, like=like)
        inputs, labels, squares = (totals.tensors[name].numpy() for name in shapes)
        return (
            ClassSums(inputs.T * COARSE_UNIT, labels),
            float(squares) * COARSE_UNIT,
            totals.clients,
        )

    def _count_openly(
        self, server: Server, question: Message, clients: Sequence[str]
    ) -> tuple[dict[str, int], int]:
        """Return the level of each client that has a finding, and how many others agree."""
        like = {"levels": torch.empty(len(server.clients), dtype=torch.int32)}
        like["agreeing"] = torch.empty((), dtype=torch.long)
        totals = server.aggregate(self.vote, question, clients, like=like).tensors
        by_name = zip(sorted(server.clients), totals["levels"].tolist(), strict=True)
        return {name: level for name, level in by_name if level > 0}, int(totals["agreeing"])

    def _count_secretly(self, server: Server, question: Message, clients: Sequence[str]) -> Ballot:
        """Find the gravest level, but not its client. Lesser findings may be that one's doing."""
        question = Message(question.tensors, {**question.scalars, OWN_FOLDER: ""})
        like = {name: torch.empty(LEVELS, dtype=torch.int32) for name in ("levels", "insisting")}
        totals = server.aggregate(self.vote_secretly, question, clients, like=like).tensors
        gravest = max(totals["levels"].nonzero().flatten().tolist(), default=0)
        if gravest and totals["insisting"][gravest] == totals["levels"][gravest]:
            server.log("contradicting_clients", int(totals["levels"][gravest]))
            log.warning(
                Serious(
                    "A site's labels contradict the other sites', and it insists on them. The "
                    "model learns from them, and no other site's labels are judged."
                )
            )
            gravest = 0
        return Ballot(question, clients, gravest)

    # On a client

    @additive
    def sum_classes(self, batch: ClientBatch, message: Message) -> Message:
        """Sum the inputs by label. Of a text's terms, only those that it holds are sent."""
        all_parts, classes = self.inputs_to_judge_by(batch, message), batch.description.num_classes
        inputs = np.zeros((classes, all_parts[0][0].shape[1]), np.int64)
        labels, squares = np.zeros(classes, np.int64), 0
        is_used = np.zeros(inputs.shape[1], bool)
        for client, parts in zip(batch.members, all_parts, strict=True):
            if client.name not in message.scalars["left_out"]:
                sums = ClassSums.of(parts, client.train.labels.numpy(), classes)
                columns = np.flatnonzero(sums.inputs.any(0))
                inputs[:, columns] += np.rint(sums.inputs[:, columns] / COARSE_UNIT).astype(int)
                labels += sums.counts
                squares += round(sum(map(squared_length, parts)) / COARSE_UNIT)
                is_used[columns] = True
                batch.member_row_count += len(columns)
        used, by_input = torch.from_numpy(np.flatnonzero(is_used)), torch.from_numpy(inputs).T
        totals = {"labels": torch.from_numpy(labels), "squares": torch.tensor(squares)}
        return Message({**select_rows("inputs", used, by_input.contiguous()), **totals})

    @additive
    def vote(self, batch: ClientBatch, message: Message) -> Message:
        levels = torch.zeros(len(batch.description.sizes), dtype=torch.int32)
        agreeing = 0
        for client, result in self._judge(batch, message):
            if isinstance(result, Agreement):
                agreeing += client.name not in message.scalars["left_out"]
            else:
                levels[sorted(batch.description.sizes).index(client.name)] = _level_of(result)
        return Message({"levels": levels, "agreeing": torch.tensor(agreeing)})

    def vote_secretly(self, client: Client, message: Message) -> Message:
        levels = torch.zeros(LEVELS, dtype=torch.int32)
        for _, finding in self._findings(ClientBatch([client]), message):
            levels[_level_of(finding)] = 1
        return Message({"levels": levels, "insisting": levels * _insistence(message).exists()})

    def hear_verdict(self, client: Client, message: Message) -> None:
        if is_left_out := client.name in message.scalars["left_out"]:
            client.save({**(client.load() or {}), "outvoted": True})
            client.report("outvoted", 1)
        for _, finding in self._findings(ClientBatch([client]), message):
            said = f"Client {client.name} {_describe(finding, client.description.classes)}."
            is_gravest = _level_of(finding) == message.scalars["stop_level"]
            if is_left_out:
                log.warning(Serious("%s Its labels are left out."), said)
            elif is_gravest and not (file := _insistence(message)).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                log.warning(Serious("%s %s"), said, CHOICES.format(file=file))

    def _findings(self, batch: ClientBatch, message: Message) -> list[tuple[Client, Contradiction]]:
        results = self._judge(batch, message)
        return [(client, result) for client, result in results if not isinstance(result, Agreement)]

    def _judge(
        self, batch: ClientBatch, message: Message
    ) -> list[tuple[Client, Contradiction | Agreement]]:
        names = "precision", "mean", "class_sums", "class_counts"
        precision, mean, *sums = (message.tensors[name].cpu().numpy() for name in names)
        geometry = Geometry(precision.astype(float), mean, **message.scalars["geometry"])
        totals, num_clients, findings = ClassSums(*sums), len(batch.description.sizes), []
        all_parts = self.inputs_to_judge_by(batch, message)
        for client, parts in zip(batch.members, all_parts, strict=True):
            labels = client.train.labels.numpy()
            own = ClassSums.of(parts, labels, len(totals.counts))
            others = totals if client.name in message.scalars["left_out"] else totals - own
            tests = num_clients, _design_effect(client)
            if finding := find_contradiction(parts, labels, own, others, geometry, *tests):
                findings.append((client, finding))
        return findings


class GuardedWarmup(Averaging):
    """FedAvg in which a client that gives one label to everything counts for nothing.

    A single label is the easiest to learn, so it would come to rule the network by which that
    client is judged. The client takes part if the others lack its class, or if sums are secure.
    """

    def start(self, server: Server) -> GlobalModel:
        if not keeps_everyone(server.description):
            like = {"counts": torch.zeros(server.description.num_classes)}
            counts = server.aggregate(self.count_labels, like=like).tensors["counts"]
            known = counts >= max(ENOUGH_ROWS, ENOUGH_SHARE * float(counts.mean()))
            server.aggregate(self.doubt, Message({"known": known}))
        return super().start(server)

    def count_labels(self, client: Client, message: Message) -> Message:
        counts = client.train.labels.bincount(minlength=client.description.num_classes)
        return Message({"counts": counts.float() * (_only_label(client) is None)})

    def doubt(self, client: Client, message: Message) -> None:
        if (label := _only_label(client)) is not None and message.tensors["known"][label]:
            client.save({"is_doubted": True})

    def train(self, client: Client, message: Message) -> Message:
        if client.cached("doubted", lambda: "is_doubted" in (client.load() or {})):
            return Message(message.tensors, {"count": 0})
        return super().train(client, message)


def is_outvoted(client: Client, stage: str) -> bool:
    """Read whether the client is left out, as that stage has saved it."""
    return client.cached(
        f"outvoted in {stage}", lambda: (client.load(stage) or {}).get("outvoted", False)
    )


def keeps_everyone(description: Description) -> bool:
    """Return whether the run is private, so that no client may sit out."""
    return description.hides_sizes


def _next_left_out(
    left_out: Sequence[str], levels: Mapping[str, int], sizes: Mapping[str, int]
) -> list[str]:
    """Let back the clients without a finding, and leave out the gravest of the others."""
    ranked = sorted(levels.keys() - left_out, key=lambda name: (-levels[name], name))
    rows_so_far = np.cumsum([sizes[name] for name in ranked])
    count = max(1, int((rows_so_far <= MAX_SHARE_AT_ONCE * sum(sizes.values())).sum()))
    return sorted([*(levels.keys() & left_out), *ranked[:count]])


def _warn_of_stalemate(server: Server, accused: Sequence[str], clients: Sequence[str]) -> None:
    if len(clients) == 2:
        finding = "The labels of {} and {} contradict each other".format(*sorted(clients))
    else:
        finding = (
            f"The labels of {', '.join(accused)} and of the other clients contradict each other"
        )
    server.log("contradicting_clients", 2 if len(clients) == 2 else len(accused))
    log.warning(
        Serious(
            "%s. Neither side has a majority, so nobody is left out, and the model may be useless. "
            "Check that all clients mean the same by each label."
        ),
        finding,
    )


def _level_of(finding: Contradiction) -> int:
    level = LEVELS // 2 + round(LEVELS_PER_DOUBLING * math.log2(finding.weight))
    return min(max(level, 1), LEVELS - 1)


def _describe(finding: Contradiction, classes: Sequence[str]) -> str:
    """Return the words that follow "Client NAME"."""
    if isinstance(finding, Swap):
        pairs = [
            f"its '{classes[label]}' looks like their '{classes[other]}'"
            for label, other in list(finding.looks_like.items())[:3]
        ]
        more = ", and so on" if len(finding.looks_like) > len(pairs) else ""
        return f"seems to have labels swapped, by the others' model: {', '.join(pairs)}{more}"
    rows = "everything" if finding.share == 1 else f"{finding.share:.0%} of its samples"
    return (
        f"labels {rows} '{classes[finding.label]}', but the others' model finds that class in "
        f"only about {max(finding.resemblance, 0):.0%} of those"
    )


def _with_geometry(question: Message, geometry: Geometry) -> Message:
    tensors = _to_tensors(precision=geometry.precision, mean=geometry.mean)
    numbers = {name: value for name, value in vars(geometry).items() if name not in tensors}
    return Message({**question.tensors, **tensors}, {**question.scalars, "geometry": numbers})


def _with_sums(question: Message, sums: ClassSums) -> Message:
    tensors = {"class_counts": torch.from_numpy(sums.counts), **_to_tensors(class_sums=sums.inputs)}
    return Message({**question.tensors, **tensors}, question.scalars)


def set_insistence(run_dir: Path, client: str, insists: bool) -> None:
    """Store whether a client insists on its labels, for the rest of a run with secure sums."""
    file = client_folder(run_dir / FOLDER, client) / INSISTENCE_FILE
    if insists:
        create_private_file(file)
    else:
        file.unlink(missing_ok=True)


def _insistence(message: Message) -> Path:
    return Path(message.scalars[OWN_FOLDER], INSISTENCE_FILE)


def _design_effect(client: Client) -> float:
    """Return how many rows count as one, if one person's rows are copies, which they nearly are."""
    rows_by_person = client.draws.unique(return_counts=True)[1].float()  # Each person has one draw.
    return max(float(rows_by_person.square().sum() / rows_by_person.sum().clamp(min=1)), 1)


def _only_label(client: Client) -> int | None:
    labels = client.train.labels
    return int(labels[0]) if len(labels) >= ENOUGH_ROWS and (labels == labels[0]).all() else None


def _to_tensors(**arrays: np.ndarray) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).float().contiguous() for name, array in arrays.items()}
