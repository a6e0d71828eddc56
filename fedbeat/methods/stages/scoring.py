"""Scoring a model where the data is."""

from torch import Tensor, nn

from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.targets.target import Detail, MetricSums, Target


def class_logits(client: Client, module: nn.Module, samples: Samples) -> Tensor:
    """Return the logits, [N, C], without those of classes that only the public data has."""
    return client.predict(module, samples)[:, : client.description.num_classes]


def report_test(
    client: Client,
    module: nn.Module,
    samples: Samples,
    with_ranking: bool = True,
    target: Target | None = None,
) -> None:
    """Report the test metrics. `with_ranking` adds the larger sums, such as those for AUROC."""
    report_metrics(client, module, samples, "full" if with_ranking else "standard", target)


def report_metrics(
    client: Client,
    module: nn.Module,
    samples: Samples,
    detail: Detail,
    target: Target | None = None,
) -> None:
    """Report the module's test metrics on the samples, in so much detail."""
    sums = _metric_sums(client, module, samples, detail if samples else "brief", target)
    for name, (total, count) in sums.items():
        client.report(name, total, count)


def report_agreement(client: Client, name: str, module: nn.Module, samples: Samples) -> int:
    """Report the share of samples whose label the module predicts, and return their number."""
    agreed = int((class_logits(client, module, samples).argmax(1) == samples.labels).sum())
    client.report(name, agreed, len(samples))
    return agreed


def report_holdout_score(client: Client, module: nn.Module) -> float:
    """Report how well the module fits the held-out labels, and return the sum of their scores.

    A class scores 1 if it is predicted. Any other outcome scores minus its loss.
    """
    samples = client.holdout
    if client.description.predicts_classes:
        return report_agreement(client, "holdout_agreement", module, samples)
    losses = client.description.target.losses(client.predict(module, samples), samples.labels)
    client.report("holdout_loss", losses.sum(), len(samples))
    return -float(losses.sum())


def report_client_test(client: Client, module: nn.Module, target: Target | None = None) -> None:
    """Report the main metric on the client's own test samples, such as `client_accuracy`."""
    sums = _metric_sums(client, module, client.test, "brief", target)
    del sums["test_loss"]
    for name, (total, count) in sums.items():
        client.report(f"client_{name.removeprefix('test_')}", total, count)


def report_client_scores(
    client: Client, module: nn.Module, with_agreement: bool = True, target: Target | None = None
) -> None:
    """Report all scores of a finished model on the client's own test and held-out samples.

    Secure sums add up only what every client reports. So under them, a client reports even if it
    has no such samples.
    """
    description = client.description
    if client.test or (description.hides_sizes and description.client_tests):
        report_client_test(client, module, target)
    if client.holdout or (description.hides_sizes and description.held_out):
        sums = _metric_sums(client, module, client.holdout, "full", target)
        sums["loss"] = sums.pop("test_loss")
        # Held-out labels may be wrong, so a match with them is called agreement, not accuracy.
        agreement = sums.pop("test_accuracy", None)
        if agreement and with_agreement:
            sums["agreement"] = agreement
        for name, (total, count) in sums.items():
            client.report(f"holdout_{name}", total, count)


def report_out_of_fold(client: Client, outputs: Tensor, target: Target) -> None:
    """Report all scores of the out-of-fold outputs, [N, W], of the client's training rows."""
    # `out_of_fold_loss` is the loss that the stack was fitted by, which may allow for wrong labels.
    renamed = {"test_loss": "model_loss", "test_accuracy": "agreement"}
    for name, (total, count) in target.metric_sums(outputs, client.train.labels, "full").items():
        client.report(f"out_of_fold_{renamed.get(name, name)}", total, count)


def _metric_sums(
    client: Client, module: nn.Module, samples: Samples, detail: Detail, target: Target | None
) -> MetricSums:
    """Return the sums of a calibrated `target`, or else of the one that all agreed on."""
    target = target or client.description.target
    return target.metric_sums(client.predict(module, samples), samples.labels, detail)
