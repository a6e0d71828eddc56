"""Loaded data: what each client holds, and what lies outside all of them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.batches import Inputs, Tokens
from fedbeat.data.inputs.feature_cache import Encoder
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.rules import ReadingRules
from fedbeat.data.samples import Samples
from fedbeat.data.schema import Schema
from fedbeat.data.simulation.availability import Availability
from fedbeat.data.simulation.noise import TransitionRows
from fedbeat.data.source import Source
from fedbeat.data.verdicts.checks import Checks
from fedbeat.data.verdicts.fingerprints import Fingerprinter
from fedbeat.data.verdicts.history import Verdicts
from fedbeat.data.verdicts.shares import CheckSums, check_terms
from fedbeat.errors import require


@dataclass(frozen=True)
class Holdings:
    """One client's samples. `train` and `holdout` carry its own, possibly wrong, labels."""

    train: Samples
    holdout: Samples
    test: Samples


def folds_of(draws: Tensor, count: int) -> Tensor:
    """Return each row's fold, [N], from its draw in [0, 1)."""
    return (draws * count).long()


@dataclass(frozen=True)
class Truth:
    """What only a simulation knows. It may be reported, and must never steer a real method.

    Args:
        labels: The true label of each row of the source.
        transition: The true T(x), row by row.
    """

    labels: Tensor
    transition: TransitionRows


@dataclass(frozen=True)
class Population:
    """All the data of a simulated federation, or of one real site."""

    source: Source
    classes: tuple[str, ...]
    clients: Mapping[str, Holdings]
    test: Samples | None
    public: Samples | None = None
    public_classes: tuple[str, ...] = ()
    truth: Truth | None = None
    tokenizer: Tokenizer | None = None
    augment: Augment = field(default_factory=Augment)
    availability: Availability = field(default_factory=Availability)
    encoder: Encoder | None = None
    fingerprinter: Fingerprinter | None = None
    verdicts: Verdicts | None = None  # For the run to keep.
    dropped: Sequence[int] = ()  # The rows that corrections have dropped.
    rules: ReadingRules = field(default_factory=ReadingRules)
    contents: np.ndarray | None = None  # For each row of the source, a hash of its input.
    fold_draws: Tensor | None = None  # In [0, 1), for each row of the source.
    test_source: Source | None = None  # If the test data is a table of its own.
    checks: Checks = field(default_factory=Checks.of_no_rows)  # For each row of the source.
    groups: Tensor | None = None  # For each row of the source, a hash of its group.
    client_field: str = "client"  # The field that names the clients, if the source has it.
    hides_rare_values: bool = True  # Whether the small-count rule applies to a table's columns.
    # Until `as_described`, labels are positions in the source's `classes`, or for test and public
    # data of their own in these.
    test_outcomes: Sequence[str] | None = None
    public_outcomes: Sequence[str] | None = None
    # After it, the target's label for each of the source's outcomes.
    encoding: Tensor | None = None

    def units(self, rows: Tensor) -> Tensor:
        """Number these rows' groups from 0, [N]. Without groups, each row is a unit of its own."""
        return (rows if self.groups is None else self.groups[rows]).unique(return_inverse=True)[1]

    def groups_of(self, rows: Tensor) -> np.ndarray | None:
        """Return a hash of each of these rows' groups, or None if rows are not grouped."""
        return None if self.groups is None else self.groups[rows].numpy()

    def check_sums(self, client: str) -> CheckSums:
        """Return the sums over the checks of a client's training and held-out rows."""
        held = self.clients[client]
        rows = torch.cat([held.train.rows, held.holdout.rows])
        if not self.checks.is_checked.any():
            return CheckSums(float(len(rows)), *[0.0] * 6)
        return CheckSums(*check_terms(self.checks[rows]).sum(0).tolist())

    @cached_property
    def before_draws(self) -> "Population":
        """The same data as if no drawn row had been checked. Rows picked by hand stay corrected."""
        checks, labels = self.checks, self.checks.labels_before_draws
        targets = self.encoding[labels] if self.encoding is not None else labels
        clients = {
            name: Holdings(
                held.train.with_targets(targets[held.train.rows]),
                held.holdout.with_targets(targets[held.holdout.rows]),
                held.test,
            )
            for name, held in self.clients.items()
        }
        checks = replace(checks, labels=labels, is_checked=checks.is_checked & ~checks.is_drawn)
        return replace(self, clients=clients, checks=checks)

    @cached_property
    def parts(self) -> list[Samples]:
        """Each client's training, held-out and test samples, then the test and public sets."""
        client_parts = [part for client in self.clients.values() for part in vars(client).values()]
        return [*client_parts, *filter(None, (self.test, self.public))]

    @cached_property
    def has_bytes(self) -> bool:
        """Whether the inputs are images from 0 to 255, as uint8, before any encoder."""
        samples = self.parts[0]
        raw_inputs = getattr(samples.inputs, "raw", samples.inputs)
        return raw_inputs.take(samples.rows[:1]).dtype == torch.uint8

    def with_inputs(self, change: Callable[[Inputs, Tensor], Inputs]) -> "Population":
        """Replace each source's inputs by `change(inputs, the rows in use)`."""
        by_inputs: dict[int, list[Samples]] = defaultdict(list)
        for part in self.parts:
            by_inputs[id(part.inputs)].append(part)
        new_inputs = {
            key: change(parts[0].inputs, torch.cat([part.rows for part in parts]).unique())
            for key, parts in by_inputs.items()
        }
        return self._map_samples(lambda part: replace(part, inputs=new_inputs[id(part.inputs)]))

    def as_described(self, schema: Schema) -> "Population":
        """Return the same data with the classes, categories and tokens of the schema."""
        require(
            self.source.target == schema.target.kind or not self.clients,
            f"The run's data.target is {schema.target.kind}, but {self.source.name} is read as "
            f"{self.source.target}.",
        )
        classes = tuple(schema.classes)
        population = (
            self._with_classes(classes) if schema.predicts_classes else self._encoded(schema)
        )
        tokenizer = schema.tokenizer
        if tokenizer and tokenizer.ngrams and tokenizer != self.tokenizer:
            population = population.with_inputs(
                lambda inputs, _: tokenizer(cast(Tokens, inputs).texts)
            )
            return replace(population, tokenizer=tokenizer)
        if not schema.columns:
            return population
        return population.with_inputs(lambda inputs, _: self._lay_out(inputs, schema))

    def _lay_out(self, inputs: Inputs, schema: Schema) -> Records:
        present = {column.name for column in inputs.columns} if isinstance(inputs, Records) else ()
        missing = [column.name for column in schema.columns if column.name not in present]
        require(not missing, f"{self.source.name} lacks features that the run has: {missing}.")
        return cast(Records, inputs).laid_out_as(schema.columns)

    def _encoded(self, schema: Schema) -> "Population":
        """Return the data with the target's labels, in place of positions among the outcomes."""
        if self.encoding is not None:
            return self
        self._require_known_classes(schema.classes)

        def encode(part: Samples, lookup: Tensor) -> Samples:
            return part.with_targets(*(lookup[positions] for positions in part.targets))

        lookup = schema.target.encode(self.source.classes)
        clients = {
            name: Holdings(*(encode(part, lookup) for part in vars(holdings).values()))
            for name, holdings in self.clients.items()
        }
        test, public = (
            part
            and encode(
                part, schema.target.encode(outcomes) if outcomes and part.targets else lookup
            )
            for part, outcomes in (
                (self.test, self.test_outcomes),
                (self.public, self.public_outcomes),
            )
        )
        classes = tuple(schema.classes)
        return replace(
            self, classes=classes, clients=clients, test=test, public=public, encoding=lookup
        )

    def _require_known_classes(self, classes: Sequence[str]) -> None:
        unknown = sorted(set(self.classes) - set(classes))
        require(not unknown, f"{self.source.name} has classes that the run lacks: {unknown}.")

    def _with_classes(self, classes: tuple[str, ...]) -> "Population":
        if classes == self.classes:
            return self
        self._require_known_classes(classes)
        position = {name: index for index, name in enumerate(classes)}
        positions = [position[name] for name in self.classes]
        lookup = torch.tensor(
            [*positions, *range(len(classes), len(classes) + len(self.public_classes))]
        )
        changed = self._map_samples(
            lambda part: part.with_targets(*(lookup[labels] for labels in part.targets))
        )
        labels, given = lookup[self.checks.labels], lookup[self.checks.given]
        checks = replace(self.checks, labels=labels, given=given)
        return replace(changed, classes=classes, checks=checks)

    def _map_samples(self, change: Callable[[Samples], Samples]) -> "Population":
        clients = {
            name: Holdings(*map(change, vars(holdings).values()))
            for name, holdings in self.clients.items()
        }
        test, public = (part and change(part) for part in (self.test, self.public))
        return replace(self, clients=clients, test=test, public=public)

    @cached_property
    def pooled(self) -> Samples:
        """Every client's training samples together, for upper bounds."""
        parts = [holdings.train for holdings in self.clients.values()]
        labels = torch.cat([part.labels for part in parts])
        return Samples(parts[0].inputs, torch.cat([part.rows for part in parts]), (labels,))

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Digests that tell whether a run is started again on the same data."""
        client_parts = [part for client in self.clients.values() for part in vars(client).values()]
        trusted = self.checks.is_checked.nonzero()[:, 0].tolist()
        return {
            "data.source": _digest(
                client_parts, [*self.classes, *self.clients, *map(str, trusted)]
            ),
            **({"data.encoder": self.encoder.digest or ""} if self.encoder else {}),
            "data.test": _digest([self.test] if self.test else []),
            "data.public": _digest([self.public] if self.public else []),
        }

    def profile(self) -> dict[str, Any]:
        """Return the class counts and any known share of wrong labels, overall and by client."""
        clients = {name: self._profile(holdings.train) for name, holdings in self.clients.items()}
        return {**self._profile(self.pooled), "clients": clients}

    def _profile(self, samples: Samples) -> dict[str, Any]:
        if self.source.target != "classes":
            return {"class_counts": [], "noise_rate": None}
        labels = self.truth.labels[samples.rows] if self.truth else samples.labels
        return {
            "class_counts": labels.bincount(minlength=len(self.classes)).tolist(),
            "noise_rate": int((labels != samples.labels).sum()) / len(labels)
            if self.truth
            else None,
        }


def _digest(parts: Iterable[Samples], names: Iterable[str] = ()) -> str:
    digest = hashlib.sha256(repr(list(names)).encode())
    for samples in parts:
        # Not an encoder's features, whose last digits depend on the machine.
        raw = replace(samples, inputs=getattr(samples.inputs, "raw", samples.inputs))
        for batch in raw.batches(1024):
            for tensor in batch:
                digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]
