"""What everyone knows about the data: its schema, and how much of it the clients have."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from fedbeat.data.schema import Schema
from fedbeat.data.verdicts.shares import WrongShare

# The limits of a batch: its samples, and those samples times the classes.
MAX_BATCH_ROWS = 16_384
MAX_LOGITS = 2**20


@dataclass(frozen=True)
class Description(Schema):
    """A `Schema`, with how much data the clients have.

    Args:
        sizes: Each client's number of training samples, by name.
        held_out: The number of samples that all clients hold out together.
        client_tests: Whether clients have test samples of their own.
        has_truth: Whether this is a simulation that knows the true labels.
        public_size: The number of public samples.
        public_labelled: Whether the public samples have labels.
        public_classes: Classes that only the public data has. Their outputs follow the others.
        hides_sizes: Whether `sizes` are only equal parts of the total, as in a private run.
        releases: Under differential privacy, the noise and the rate of each release that it took.
        allows_exact_bound: Whether the rest of that budget may be planned by the exact bound.
        allows_curves: Whether the linear model under ε may have a curve for each number.
        hides_rare_names: Whether the categories that few rows hold went unnamed.
        has_fixed_cohort: Whether every secure sum has held all clients.
        checked: The number of training and held-out labels that a person has checked. Of those,
            `drawn` were drawn at random, and `found_wrong` were wrong.
        noise: The `WrongShare` that follows from them.
        cohort: The fields of a `Variable` for each column of the report's table of the cohort.
        totals: Coarse counts by column, which sites compare their own with. They are not stored.
    """

    sizes: Mapping[str, int]
    held_out: int = 0
    client_tests: bool = False
    has_truth: bool = False
    public_size: int = 0
    public_labelled: bool = False
    public_classes: Sequence[str] = ()
    hides_sizes: bool = False
    releases: Sequence[Sequence[float]] = ()
    allows_exact_bound: bool = True
    allows_curves: bool = True
    hides_rare_names: bool = True
    has_fixed_cohort: bool = True
    checked: int = 0
    drawn: int = 0
    found_wrong: int = 0
    noise: Mapping[str, float | None] = field(default_factory=lambda: asdict(WrongShare()))
    cohort: Sequence[Mapping[str, Any]] = ()
    totals: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def schema(self) -> Schema:
        """The schema alone, without anything that was counted."""
        return Schema(**{part.name: getattr(self, part.name) for part in fields(Schema)})

    @property
    def has_epsilon(self) -> bool:
        """Whether the run is under differential privacy."""
        return bool(self.releases)

    @property
    def max_batch_rows(self) -> int:
        """The largest number of samples to work on at once."""
        return min(MAX_BATCH_ROWS, MAX_LOGITS // self.target.width)

    @property
    def size(self) -> int:
        """The number of all clients' training samples."""
        return sum(self.sizes.values())
