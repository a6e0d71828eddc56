"""What the coordinator and the sites of a private run have agreed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedbeat.privacy.accountant import Budget
from fedbeat.privacy.options import Privacy


@dataclass(frozen=True)
class PrivacyAgreement:
    """The privacy options of a run, and the names of all of its sites."""

    privacy: Privacy
    sites: Sequence[str]

    def __post_init__(self) -> None:
        self.privacy.require_sites(len(self.sites))

    @cached_property
    def budget(self) -> Budget:
        """The run's ε and δ. Only a run under differential privacy has a budget."""
        assert self.privacy.epsilon
        return Budget(self.privacy.epsilon, self.privacy.delta)

    def total_noise(self, noise: float) -> float:
        """Return the standard deviation of all sites' noise together, where `noise` is needed.

        The total is larger, since the noise must be whole without the sites that may collude.
        """
        num_sites = len(self.sites)
        return noise * (num_sites / self.privacy.noise_shares(num_sites)) ** 0.5
