"""FedMD (Li and Wang, 2019), in the four phases of Tsankova and Momcheva (2020).

public       A: each client trains its own network on the public data.
private      B: each fine-tunes it on its private data.
collaborate  C: each round, clients score a fresh sample of the public data, learn the consensus
             of all their scores (digest), and train on their private data again (revisit).
pooled       D: the networks of phase A train on all private data together, as an upper bound.

`control` takes phase C's private steps without its digest, to tell collaboration from practice.
Phase C is in stages/collaborate.py, and stages/corrected_collaboration.py adds the correction of
wrong labels. federation/loop.py plays the rounds of every stage.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.errors import require, require_at_least
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.stages.checks.assessing import Assess
from fedbeat.methods.stages.checks.checking import Checking
from fedbeat.methods.stages.checks.rows import has_enough_checks
from fedbeat.methods.stages.collaborate import Collaborate
from fedbeat.methods.stages.consensus import Consensus
from fedbeat.methods.stages.corrected_collaboration import (
    CollaborateOnBeliefs,
    CollaborateOnPosteriors,
)
from fedbeat.methods.stages.participants import (
    PLANS,
    Participant,
    assign_participants,
    client_setups,
    count_outputs,
)
from fedbeat.methods.stages.personal import Alone
from fedbeat.modules.distill_student import Criterion, DistillStudent
from fedbeat.noise.evidence import MAX_CLASSES_FOR_FULL_T
from fedbeat.noise.saved_state import CHECKS

log = logging.getLogger(__name__)

DEFAULT_ALIGNMENT = 5000
# Set aside in the cap for what a client reports in one round: its losses and accuracies.
REPORT_BYTES = 512
# Up to so many public samples, a pass in the default batches is only a few steps.
FEW_PUBLIC_SAMPLES = 1000


@dataclass(frozen=True)
class FedMD(Method):
    """Clients with different networks learn from each other's outputs on public data.

    For a target other than classes, the consensus is the mean of the outputs, and each client
    calibrates its network on its own held-out rows. The options for class scores do not apply.
    With at most 1,000 public samples, `public`, `collaborate` and `digest` then take more steps: if
    their `epochs` and `batch_size` are both the defaults, those become null and 32.

    Args:
        participants: Each client's network, optimiser and settings. By default all use `--network`.
        public: Phase A.
        private: Phase B.
        collaborate: The rounds of phase C, and the private steps in each of them.
        digest: The steps on the consensus in each round of phase C. Its own `rounds` and
            `participation` are not used.
        alignment: The public samples that are scored in each round: a number, or a share such
            as 1.0. By default 5,000, or all if there are fewer.
        augment: Vary the alignment images, in the same way at every client. This widens the
            ground on which clients can teach each other.
        max_bytes: A cap on one round's bytes, both ways and over all clients. The alignment
            sample shrinks to fit.
        consensus: How the scores are averaged.
        criterion: The digest's loss: the `absolute` error of the logits, or `kl`.
        temperature: For `kl`.
        revisit_first: In each round, take the private steps before scoring, so that a client ends
            on the consensus, and not on its own class shares.
        loss: The loss on private labels: a class from logits and labels to a mean loss. Where
            clients' class shares differ, give LogitAdjustedCrossEntropy.
        correct: Revisit the private labels through a transition matrix that all clients share,
            and learn from checked labels. By default it is on, unless `loss` is given or there are
            over 100 classes. The paper's method has false.
        pooled: Phase D.
        with_pooled: Let `fit` run phase D. The command `pooled` runs it in any case.
        with_control: Let `fit` run the control. The command `control` runs it in any case.
    """

    participants: list[Participant] = field(default_factory=list)
    public: Plan = Plan(rounds=3, batch_size=128, optimizer="Adam", lr=0.001)
    private: Plan = Plan(rounds=2, epochs=None, optimizer="Adam", lr=0.001)
    collaborate: Plan = Plan(rounds=10, epochs=2, optimizer="Adam", lr=0.001)
    digest: Plan = Plan(batch_size=256, optimizer="Adam", lr=0.001)
    alignment: int | float | None = None
    augment: Augment = field(default_factory=Augment)
    max_bytes: int | None = None
    consensus: Consensus = field(default_factory=Consensus)
    criterion: Criterion = "absolute"
    temperature: float = 1.0
    revisit_first: bool = False
    loss: Blueprint | None = None
    correct: bool | None = None
    pooled: Plan = Plan(rounds=3, epochs=None, optimizer="Adam", lr=0.001)
    with_pooled: bool = False
    with_control: bool = False

    personal_options = ("participants",)
    needs_classes = False

    @property
    def simulation_only(self) -> str | None:
        reason = (
            "phase D trains on all sites' samples in one place. Set --method.with_pooled false."
        )
        return reason if self.with_pooled else None

    def __post_init__(self) -> None:
        object.__setattr__(self, "augment", Augment.of(self.augment))
        if isinstance(self.alignment, float):
            require(0 < self.alignment <= 1, "method.alignment as a share must be in (0, 1].")
        else:
            require_at_least("method.alignment", self.alignment, 1)
        require(
            self.temperature > 0, f"method.temperature must be above 0, not {self.temperature}."
        )
        require(
            self.consensus.scores == "logits" or self.criterion == "kl",
            "A consensus of probabilities has no logits to match. Set --method.criterion kl.",
        )

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(
            description.public_size,
            "FedMD needs public data: give --data.public, or --data.public_share to cut it from "
            "the source.",
        )
        require(not self.augment or description.kind == "image", "method.augment needs images.")
        if not description.predicts_classes:
            self._refuse_options_for_classes()
        participants = assign_participants(self.participants, description, network)
        loss = Blueprint.of(self.loss or nn.CrossEntropyLoss)
        plans = self._plans(description)
        setups = partial(client_setups, participants, plans)

        # Phases A and B: transfer learning, from the public data to each client's private data.
        public = Alone("public", plans["public"], setups(train="public"), data="public")
        private = Alone("private", self.private, setups(train="private"), after="public", loss=loss)

        # Phase C: the clients teach each other through their scores on the public data.
        student = Blueprint(DistillStudent, criterion=self.criterion, temperature=self.temperature)
        options: dict[str, Any] = {
            "plan": plans["collaborate"],
            "learners": setups(train="collaborate", digest="digest"),
            "loss": loss,
            "alignment": self._alignment_size(description),
            "augment": self.augment,
            "consensus": self.consensus,
            "weights": self._vote_weights(participants, description),
            "student": student,
            "revisit_first": self.revisit_first,
        }
        corrects = self._corrects(description)
        phase_c = CollaborateOnPosteriors if corrects else Collaborate
        collaborate = phase_c("collaborate", after="private", **options)
        collaboration: list[Stage[Any]] = [collaborate]
        if corrects and has_enough_checks(description):
            retrain = CollaborateOnBeliefs("retrain", after="collaborate", **options)
            collaboration += [Checking(CHECKS, collaborate), retrain, Assess("assess", retrain)]

        # What phase C is measured against: its private steps alone, and phase D.
        control = Alone(
            "control",
            plans["collaborate"],
            setups(train="collaborate"),
            after="private",
            loss=loss,
            role="yardstick" if self.with_control else "spare",
            may_be_absent=True,
        )
        pooled = Alone(
            "pooled",
            self.pooled,
            setups(train="pooled"),
            data="pooled",
            after="public",
            loss=loss,
            role="yardstick" if self.with_pooled else "spare",
        )
        return [public, private, *collaboration, control, pooled]

    def _plans(self, description: Description) -> dict[str, Plan]:
        """Return the plan of each phase, as it suits the data."""
        plans = {phase: getattr(self, phase) for phase in PLANS}
        if not description.predicts_classes and description.public_size <= FEW_PUBLIC_SAMPLES:
            for phase in ("public", "collaborate", "digest"):
                plan, default = plans[phase], getattr(FedMD, phase)
                if (plan.epochs, plan.batch_size) == (default.epochs, default.batch_size):
                    plans[phase] = replace(plan, epochs=None, batch_size=32)
        plans["digest"] = replace(plans["digest"], rounds=self.collaborate.rounds)
        if not description.public_labelled:  # Phase A then only makes the first weights.
            plans["public"] = replace(plans["public"], rounds=1)
        return plans

    def _refuse_options_for_classes(self) -> None:
        is_given = {
            "correct": self.correct,
            "loss": self.loss is not None,
            "criterion": self.criterion != "absolute",
            "consensus.scores": self.consensus.scores != "logits",
            "consensus.weights": self.consensus.weights == "quality",
            "consensus.sharpen": self.consensus.sharpen != 1,
        }
        flags = ", ".join(f"--method.{name}" for name, given in is_given.items() if given)
        require(not flags, f"As given, {flags} would need one class for each row. Leave that out.")

    def _corrects(self, description: Description) -> bool:
        if self.correct is None:
            has_full_transition = description.num_classes <= MAX_CLASSES_FOR_FULL_T
            return self.loss is None and description.predicts_classes and has_full_transition
        return self.correct

    def _vote_weights(
        self, participants: Mapping[str, Participant], description: Description
    ) -> dict[str, float]:
        """Return each client's weight in the consensus."""
        # Where sizes are hidden from the server, each client multiplies its vote by its size.
        by_size = self.consensus.weights == "samples" and not description.hides_sizes
        return {
            client: participant.weight * (description.sizes[client] if by_size else 1)
            for client, participant in participants.items()
        }

    def _alignment_size(self, description: Description) -> int:
        """Return the number of public samples that are scored in each round."""
        size = self.alignment or min(DEFAULT_ALIGNMENT, description.public_size)
        if isinstance(size, float):
            size = max(1, round(size * description.public_size))
        require(
            size <= description.public_size,
            f"The alignment sample of {size:,} is larger than the public data, which has "
            f"{description.public_size:,}. Lower --method.alignment.",
        )
        if self.max_bytes is None:
            return size
        # Per sample and client: its row twice, the scores up and the consensus down, at 4 bytes.
        bytes_per_sample = 8 + 8 * count_outputs(description)
        clients = len(description.sizes)
        fixed_bytes = REPORT_BYTES
        if self._corrects(description):  # T comes down, and counts go up, in round 1 twice.
            fixed_bytes += 12 * description.num_classes**2
        max_size = (self.max_bytes // clients - fixed_bytes) // bytes_per_sample
        require(
            max_size >= 1,
            f"max_bytes is {self.max_bytes:,}, but a round with one alignment sample needs "
            f"{clients * (fixed_bytes + bytes_per_sample):,}."
            + " --method.correct false needs less."
            * self._corrects(description),
        )
        if max_size < size:
            log.info("To stay within max_bytes, each round aligns on %d samples.", max_size)
        return min(size, max_size)
