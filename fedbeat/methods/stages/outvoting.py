"""Clients whose labels would mislead the others: one label for everything, or the wrong way round.

A single label is the easiest to learn, so it would come to rule the model. Such a client is
doubted, and sits out the first model. It is outvoted if that model then finds mostly other classes
among its samples. A client that really has one class passes that test. One whose class the others
lack is never doubted.

A secure sum must hold every client. There no client sits out: one that would be outvoted is told
so and stays in, and the server learns only how many there are.
"""

import logging

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.methods.stages.averaging import Averaging, GlobalModel

log = logging.getLogger(__name__)

# From this number of samples on, one label for all is no accident, and others can teach a class.
ENOUGH_SAMPLES = 20
# The others must also have this share of their average class's samples.
ENOUGH_SHARE = 0.25
# Labels are the wrong way round if their agreement with the model has a lower z-score.
REVERSED_Z_SCORE = -3.0
STAYS_IN = (
    "Secure sums leave no client out, so the model learns from those labels. If they are wrong, "
    "start a new run once they are corrected, or one without that client."
)


class Doubting:
    """A mixin for the stage that trains the first model: it finds the clients of one label."""

    def raise_doubts(self, server: Server) -> None:
        if keeps_everyone(server.description):
            return
        like = {"counts": torch.zeros(server.description.num_classes)}
        counts = server.aggregate(self.count_labels, like=like).tensors["counts"]
        known = counts >= max(ENOUGH_SAMPLES, ENOUGH_SHARE * float(counts.mean()))
        server.aggregate(self.doubt, Message({"known": known}))

    def count_labels(self, client: Client, message: Message) -> Message:
        counts = client.train.labels.bincount(minlength=client.description.num_classes)
        return Message({"counts": counts.float() * (_only_label(client) is None)})

    def doubt(self, client: Client, message: Message) -> None:
        if (label := _only_label(client)) is not None and message.tensors["known"][label]:
            client.save({"is_doubted": True})


class GuardedWarmup(Doubting, Averaging):
    """FedAvg in which a doubted client's weights count for nothing."""

    def start(self, server: Server) -> GlobalModel:
        self.raise_doubts(server)
        return super().start(server)

    def train(self, client: Client, message: Message) -> Message:
        if is_doubted(client, self.name):
            return Message(message.tensors, {"count": 0})
        return super().train(client, message)


def is_doubted(client: Client, stage: str) -> bool:
    return client.cached("doubted", lambda: "is_doubted" in (client.load(stage) or {}))


def is_outvoted(client: Client, stage: str) -> bool:
    """Read whether the client is left out, as that stage has saved it."""
    return client.cached("outvoted", lambda: (client.load(stage) or {}).get("outvoted", False))


def keeps_everyone(description: Description) -> bool:
    """Return whether the run is private, so that no client may sit out."""
    return description.hides_sizes


def judge(client: Client, logits: Tensor, was_doubted: bool, folds: int = 1) -> bool:
    """Return whether the first model's logits, [N, C], speak against a client's training labels.

    The client is then outvoted, unless the run `keeps_everyone`. With several `folds`, each fold's
    logits are those of another model.
    """
    labels, finding = client.train.labels, None
    if stays := keeps_everyone(client.description):
        was_doubted = _only_label(client) is not None
    if was_doubted and (agreement := float((logits.argmax(1) == labels).float().mean())) < 0.5:
        name = client.description.classes[int(labels[0])]
        model = "the joint model" if stays else "the others' model"
        finding = (
            f"labels everything '{name}', but {model} "
            f"finds that class in only {agreement:.0%} of its samples"
        )
    elif _z_score_by_person(client, logits, folds) < REVERSED_Z_SCORE:
        finding = "seems to have its labels the wrong way round: they contradict the model"
    if finding and stays:
        log.warning("Client %s %s. %s", client.name, finding, STAYS_IN)
    elif finding:
        client.report("outvoted", 1)
        log.warning("Client %s %s. Its labels are left out.", client.name, finding)
    return finding is not None


def warn_of_contradictions(server: Server, clients: int) -> None:
    """Tell the server of a run that `keeps_everyone` how many clients `judge` has found."""
    if clients:
        server.log("contradicting_clients", clients)
        finding = f"The labels of {clients} of the clients contradict the model."
        log.warning("%s Each such client says so in its own output. %s", finding, STAYS_IN)


def agreement_z_score(beliefs: Tensor, labels: Tensor, groups: Tensor) -> float:
    """Return a z-score: how far beliefs, [N, C], favour the labels over shuffled labels.

    Labels are shuffled within their group. So the classes' shares play no part.
    """
    is_in = (groups == groups.unique()[:, None]).float()
    mean_in_group = is_in / is_in.sum(1, keepdim=True)
    is_label = (labels[:, None] == torch.arange(beliefs.shape[1])).float()
    centred = beliefs - is_in.T @ (mean_in_group @ beliefs)
    shares = is_in.T @ (mean_in_group @ is_label)
    variance = (shares * (centred - (centred * shares).sum(1, keepdim=True)).square()).sum()
    return float((centred * is_label).sum() / (variance + 1e-6).sqrt())


def _z_score_by_person(client: Client, logits: Tensor, folds: int) -> float:
    """Return `agreement_z_score` as if one person's rows were copies, which they nearly are."""
    rows_by_person = client.draws.unique(return_counts=True)[1].float()  # Each person has one draw.
    design_effect = float(rows_by_person.square().sum() / rows_by_person.sum().clamp(min=1))
    z_score = agreement_z_score(logits.softmax(1), client.train.labels, client.folds(folds))
    return z_score / max(design_effect, 1) ** 0.5


def _only_label(client: Client) -> int | None:
    labels = client.train.labels
    return int(labels[0]) if len(labels) >= ENOUGH_SAMPLES and (labels == labels[0]).all() else None
