"""A client that gives one label to everything.

Its labels are the easiest to learn, so it would come to rule the model. It sits the warm-up out,
and is outvoted if the others' model then finds mostly other classes among its samples. A client
that really has one class passes that test. One whose class the others lack is never doubted.
"""

import logging

import torch
from torch import Tensor

from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.methods.stages.averaging import Averaging, GlobalModel

log = logging.getLogger(__name__)

# So many samples of one label are no accident, and so many at other clients can teach a class.
ENOUGH_SAMPLES = 20
# The others must also have this share of their average class's samples.
ENOUGH_SHARE = 0.25


class GuardedWarmup(Averaging):
    def start(self, server: Server) -> GlobalModel:
        like = {"counts": torch.zeros(server.description.num_classes)}
        counts = server.aggregate(self.count_labels, like=like).tensors["counts"]
        known = counts >= max(ENOUGH_SAMPLES, ENOUGH_SHARE * float(counts.mean()))
        server.aggregate(self.doubt, Message({"known": known}))
        return super().start(server)

    def count_labels(self, client: Client, message: Message) -> Message:
        counts = client.train.labels.bincount(minlength=client.description.num_classes)
        return Message({"counts": counts.float() * (_only_label(client) is None)})

    def doubt(self, client: Client, message: Message) -> None:
        if (label := _only_label(client)) is not None and message.tensors["known"][label]:
            client.save({"is_doubted": True})

    def train(self, client: Client, message: Message) -> Message:
        if _only_label(client) is not None and client.load():
            return Message(message.tensors, {"count": 0})
        return super().train(client, message)


def judge(client: Client, logits: Tensor) -> bool:
    """Whether a client is outvoted, given the warm-up's logits for its training samples."""
    if (label := _only_label(client)) is None or not client.load("warmup"):
        return False
    if (agreement := float((logits.argmax(1) == label).float().mean())) >= 0.5:
        return False
    client.report("outvoted", 1)
    log.warning(
        "Client %s labels everything '%s', but the others' model finds that class in only %.0f%% "
        "of its samples. Its labels are left out.",
        client.name, client.description.classes[label], 100 * agreement,
    )  # fmt: skip
    return True


def is_outvoted(client: Client) -> bool:
    return _only_label(client) is not None and (client.load("balance") or {}).get("outvoted", False)


def _only_label(client: Client) -> int | None:
    labels = client.train.labels
    return int(labels[0]) if len(labels) >= ENOUGH_SAMPLES and (labels == labels[0]).all() else None
