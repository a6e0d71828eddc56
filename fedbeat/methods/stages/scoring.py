"""Scoring a classifier where the data is."""

from torch import Tensor, nn

from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.targets.class_metrics import Counts, class_counts, overall_counts, ranking_counts


def class_logits(client: Client, module: nn.Module, samples: Samples) -> Tensor:
    """The logits of the clients' classes, without those that only the public data has."""
    return client.predict(module, samples)[:, : client.description.num_classes]


def report_test(
    client: Client,
    module: nn.Module,
    samples: Samples,
    by_class: bool = True,
    with_ranking: bool = True,
) -> None:
    logits = class_logits(client, module, samples)
    _report(client, overall_counts(logits, samples.labels))
    if by_class and samples:
        _report(client, class_counts(logits, samples.labels))
        if with_ranking:
            _report(client, ranking_counts(logits, samples.labels))


def report_agreement(client: Client, name: str, module: nn.Module, samples: Samples) -> int:
    """Report the share of samples whose label the module predicts, and return their number."""
    agreed = int((class_logits(client, module, samples).argmax(1) == samples.labels).sum())
    client.report(name, agreed, len(samples))
    return agreed


def report_own(client: Client, module: nn.Module, with_agreement: bool = True) -> None:
    """Report all scores of a finished model on the client's own test and held-out samples.

    Secure sums add up only what every client reports, so there one with no such samples does too.
    """
    described, samples = client.description, client.holdout
    if client.test or (described.hides_sizes and described.client_tests):
        report_agreement(client, "client_accuracy", module, client.test)
    if samples or (described.hides_sizes and described.held_out):
        logits = class_logits(client, module, samples)
        agreement, loss = overall_counts(logits, samples.labels).values()
        counts = class_counts(logits, samples.labels) | ranking_counts(logits, samples.labels)
        counts |= {"loss": loss} | ({"agreement": agreement} if with_agreement else {})
        _report(client, counts, "holdout_")


def _report(client: Client, counts: Counts, prefix: str = "") -> None:
    for name, (total, count) in counts.items():
        client.report(prefix + name, total, count)
