"""What the coordinator and the sites of a private run have agreed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedbeat.privacy.accountant import Budget
from fedbeat.privacy.options import Privacy


@dataclass(frozen=True)
class Terms:
    """A run's privacy and its sites."""

    privacy: Privacy
    sites: Sequence[str]

    def __post_init__(self) -> None:
        self.privacy.require_sites(len(self.sites))

    @cached_property
    def budget(self) -> Budget:
        assert self.privacy.epsilon
        return Budget(self.privacy.epsilon, self.privacy.delta)

    def total_noise(self, noise: float) -> float:
        """The deviation of all sites' noise together, which is more than a release needs."""
        return noise * (len(self.sites) / self.privacy.noise_shares(len(self.sites))) ** 0.5
