"""What everyone knows about the data: its schema, and how much of it the clients have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from fedbeat.data.schema import Schema


@dataclass(frozen=True)
class Description(Schema):
    """A `Schema`, with how much data the clients have.

    Args:
        sizes: Each client's number of training samples, by name.
        held_out: The number of samples that all clients hold out together.
        drawn: The number of those and of the training samples that were drawn and checked.
        client_tests: Whether clients have test samples of their own.
        has_truth: Whether this is a simulation that knows the true labels.
        public_size: The number of public samples.
        public_labelled: Whether the public samples have labels.
        public_classes: Classes that only the public data has. Their outputs follow the others.
        hides_sizes: Whether `sizes` are only equal parts of the total, as in a private run.
        releases: Under differential privacy, the noise and the rate of each release that it took.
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
    drawn: int = 0

    @property
    def schema(self) -> Schema:
        """The schema alone, without anything that was counted."""
        return Schema(**{field.name: getattr(self, field.name) for field in fields(Schema)})

    @property
    def has_epsilon(self) -> bool:
        """Whether the run is under differential privacy."""
        return bool(self.releases)

    @property
    def size(self) -> int:
        """The number of all clients' training samples."""
        return sum(self.sizes.values())
