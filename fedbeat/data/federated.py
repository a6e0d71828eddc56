"""The options under `--data`."""

from dataclasses import dataclass, field
from pathlib import Path

from fedbeat.data.augment import Augment
from fedbeat.data.availability import Availability
from fedbeat.data.noise import Noise
from fedbeat.data.splits import Split
from fedbeat.data.tokenizer import Text
from fedbeat.errors import require, require_at_least


@dataclass(frozen=True)
class FederatedData:
    """Which data to read, and how clients come to hold it.

    Args:
        source: A named set (digits, cifar10, cifar100, svhn, mnist, fashion_mnist, emnist,
            emnist_letters) or a path: .npz, Parquet images, or texts in CSV.
        test: Test data. A named set brings its own.
        public: FedMD's public data, by name or path. It may be unlabelled.
        root: The folder that holds or receives named sets. By default ~/.cache/fedbeat.
        encoding: The encoding of text files, where it is not UTF-8.
        classes: Keep only these classes, by name or by position.
        clients: The number of clients, unless a field names them.
        samples_per_client: Each client's samples, held-out ones included. By default all data is
            shared out.
        split: IID, BalancedIID, Dirichlet, SomeClasses, ByField, ByWorker or SortedUsers. By
            default the field `client` makes the clients, else the field `user`, else chance.
        noise: Label noise to add: InstanceDependent, Symmetric, PairFlip, ByClient or Given.
        holdout: The share of each client's own labels that is kept out of training, to measure
            agreement and to choose a round.
        test_share: A share of the source to test on when there is no other test data. Where the
            source has users, it takes whole users.
        client_test_share: A share of each client's rows to test on, for accuracy by client.
        public_share: A share of the source, after `test_share`, to make public.
        test_samples: Use at most this many test samples.
        public_samples: Use at most this many public samples.
        public_labels: Whether the public data's labels are used.
        shared_classes: Whether a public class is the private class of the same name. By default
            it is, if both have exactly the same names.
        drop_duplicates: Keep only the first of equal texts. By default this is done where a share
            for testing is cut from texts that have no user, lest a test text be trained on.
        augment: Augmentation of training images.
        text: Cleaning and tokenising.
        availability: When simulated clients miss rounds.
    """

    source: str | Path
    test: str | Path | None = None
    public: str | Path | None = None
    root: str | Path | None = None
    encoding: str | None = None
    classes: list[int | str] | None = None
    clients: int = 10
    samples_per_client: int | None = None
    split: Split | None = None
    noise: Noise | None = None
    holdout: float = 0.1
    test_share: float = 0.0
    client_test_share: float = 0.0
    public_share: float = 0.0
    test_samples: int | None = None
    public_samples: int | None = None
    public_labels: bool = True
    shared_classes: bool | None = None
    drop_duplicates: bool | None = None
    augment: Augment = field(default_factory=Augment)
    text: Text = field(default_factory=Text)
    availability: Availability = field(default_factory=Availability)

    def __post_init__(self) -> None:
        for name in ("clients", "samples_per_client", "test_samples", "public_samples"):
            require_at_least(f"data.{name}", getattr(self, name), 1)
        for name in ("holdout", "test_share", "client_test_share", "public_share"):
            share = getattr(self, name)
            require(0 <= share < 1, f"data.{name} must be at least 0 and below 1, not {share}.")
        require(
            self.public is None or not self.public_share,
            "Give either data.public or data.public_share, not both.",
        )
