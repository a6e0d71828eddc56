"""The options under `--data`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

from fedbeat.blueprint import instantiate
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.text import Text
from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.simulation.availability import Absence, Availability
from fedbeat.data.simulation.noise import Noise
from fedbeat.data.simulation.splits import Split
from fedbeat.data.study.declared import StudySchema
from fedbeat.data.study.flags import settle_options
from fedbeat.data.study.schema_file import read_schema
from fedbeat.errors import require, require_at_least, require_between
from fedbeat.settings import plain
from fedbeat.targets.target import TargetKind

MAX_IMAGE_SIZE = 2048

if TYPE_CHECKING:
    from lightning import LightningDataModule
    from torch.utils.data import Dataset

    class DataFrame(Protocol):
        """That of pandas, which has no type annotations."""

        @property
        def iloc(self) -> Any: ...

    Place = str | Path | DataFrame | Dataset[Any] | LightningDataModule
else:
    Place = str | Path  # What the command line can give.


@dataclass(frozen=True)
class FederatedData:
    """Which data to read, and how clients come to hold it.

    Args:
        source: A named set (digits, cifar10, cifar100, svhn, mnist, fashion_mnist, emnist,
            emnist_letters) or a path: a folder of images, a table (CSV, TSV, Excel, JSON,
            Parquet), an .npz, or a folder with a file for each client. In Python: a DataFrame,
            Dataset or LightningDataModule.
        test: Test data. A named set brings its own.
        public: FedMD's public data, by name or path. It may be unlabelled.
        root: The folder that holds or receives named sets and an encoder's features. By default
            ~/.cache/fedbeat.
        encoding: The encoding of text files, where it is not UTF-8.
        classes: Keep only these classes, by name or by position. Where a row has several labels,
            the names of those to learn.
        clients: The number of clients, unless a field names them.
        samples_per_client: Each client's samples, held-out ones included. By default all data is
            shared out.
        split: IID, BalancedIID, Dirichlet, DirichletByClass, LongTail, SomeClasses, ByField,
            ByWorker or SortedUsers. By default the field `client` makes the clients, else the
            field `user`, else chance.
        noise: Label noise to add: InstanceDependent, Symmetric, PairFlip, ByClient,
            ClientRates, Confusable or Given.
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
        drop_duplicates: Keep only the first of equal samples. By default this is done where a share
            for testing is cut from texts that have no user.
        augment: Augmentation of training images. In Python, also a callable such as
            `v2.RandAugment()`.
        text: Cleaning and tokenising.
        availability: When simulated clients miss rounds.
        label_column: A table's column of labels, if it is not called `label`.
        client_column: Its column of clients, if that is not called `client`.
        text_column: Its column of texts, if that is not called `text`.
        image_column: Its column of images or of their paths. By default it is found by content.
        id_column: The column that `predict` and `audit` copy, if that is not called `id`.
        features: The columns to learn from. By default all that have no other role.
        ignore: Columns not to learn from.
        categorical: Columns whose numbers are names, such as postcodes.
        decimal: The decimal mark, a point or a comma, where a table's numbers leave it open.
        image_size: Stretch images to a square of this side. By default that is the encoder's
            own, or 64, but smaller images of one size keep it.
        encoder: A pretrained model of timm or Hugging Face, by name or folder, for images or texts.
        finetune: Train the encoder too. Otherwise it is frozen, and its features are cached.
        corrections: An audit file with your verdicts in the column `corrected`.
        group_column: A column such as `patient_id`. Rows with one value in it are held out together
            or not at all. By default it is a column that is found to identify a person.
        find_groups: With false, no column is taken for `group_column` unasked, clients that
            are drawn by chance share out single rows, and a repeated id joins groups. By
            default it is true, or as it was when a stored run began.
        sheet: The worksheet of an Excel file that holds the data.
        header: With false, a table has no header. Its columns are then named 1, 2 and so on, and
            the last is the label unless `label_column` names another.
        date_order: day_first or month_first, where dates such as 03/04/2024 leave that open.
        item_column: A column whose rows with one value are votes on one item. They are held out
            together, and `audit` gives them one suggestion.
        annotator_column: A column that names who gave each label, if that is not the client.
        schema: The study's YAML file of classes and columns, which `inspect --write_schema`
            drafts. It is public. A run's config holds its content, in place of its name.
        mapping: A YAML file that renames, scales and recodes a site's columns. In a simulation,
            also a folder with a CLIENT.yaml for each client that needs one, or a dict from
            client to file.
        target: What is predicted: one of some `classes`, a `number`, `survival` (a time to an
            event), or several `labels`. By default it is classes, unless the data clearly holds
            one of the others.
        time_column: For survival, the column of times, if it is not called `time`.
        event_column: The column that says whether the event happened at that time, if it is not
            called `event`.
        event_value: The code of the event in that column, where it is not 1, true, yes or dead.
            Rows with any other code are censored.
    """

    source: Place
    test: Place | None = None
    public: Place | None = None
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
    label_column: str | None = None
    client_column: str | None = None
    text_column: str | None = None
    image_column: str | None = None
    id_column: str | None = None
    features: list[str] | None = None
    ignore: list[str] | None = None
    categorical: list[str] | None = None
    decimal: Literal[".", ","] | None = None
    image_size: int | None = None
    encoder: str | None = None
    finetune: bool = False
    corrections: str | Path | None = None
    group_column: str | None = None
    sheet: str | None = None
    header: bool | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    find_groups: bool | None = None
    item_column: str | None = None
    annotator_column: str | None = None
    schema: str | Path | dict[str, Any] | None = None
    mapping: str | Path | dict[str, str | Path] | None = None
    target: TargetKind | None = None
    time_column: str | None = None
    event_column: str | None = None
    event_value: str | int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "augment", Augment.of(self.augment))
        if self.schema is not None:
            study = read_schema(self.schema)
            settled = settle_options(study, vars(self)) | {"schema": study.as_written()}
            for name, value in settled.items():
                object.__setattr__(self, name, value)
        self._settle_target()
        for name in ("clients", "samples_per_client", "test_samples", "public_samples"):
            require_at_least(f"data.{name}", getattr(self, name), 1)
        for name in ("holdout", "test_share", "client_test_share", "public_share"):
            share = getattr(self, name)
            require(0 <= share < 1, f"data.{name} must be at least 0 and below 1, not {share}.")
        require(
            self.public is None or not self.public_share,
            "Give either data.public or data.public_share, not both.",
        )
        require(self.decimal in (None, ".", ","), "data.decimal is a point or a comma.")
        require(
            self.date_order in (None, "day_first", "month_first"),
            "data.date_order is day_first or month_first.",
        )
        require(self.encoder or not self.finetune, "data.finetune needs --data.encoder.")
        if self.image_size is not None:
            require_between("data.image_size", self.image_size, 1, MAX_IMAGE_SIZE)
        inputs = [*(self.features or ()), *(self.categorical or ()), self.text_column or "text"]
        taken = set(map(normalize_name, [*inputs, self.label_column or "label"]))
        for column in self.layout.vote_columns:
            require(
                column not in taken,
                f"The column '{column}' has two roles. data.item_column and data.annotator_column "
                "each need a column that is neither a feature nor the label.",
            )
            taken.add(column)

    def _settle_target(self) -> None:
        """Let an option of survival imply that target, and refuse those of another target."""
        kinds = get_args(TargetKind)
        require(self.target in (None, *kinds), f"data.target is one of {', '.join(kinds)}.")
        for name in ("time_column", "event_column", "event_value"):
            if getattr(self, name) is not None:
                require(self.target in (None, "survival"), f"data.{name} is for survival only.")
                object.__setattr__(self, "target", "survival")
        require(
            not (self.classes and self.target in ("number", "survival")),
            f"data.target {self.target} has no classes. Leave out --data.classes.",
        )
        require(
            not (self.label_column and self.target == "survival"),
            "Survival has no column of labels. Give --data.time_column and --data.event_column.",
        )

    @classmethod
    def of(cls, data: "FederatedData | Place") -> "FederatedData":
        """Return the options as they are, or the default ones for a source."""
        return data if isinstance(data, FederatedData) else cls(data)

    @classmethod
    def from_plain(cls, options: Mapping[str, Any]) -> "FederatedData":
        """Build the options from those under `data` in a run's config."""
        availability = options["availability"]
        absences = [Absence(**absence) for absence in availability["absences"]]
        parts = {
            "split": options["split"] and instantiate(options["split"], Split),
            "noise": options["noise"] and instantiate(options["noise"], Noise),
            "augment": Augment(**options["augment"]),
            "text": Text(**options["text"]),
            "availability": Availability(**{**availability, "absences": absences}),
        }
        return cls(**{**options, **parts})

    def as_plain(self) -> dict[str, Any]:
        """Return the options for a config, without those that only repeat the schema.

        Another schema can then replace it, and is not contradicted by them.
        """
        options, implied = plain(self), self.study.implied_options
        return options | {name: None for name in implied if options[name] == implied[name]}

    @property
    def study(self) -> StudySchema:
        """What `schema` declares, which is nothing if there is none."""
        return read_schema(self.schema)

    @property
    def layout(self) -> Layout:
        """The options that the readers need."""
        label_fields = getattr(self.noise, "key", [])
        fields = [
            "user",
            self.group_column or "user",
            getattr(self.split, "field", "user"),
            *([label_fields] if isinstance(label_fields, str) else label_fields),
        ]
        # Where each user is a client, a user's rows must fall on all sides.
        is_by_user = getattr(self.split, "field", None) == "user"
        find_groups = self.find_groups is not False and not is_by_user
        options = {**vars(self), "find_groups": find_groups, "declared": self.study.columns}
        return Layout.of(options, fields=fields)


class OpenData(FederatedData):
    """The same options for a table whose model may hold rare categories and values.

    Only a simulation without `privacy` heeds it, since all rows are then in the user's process.
    """


class PrivateData(FederatedData):
    """The same options under differential privacy, where no image may decide the shape."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.study.require_public()
        item = self.item_column
        require(
            not item or self.group_column,
            "An item's input stands in each of its votes, and ε for single rows would not protect "
            f"it. Give --data.group_column {item} too, or a column whose groups hold whole items.",
        )
