"""A client's labelled rows with a finished classifier's logits and their beliefs."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.methods.stages.scoring import class_logits
from fedbeat.noise.beliefs import apply_verdicts, training_weights
from fedbeat.noise.compact_logits import expand_logits
from fedbeat.noise.saved_state import CHECKS

# A second model from fewer drawn checks can do more harm than good.
MIN_CHECKS = 50


class ClassifierStage(Protocol):
    """A finished stage whose classifier can be sent to clients again."""

    @property
    def name(self) -> str: ...
    def classifier(self, server: Server) -> Message: ...
    def load_classifier(self, client: Client, message: Message) -> nn.Module: ...


def has_enough_checks(description: Description) -> bool:
    """Return whether enough drawn rows were checked to learn from them."""
    return description.drawn >= MIN_CHECKS


def labelled_samples(client: Client) -> Samples:
    """Return the training samples and then the held-out ones, without targets."""
    return Samples(client.train.inputs, torch.cat([client.train.rows, client.holdout.rows]))


def final_logits(client: Client, stage: ClassifierStage, message: Message) -> tuple[Tensor, Tensor]:
    """Return the logits of `labelled_samples`, [N, C], and which are of unseen rows, [N]."""
    module, saved = stage.load_classifier(client, message), client.load(stage.name) or {}
    if is_out_of_fold := "out_of_fold" in saved:
        training = expand_logits(saved["out_of_fold"], client.description.num_classes)
    else:
        training = class_logits(client, module, client.train)
    logits = torch.cat([training, class_logits(client, module, client.holdout)])
    return logits, (torch.arange(len(logits)) >= len(training)) | is_out_of_fold


def saved_log_beliefs(saved: Mapping[str, Any] | None, classes: int) -> Tensor:
    """Return the second model's logits for `labelled_samples`. None rests on its row's verdict."""
    assert saved is not None
    return expand_logits(saved["beliefs"], classes)


def load_beliefs(client: Client) -> Tensor:
    """Return the beliefs of `labelled_samples`, [N, C]. That of a checked row is certain."""
    checks = client.checks(labelled_samples(client))
    log_beliefs = saved_log_beliefs(client.load(CHECKS), client.description.num_classes)
    return apply_verdicts(log_beliefs.softmax(1), checks.labels, checks.is_checked)


def weighted_beliefs(client: Client) -> Tensor:
    """Return what to train on: each training sample's belief times its weight, [N, C]."""
    beliefs = load_beliefs(client)[: len(client.train)]
    return beliefs * training_weights(beliefs, client.trusted)[:, None]
