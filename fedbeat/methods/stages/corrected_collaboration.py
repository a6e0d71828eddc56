"""FedMD's phase C with wrong labels. A C×C table T needs no common architecture.

After a digest, each client extracts the samples that its network is sure of, as in FedBeat, and
counts their predictions against their labels. The sum of those counts gives T. The next revisit
trains on P(true class | input, label) under that T. True labels are seldom disputed where a network
is sure, so T is then near the identity, and they stay as they are.

The counts are plain sums, which a median does not protect. A participant of weight 0 adds none.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.methods.stages.balance import balancing_bias, soft_counts
from fedbeat.methods.stages.checks.rows import weighted_beliefs
from fedbeat.methods.stages.collaborate import Collaborate, measure_quality
from fedbeat.methods.stages.diagnostics import report_shared_transition
from fedbeat.methods.stages.extraction import (
    MAX_BIAS,
    NO_PSEUDO_LABEL,
    confident_predictions,
    median_thresholds,
)
from fedbeat.methods.stages.personal import PersonalNetwork
from fedbeat.methods.stages.scoring import class_logits
from fedbeat.methods.stages.shared_transition import (
    MAX_SHARPNESS,
    client_transition,
    transition_message,
)
from fedbeat.noise.likelihood import select_log_columns, sharpened_posterior
from fedbeat.noise.saved_state import CHECKS
from fedbeat.noise.transition import agreement_rate, confusion_counts

# The sharpness β is 1, plus this times the share of the extracted labels that are disputed.
SHARPENING = 4.0
# The bias that breaks ties between classes is fitted on at most so many public samples.
BIAS_SAMPLES = 1000
# The bias's limit grows at this slope with the share of labels that are disputed. With true labels
# the limit is near 0, since a rare class is then really rare.
BIAS_LIMIT_SLOPE = 3.0


@dataclass(frozen=True)
class ExtractedCounts:
    """The `confusion_counts` of all clients' extracted samples, [C, C]. It is empty at first."""

    counts: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True, kw_only=True)
class CollaborateOnPosteriors(Collaborate):
    """Revisits the private labels as a T that all clients share corrects them."""

    state_type = ExtractedCounts

    # On the server

    def round(self, server: Server, state: ExtractedCounts) -> ExtractedCounts:
        classes = server.description.num_classes
        like = {"counts": torch.zeros(classes, classes)}
        counts = state.counts
        if not counts.any():
            counts = server.aggregate(self.count, clients=server.choose(), like=like).tensors[
                "counts"
            ]
        if sums := self.collaborate(server, transition_message(counts), like):
            # Earlier rounds stand in for the clients that were not drawn.
            counts = sums["counts"] + (1 - self.plan.participation) * counts
        if counts.any():
            server.log("disputed", 1 - agreement_rate(counts))
        return ExtractedCounts(counts)

    # On a client

    def count(self, client: Client, message: Message) -> Message:
        """Count with the network of phase B, for the first revisit."""
        personal = self.load_network(client)
        counts = self._extract(personal, personal.predict_classes())
        personal.save()
        return Message({"counts": counts})

    def after_digest(self, personal: PersonalNetwork) -> Tensors:
        logits = personal.predict_classes()
        if self.consensus.weights == "quality":
            measure_quality(personal, logits)
        return {"counts": self._extract(personal, logits)}

    def revisit(self, personal: PersonalNetwork, message: Message) -> None:
        client, notes = personal.client, personal.notes
        if notes.balanced_logits is None:  # The client has missed every round so far.
            self._extract(personal, personal.predict_classes())
        assert notes.balanced_logits is not None and notes.extracted_counts is not None
        agreement, extracted = agreement_rate(notes.extracted_counts), notes.extracted_counts.sum()
        personal.transition = client_transition(message, agreement, int(extracted))
        log_columns = select_log_columns(personal.transition, client.train.labels, client.trusted)
        sharpness = min(1 + SHARPENING * (1 - message.scalars["agreement"]), MAX_SHARPNESS)
        soft_labels = sharpened_posterior(notes.balanced_logits, log_columns, sharpness)
        is_overruled = soft_labels.argmax(1) != client.train.labels
        client.report("relabelled", is_overruled.sum(), len(is_overruled))
        self.train_on_labels(personal, soft_labels)

    def hand_over(self, client: Client, message: Message) -> None:
        super().hand_over(client, message)
        if (transition := (client.load() or {}).get("transition")) is not None:
            report_shared_transition(client, transition)

    def _extract(self, personal: PersonalNetwork, logits: Tensor) -> Tensor:
        """Return the client's part of the counts, and keep what its next revisit needs.

        Checked labels are not counted, and nor are those of a client whose vote has no weight.

        Args:
            logits: The network's, on the client's training samples, [N, C].
        """
        client = personal.client
        is_unchecked = ~client.trusted
        labels = client.train.labels[is_unchecked]
        disputed = 1 - agreement_rate(extracted_counts(logits[is_unchecked], labels))
        logits = logits + _tie_breaking_bias(personal, min(BIAS_LIMIT_SLOPE * disputed, MAX_BIAS))
        counts = extracted_counts(logits[is_unchecked], labels)
        personal.notes.balanced_logits, personal.notes.extracted_counts = logits, counts
        return counts * (self.weights[client.name] > 0)


@dataclass(frozen=True, kw_only=True)
class CollaborateOnBeliefs(Collaborate):
    """Revisits the beliefs that drawn checks have given, in place of the labels."""

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, CHECKS)

    def revisit(self, personal: PersonalNetwork, message: Message) -> None:
        self.train_on_labels(personal, weighted_beliefs(personal.client))


def extracted_counts(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the `confusion_counts`, [C, C], of the surer half of each predicted class."""
    probabilities = logits.softmax(1)
    is_sure = (
        confident_predictions(probabilities, median_thresholds(probabilities)) != NO_PSEUDO_LABEL
    )
    return confusion_counts(logits[is_sure], labels[is_sure])


def _tie_breaking_bias(personal: PersonalNetwork, max_bias: float) -> Tensor:
    """Return a bias on the logits, [C], that evens out the classes among public samples.

    Without it, a class that is mislabelled about as often as not would vanish.
    """
    client = personal.client
    assert client.public is not None
    rows = torch.randperm(len(client.public), generator=client.random)[:BIAS_SAMPLES]
    logits = class_logits(client, personal.network, client.public[rows].with_targets())
    return balancing_bias(lambda bias: soft_counts(logits + bias), logits.shape[1], max_bias)
