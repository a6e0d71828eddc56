"""What the coordinator and the sites of a private run have agreed on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedbeat.federation.privacy.budget import Budget
from fedbeat.federation.privacy.options import Privacy
from fedbeat.federation.protocol import OPENING, Call
from fedbeat.seeding import derive

# Splitting a secret costs the square of the number of shares, so only so many sites hold one.
HOLDERS = 15


@dataclass(frozen=True)
class Rules:
    """What both ends know of a sum. `label` is the moment in the run that it belongs to."""

    label: str
    quorum: int
    colluding: int

    def holders(self, names: Collection[str]) -> list[str]:
        """Who holds the shares numbered 1, 2 and so on."""
        drawn = sorted(names, key=lambda name: derive(self.label, name))
        return drawn[: max(HOLDERS, 2 * self.colluding + 1)]

    def shares_needed(self, holders: Collection[str]) -> int:
        return max(len(holders) // 2, self.colluding) + 1


@dataclass(frozen=True)
class Terms:
    """A run's privacy and its sites."""

    privacy: Privacy
    sites: Sequence[str]

    def __post_init__(self) -> None:
        self.privacy.require_sites(len(self.sites))

    @property
    def quorum(self) -> int:
        return self.privacy.quorum(len(self.sites))

    @cached_property
    def budget(self) -> Budget:
        assert self.privacy.epsilon
        return Budget(self.privacy.epsilon, self.privacy.delta)

    def total_noise(self, noise: float) -> float:
        """The deviation of all sites' noise together, which is more than a release needs."""
        return noise * (len(self.sites) / self.privacy.noise_shares(len(self.sites))) ** 0.5

    def rules_for(self, call: Call) -> Rules:
        """The description is of all sites: a second one of fewer would give the others away."""
        quorum = len(self.sites) if call.stage == OPENING else self.quorum
        return Rules(f"{call.stage} {call.round}.{call.exchange}", quorum, self.privacy.colluding)
