"""JointTransition: the classifier and T are estimated in turns, T from counts alone.

warmup   Average classifiers trained on the noisy labels.
balance  Where two labels are about equally likely, settle it so that no class goes empty.
joint    Train through T. The same steps count predictions against labels, for the next T.

With drawn checks, the stages of `stages/checks` follow.

It builds on forward correction (Patrini et al., 2017), on estimating label noise by EM (Dawid and
Skene, 1979; Goldberger and Ben-Reuven, 2017), on counting predictions against labels (Northcutt et
al., 2021), on sharpened targets divided by the class's share (Xie et al., 2016), on annealing (Ueda
and Nakano, 1998), and on balancing by Sinkhorn's iteration (Asano et al., 2020).
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require_between
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.stages.balance import Balance
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.checks.retraining import retraining_stages
from fedbeat.methods.stages.joint import Joint
from fedbeat.methods.stages.outvoting import GuardedWarmup
from fedbeat.methods.stages.private.network import PrivateNetwork, private_network
from fedbeat.modules.joint_classifier import JointClassifier
from fedbeat.modules.noisy_classifier import NoisyClassifier


@dataclass(frozen=True)
class JointTransition(Method):
    """Learns the classifier and how labels go wrong together. It needs no noise rate.

    Args:
        warmup: The training of the first classifier, on the noisy labels.
        joint: The training through T.
        tilt: How far `balance` may raise or lower a class's logit. 0 turns it off.
        by_client: Give each client its own odds that a label is right, and weigh its update by
            how far its labels beat chance.
        caution: How strongly to resist memorising, which shows as a gap between the agreement
            with trained and with held-out labels. 0 turns it off.
        annealing: By how much the sharpness β rises over the joint rounds, so that samples which
            lie between two classes come to take a side. 0 turns it off.
    """

    warmup: Plan = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
    joint: Plan = Plan(rounds=20, epochs=None, optimizer="Adam", lr=0.002, schedule="cosine")
    tilt: float = 1.0
    by_client: bool = True
    caution: float = 2.0
    annealing: float = 1.0

    def __post_init__(self) -> None:
        require_between("method.tilt", self.tilt, 0, 10)
        require_between("method.caution", self.caution, 0, 10)
        require_between("method.annealing", self.annealing, 0, 10)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        noisy = Blueprint(NoisyClassifier, network=network)
        joint = Blueprint(JointClassifier, network=network)
        last = Joint(
            "joint",
            self.joint,
            joint,
            after="warmup",
            by_client=self.by_client,
            caution=self.caution,
            annealing=self.annealing,
        )
        return [
            GuardedWarmup("warmup", self.warmup, noisy),
            Balance("balance", noisy, self.tilt, self.warmup),
            last,
            *retraining_stages(last, network, description),
        ]

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        network = private_network(description, network)
        loss = Blueprint(nn.CrossEntropyLoss)
        rounds = self.warmup.rounds + self.joint.rounds
        return [PrivateNetwork("joint", rounds, self.warmup.rounds, "always", network, loss)]
