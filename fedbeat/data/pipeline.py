"""From the options under `--data` to a population of clients."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.description import EDITION, Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.feature_cache import Encoder, encoded
from fedbeat.data.inputs.images import Pictures
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Holdings, Population, Truth
from fedbeat.data.preparing import (
    announced,
    as_trained,
    decoded,
    image_shape,
    inputs_of,
    require_alike,
)
from fedbeat.data.readers.checks import with_label_notices, without_ownerless
from fedbeat.data.readers.corrections import corrected
from fedbeat.data.readers.dispatch import has_test_part, read
from fedbeat.data.readers.named import NAMES
from fedbeat.data.samples import Samples
from fedbeat.data.simulation.availability import Availability
from fedbeat.data.simulation.noise import Clean
from fedbeat.data.simulation.splits import IID, ByField, Pool, SortedUsers, Split, cut_between_users
from fedbeat.data.source import Source, natural_order
from fedbeat.encoders import frozen_encoder, located
from fedbeat.errors import require
from fedbeat.seeding import generator, numpy_generator

log = logging.getLogger(__name__)

MAX_CLASSES = 10_000

# A source, and the rows of it that serve one purpose.
Part = tuple[Source, np.ndarray]
Reader = Callable[[object, bool], Source]


def load(
    data: FederatedData, seed: int, site: str | None = None, device: torch.device | None = None
) -> Population:
    """Read the data, set the test and public parts aside, share the rest out and add noise.

    At a real `site`, all of the rest is one client's, of that name. A frozen encoder runs on
    `device`.
    """
    source = read(data.source, data.root, data.layout)
    source = without_ownerless(source.labelled_as(_chosen_classes(source, data.classes, site)))
    size = _encoder_size(data, source)
    shape = image_shape(source, data.image_size, size)
    source = decoded(source, shape)[0]
    source = announced(source if source.name in NAMES else with_label_notices(source))
    like = partial(_read_like, data, source)
    test = _read_test(data, source, like)
    public, public_classes = _read_public(data, source, like)
    public_rows, private_rows, test_rows = _carve(data, source, seed, with_test=test is None)
    test = _at_most(test or (source, test_rows), data.test_samples, seed)
    public = _at_most(public or (source, public_rows), data.public_samples, seed)

    tokenizer = _tokenizer(data, public) if source.is_text else None
    inputs = inputs_of(source, tokenizer)
    is_frozen = bool(data.encoder) and not data.finetune
    require(
        not data.augment or (inputs.kind == "image" and not is_frozen),
        "data.augment applies to images only, and not through a frozen encoder.",
    )

    def samples(other: Source, rows: np.ndarray, labelled: bool = True) -> Samples | None:
        if len(rows) == 0:
            return None
        own = inputs if other is source else inputs_of(other, tokenizer)
        if not (isinstance(own, Records) and isinstance(inputs, Records)):
            require_alike(own, other.name, inputs.kind, inputs.shape)
        targets = (torch.from_numpy(other.y[rows]),) if labelled else ()
        return Samples(own, torch.from_numpy(rows), targets)

    shares = (
        {site: torch.from_numpy(private_rows)} if site else _share(data, source, private_rows, seed)
    )
    clean = Clean(source, inputs, shares, seed)
    noisy = data.noise.labels(clean) if data.noise else clean.labels
    if data.corrections:
        noisy, notice = corrected(noisy, source, Path(data.corrections).expanduser())
        log.info("%s", notice)
    clients = {name: _holdings(data, clean, noisy, name) for name in clean.shares}
    strangers = {str(each.client) for each in data.availability.absences} - set(clients)
    require(not strangers, f"data.availability names unknown clients: {sorted(strangers)}.")
    own_test_rows = torch.cat([each.test.rows for each in clients.values()]).numpy()
    population = Population(
        source=source,
        classes=source.classes,
        clients=clients,
        test=samples(*test) or samples(source, own_test_rows),
        public=samples(*public, labelled=data.public_labels and public[0].labels is not None),
        public_classes=public_classes,
        truth=Truth(clean.labels, data.noise.transition(clean)) if data.noise else None,
        tokenizer=tokenizer,
        augment=data.augment,
        availability=data.availability,
        dropped=np.flatnonzero((noisy < 0).numpy() & (source.y >= 0)).tolist(),
        edition=data.edition or EDITION,
    )
    if not data.encoder:
        return population
    require(
        inputs.kind == "text" or inputs.take(torch.tensor([0])).dtype == torch.uint8,
        f"data.encoder takes texts, or images from 0 to 255 as uint8. {source.name} has neither.",
    )
    encoder = Encoder.of(data.encoder, inputs.shape, size, is_frozen)
    population = replace(population, encoder=encoder)
    freeze = partial(encoded, encoder=encoder, root=data.root, device=device)
    return population.with_inputs(freeze) if is_frozen else population


def load_test(
    data: FederatedData, description: Description, seed: int, device: torch.device
) -> Population:
    """What the coordinator of real sites holds: no clients, and at most the test data."""
    source, test = Source("", np.empty(0), None, ()), None
    if data.test is not None:
        layout = replace(data.layout, expected=description.columns, is_private=False)
        source = read(data.test, data.root, layout, train=False)
        labels = _aligned(data, source, description.classes)[0].y
        rows = _at_most((source, np.flatnonzero(labels >= 0)), data.test_samples, seed)[1]
        test = as_trained(source, description, data.root, rows, device)
        test = test.with_targets(torch.from_numpy(labels)[test.rows])
    classes = tuple(description.classes)
    return Population(source, classes, {}, test, None, (), None, None, Augment(), Availability())


def _encoder_size(data: FederatedData, source: Source) -> int | None:
    if not data.encoder or source.is_text or isinstance(source.x, Records):
        return None
    return data.image_size or cast(int, frozen_encoder(data.encoder, False, None).size)


def _read_like(data: FederatedData, source: Source, place: object, train: bool) -> Source:
    """Other data, with the source's columns or at the size of its images."""
    expected = source.x.columns if isinstance(source.x, Records) else ()
    other = read(place, data.root, replace(data.layout, expected=expected, is_private=False), train)
    is_resized = isinstance(other.x, Pictures) or data.image_size
    shape = inputs_of(source, None).shape if is_resized and not source.is_text else None
    news = tuple(each for each in other.notices if each not in source.notices)
    other, unreadable = decoded(replace(other, notices=news), shape)
    require(
        other.labels is not None or not unreadable,
        f"{' '.join(other.notices[-1:])} Data without labels must be readable throughout.",
    )
    return announced(other)


def _chosen_classes(source: Source, wanted: list[int | str] | None, site: str | None) -> list[str]:
    known = source.classes
    if site:  # It may lack classes that others have, so positions mean nothing here.
        return [str(each) for each in wanted or known]
    unknown = [each for each in wanted or () if each not in known and each not in range(len(known))]
    require(not unknown, f"{source.name} has no class {unknown}. It has: {', '.join(known[:50])}.")
    classes = list(dict.fromkeys(known[c] if isinstance(c, int) else c for c in wanted or known))
    require(
        source.labels is None or 2 <= len(classes) <= MAX_CLASSES,
        f"A classifier needs 2 to {MAX_CLASSES:,} classes, and {source.name} has {len(classes):,}.",
    )
    return classes


def _read_test(data: FederatedData, source: Source, read_like: Reader) -> Part | None:
    if data.test is None and not has_test_part(data.source):
        return None
    test = read_like(data.source if data.test is None else data.test, False)
    return _aligned(data, test, source.classes)


def _aligned(data: FederatedData, test: Source, classes: Sequence[str]) -> Part:
    aligned = test.labelled_as(classes)
    rows = np.flatnonzero(aligned.y >= 0)
    strangers = [test.classes[label] for label in np.unique(test.y[aligned.y < 0]) if label >= 0]
    require(
        len(rows) and (data.classes or not strangers),
        f"The test data in {test.name} has classes that the training data lacks: "
        f"{strangers[:10]}. Name the classes to keep with --data.classes.",
    )
    return aligned, rows


def _read_public(
    data: FederatedData, source: Source, read_like: Reader
) -> tuple[Part | None, tuple[str, ...]]:
    """The public data, labelled for one head over both sets of classes, and its own classes."""
    if data.public is None:
        return None, ()
    public = read_like(data.public, True)
    rows = np.arange(len(public)) if public.labels is None else np.flatnonzero(public.y >= 0)
    if public.labels is None or not data.public_labels:
        return (public, rows), ()
    same_names = set(public.classes) == set(source.classes)
    if same_names if data.shared_classes is None else data.shared_classes:
        extra = tuple(name for name in public.classes if name not in source.classes)
        return (public.labelled_as(source.classes + extra), rows), extra
    return (replace(public, labels=public.y + len(source.classes)), rows), public.classes


def _carve(data: FederatedData, source: Source, seed: int, with_test: bool) -> list[np.ndarray]:
    """The source's public, private and test rows."""
    rows = np.flatnonzero(source.y >= 0)
    test_share = data.test_share if with_test else 0.0
    has_users = "user" in source.fields
    may_leak = source.is_text and test_share > 0 and not has_users
    if may_leak if data.drop_duplicates is None else data.drop_duplicates:
        require(source.is_text, "data.drop_duplicates applies to texts only.")
        first = {source.texts[row].strip(): row for row in rows[::-1]}
        if len(first) < len(rows):
            log.info("Dropped %d repeated texts from %s.", len(rows) - len(first), source.name)
        rows = np.sort(list(first.values()))
    cuts = np.array([data.public_share, 1]) * (1 - test_share)
    if has_users:
        parts = cut_between_users(rows, source.column("user"), cuts)
    else:
        shuffled = numpy_generator(seed, "carve").permutation(rows)
        parts = np.split(shuffled, np.round(cuts * len(rows)).astype(int))
    return [np.sort(part) for part in parts]


def _at_most(part: Part, limit: int | None, seed: int) -> Part:
    source, rows = part
    return source, np.sort(numpy_generator(seed, "limit").permutation(rows)[:limit])


def _tokenizer(data: FederatedData, public: Part) -> Tokenizer:
    source, rows = public
    if data.encoder:
        return Tokenizer(data.text, None, located(data.encoder))
    if len(rows) == 0 or not source.is_text:
        return Tokenizer(data.text)
    return Tokenizer.from_public(data.text, source.texts[rows])


def _share(data: FederatedData, source: Source, rows: np.ndarray, seed: int) -> dict[str, Tensor]:
    """Each client's rows in the source's order, the order in which its own file would hold them."""
    pool = Pool(source, rows, data.clients, data.samples_per_client, numpy_generator(seed, "split"))
    shares = (data.split or _default_split(source)).share(pool)
    names = sorted(shares, key=natural_order)
    return {name: torch.from_numpy(np.sort(shares[name])) for name in names}


def _default_split(source: Source) -> Split:
    if "client" in source.fields:
        return ByField()
    return SortedUsers() if "user" in source.fields else IID()


def _holdings(data: FederatedData, clean: Clean, noisy: Tensor, name: str) -> Holdings:
    """Cut one client's rows into three. At least one is left to train on."""
    rows = clean.shares[name]
    tested = min(int(np.ceil(data.client_test_share * len(rows) - 1e-9)), len(rows) - 1)
    held = min(round(data.holdout * len(rows)), len(rows) - tested - 1)
    order = torch.randperm(len(rows), generator=generator(clean.seed, "holdout", name))
    parts = rows[order].tensor_split([tested, tested + held])
    test, holdout, train = (part[noisy[part] >= 0].sort().values for part in parts)
    require(len(train), f"The corrections drop every training sample of client {name}.")
    return Holdings(
        train=Samples(clean.inputs, train, (noisy[train],)),
        holdout=Samples(clean.inputs, holdout, (noisy[holdout],)),
        test=Samples(clean.inputs, test, (clean.labels[test],)),
    )
