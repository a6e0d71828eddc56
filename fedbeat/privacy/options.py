"""The options under `--trainer.privacy`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedbeat.errors import require, require_between
from fedbeat.notices import Serious

log = logging.getLogger(__name__)

MAX_SITES = 500
OPT_OUT = "--trainer.privacy.secure false"
NON_SECURE_REMEDY = (
    f"Or let the server read each client's replies, with {OPT_OUT}. Between sites, give that to "
    "`serve` and to every `join`."
)
TWO_SITES = (
    "If a run has only two sites, each can subtract its own part from a total, and so learns "
    "the other's part. So does a coordinator that either site runs or helps."
)


@dataclass(frozen=True)
class Privacy:
    """What protects the clients. At a site, these are the limits of what it agrees to.

    Args:
        secure: Mask all that clients send, so that the server learns only totals over several.
            `serve` and `join` do so unless this is set to false.
        epsilon: Differential privacy's ε for the whole run, for a row or a group of rows.
        delta: Its δ. Keep it well below one over the number of rows.
        colluding: How many clients may share all they know with the server, in a secure run.
    """

    secure: bool = False
    epsilon: float | None = None
    delta: float = 1e-5
    colluding: int = 1

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            require_between("trainer.privacy.epsilon", self.epsilon, 0.1, 100)
        require_between("trainer.privacy.delta", self.delta, 1e-12, 0.01)
        require_between("trainer.privacy.colluding", self.colluding, 0, MAX_SITES)

    @classmethod
    def of(cls, options: "Privacy | Mapping[str, Any] | None") -> "Privacy | None":
        """Return the options as a `Privacy`, or None if they turn nothing on."""
        privacy = cls(**options) if isinstance(options, Mapping) else options
        if privacy is None or privacy == cls():
            return None
        require(
            privacy.secure or privacy.epsilon,
            "trainer.privacy.delta and .colluding do nothing without .epsilon or .secure.",
        )
        return privacy

    @property
    def min_sites(self) -> int:
        """The fewest clients of a run. Where several may collude, there must be two more."""
        if not self.secure:
            return 1
        return self.colluding + 2 if self.colluding > 1 else 2

    def noise_shares(self, sites: int) -> int:
        """Return how many clients' noise adds up to the whole: all that do not collude."""
        return sites - self.colluding if self.secure else 1

    def require_sites(self, sites: int) -> None:
        """Refuse a number of sites that secure sums cannot serve."""
        require(
            not self.secure or sites > 1,
            f"No sum can hide the part of a single client. Add another. {NON_SECURE_REMEDY}",
        )
        require(
            not self.secure or self.min_sites <= sites <= MAX_SITES,
            f"Secure sums need from {self.min_sites} to {MAX_SITES} clients, and there are "
            f"{sites}. A total of fewer would show what the others sent.",
        )

    def warn_of_two_sites(self, sites: int) -> None:
        if self.secure and sites == 2:
            log.warning(Serious(TWO_SITES))

    def shortfalls(self, requested: "Privacy | None") -> list[str]:
        """Return the flags that a run's privacy must add to keep to this site's limits."""
        requested = requested or Privacy()
        is_met = {"secure": requested.secure or not self.secure}
        is_met["colluding"] = not requested.secure or requested.colluding >= self.colluding
        if self.epsilon:
            is_met["epsilon"] = bool(requested.epsilon and requested.epsilon <= self.epsilon)
            is_met["delta"] = requested.delta <= self.delta
        return [
            f"--trainer.privacy.{name} {str(getattr(self, name)).lower()}"
            for name, is_kept in is_met.items()
            if not is_kept
        ]


class Withheld(Exception):
    """A site keeps a reply back. The text continues "Client NAME …", and must hold no data."""
