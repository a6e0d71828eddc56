"""Scoring a classifier where the data is."""

from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_stat_scores

from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client


def class_logits(client: Client, module: nn.Module, samples: Samples) -> Tensor:
    """The logits of the clients' classes, without those that only the public data has."""
    return client.predict(module, samples)[:, : client.description.num_classes]


def report_test(client: Client, module: nn.Module, samples: Samples, by_class: bool = True) -> None:
    logits = class_logits(client, module, samples)
    counts = multiclass_stat_scores(
        logits.argmax(1), samples.labels, logits.shape[1], average=None, validate_args=False
    )
    correct, support = counts[:, 0], counts[:, 4]
    loss = nn.functional.cross_entropy(logits, samples.labels, reduction="sum")
    client.report("test_accuracy", correct.sum(), len(samples))
    client.report("test_loss", loss, len(samples))
    if by_class:
        client.report("class_recall", correct, support)


def report_agreement(client: Client, name: str, module: nn.Module, samples: Samples) -> int:
    """Report the share of samples whose label the module predicts, and return their number."""
    agreed = int((class_logits(client, module, samples).argmax(1) == samples.labels).sum())
    client.report(name, agreed, len(samples))
    return agreed
