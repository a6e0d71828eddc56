"""Simulated clients that come and go."""

from dataclasses import dataclass, field

from fedbeat.errors import require, require_between
from fedbeat.seeding import derive_seed


@dataclass(frozen=True)
class Absence:
    """A client's time away.

    Args:
        client: Its name.
        first: The first round that it misses.
        last: The last round that it misses. Without one, it leaves for good.
        stage: The stage that it misses them in. By default, every stage that chooses clients.
    """

    client: str | int
    first: int = 1
    last: int | None = None
    stage: str | None = None

    def __post_init__(self) -> None:
        require(
            1 <= self.first <= (self.first if self.last is None else self.last),
            f"The absence of client {self.client} needs 1 <= first <= last.",
        )

    def covers(self, client: str, stage: str, round: int) -> bool:
        return (
            client == str(self.client)
            and self.stage in (None, stage)
            and self.first <= round <= (self.last or round)
        )


@dataclass(frozen=True)
class Availability:
    """When clients miss rounds.

    Args:
        dropout: The chance that a client misses any one round.
        absences: Planned times away.
    """

    dropout: float = 0.0
    absences: list[Absence] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_between("dropout", self.dropout, 0, 1)

    def is_present(self, client: str, seed: int, stage: str, round: int) -> bool:
        if any(absence.covers(client, stage, round) for absence in self.absences):
            return False
        return (
            not self.dropout
            or derive_seed(seed, "away", stage, round, client) >= self.dropout * 2**63
        )
