"""Each client's own choice of network and training, in methods that share class scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import cycle
from typing import Any, cast

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import UserError, require, require_at_least
from fedbeat.federation.plan import Plan
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.personal import ClientSetup

PLANS = ("public", "private", "collaborate", "digest", "pooled")
# The options of a plan that are a client's to choose. The rest is the server's.
PARTICIPANT_OPTIONS = frozenset(option.name for option in fields(Plan)) - {
    "rounds",
    "participation",
}


@dataclass(frozen=True)
class Participant:
    """One client's own choices.

    Args:
        network: Its network: a name, or `{class_path, init_args}`. By default `--network`.
        plan: Options that replace those of every phase's plan, such as `{optimizer: SGD, lr: 0.1}`.
        phases: The same for single plans, such as `{digest: {batch_size: 64}}`.
        weight: Its weight in the consensus.
        name: The client that this is for. Participants without one go to the other clients in
            order, and start over if they run out.
    """

    network: Blueprint | None = None
    plan: dict[str, Any] = field(default_factory=dict)
    phases: dict[str, dict[str, Any]] = field(default_factory=dict)
    weight: float = 1.0
    name: str | int | None = None

    def __post_init__(self) -> None:
        if self.network is not None:
            object.__setattr__(self, "network", Blueprint.of(self.network))
        require_at_least("A participant's weight", self.weight, 0)
        unknown = set(self.phases) - set(PLANS)
        require(not unknown, f"There is no plan {sorted(unknown)}. There are: {', '.join(PLANS)}.")
        unknown = set(self.plan).union(*self.phases.values()) - PARTICIPANT_OPTIONS
        require(
            not unknown,
            f"A participant cannot set {sorted(unknown)}. It can set: "
            f"{', '.join(sorted(PARTICIPANT_OPTIONS))}.",
        )

    def adjust_plan(self, phase: str, plan: Plan) -> Plan:
        """Return a phase's plan with this participant's options in place of the shared ones."""
        changes = {**self.plan, **self.phases.get(phase, {})}
        return replace(plan, **changes) if changes else plan


def assign_participants(
    participants: Sequence[Participant], description: Description, default_network: Blueprint | None
) -> dict[str, Participant]:
    """Return each client's participant, with a network that suits the data.

    A client gets the participant with its name, or else the next one without a name.
    """
    named = {str(p.name): p for p in participants if p.name is not None}
    unknown = sorted(set(named) - set(description.sizes))
    require(not unknown, f"The participants {unknown} are not clients of this data.")
    unnamed = cycle([p for p in participants if p.name is None] or [Participant()])
    assigned = {}
    completed: dict[int, Participant] = {}  # Many clients may share a network, which is tried once.
    for client in description.sizes:
        participant = named.get(client) or next(unnamed)
        if id(participant) not in completed:
            choice = participant.network or default_network
            try:
                network = network_for(description, choice, count_outputs(description))
            except UserError as error:
                raise UserError(f"Client {client}: {error}") from error
            completed[id(participant)] = replace(participant, network=network)
        assigned[client] = completed[id(participant)]
    return assigned


def client_setups(
    assigned: Mapping[str, Participant], plans: Mapping[str, Plan], **phase_by_step: str
) -> dict[str, ClientSetup]:
    """Return each client's network, with its own version of a phase's plan for each step.

    Args:
        assigned: The result of `assign_participants`.
        plans: The shared plans, by phase.
        phase_by_step: Such as `train="private"`.
    """
    return {
        client: ClientSetup(
            cast(Blueprint, participant.network),
            {
                step: participant.adjust_plan(phase, plans[phase])
                for step, phase in phase_by_step.items()
            },
            own_start=True,
        )
        for client, participant in assigned.items()
    }


def count_outputs(description: Description) -> int:
    """Return the width of one head for the target and any classes of the public data alone."""
    return description.target.width + len(description.public_classes)
