"""From the options under `--data` to a population of clients."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from fedbeat.data.beside import Selection, aligned, at_most, read_part, read_public, read_test
from fedbeat.data.cutting import carve, fold_draws, holdings, share_out
from fedbeat.data.description import Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.feature_cache import Encoder, encoded
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import CELL_END, Tokenizer
from fedbeat.data.options import FederatedData, Place
from fedbeat.data.population import Population, Truth
from fedbeat.data.preparing import (
    announced,
    as_trained,
    decoded,
    image_shape,
    inputs_of,
    require_alike,
)
from fedbeat.data.readers.checks import (
    require_classes,
    with_label_notices,
    without_ownerless,
)
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.named import NAMES
from fedbeat.data.rules import ReadingRules
from fedbeat.data.samples import Samples
from fedbeat.data.schema import Schema
from fedbeat.data.sides import Sides, content_hashes, group_hashes
from fedbeat.data.simulation.availability import Availability
from fedbeat.data.simulation.noise import Clean
from fedbeat.data.source import Source
from fedbeat.data.verdicts.corrections import Corrector
from fedbeat.data.verdicts.fingerprints import Fingerprinter
from fedbeat.data.verdicts.history import History
from fedbeat.errors import UserError, require
from fedbeat.notices import capture_warnings
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)

MAX_CLASSES = 10_000


def load(
    data: FederatedData,
    seed: int,
    site: str | None = None,
    device: torch.device | None = None,
    history: History | None = None,
) -> Population:
    """Read the data, set the test and public parts aside, share the rest out and add noise.

    At a real `site`, all of the rest is one client's, of that name. A frozen encoder runs on
    `device`. `history` names the stored run whose schema, verdicts and encoder apply.
    """
    history = history or History()
    schema = history.schema
    rules = ReadingRules.of(data, schema.rules if schema else None)
    layout = rules.layout_for(data)
    source = read_labelled(data, layout)
    if schema:
        source = _conform(source, schema, data, layout)
    fingerprinter = Fingerprinter(source, layout)
    source = without_ownerless(source.labelled_as(_chosen_classes(source, data.classes, site)))
    encoder = Encoder.find(data.encoder, source.is_text, history.run) if data.encoder else None
    size = _encoder_size(encoder, data, source)
    source = decoded(source, image_shape(source, data.image_size, size), rules.resampling)[0]
    # Named sets are known to be sound, and are cut in the exact shares that papers use.
    is_named = source.name in NAMES
    source = announced(source if is_named else with_label_notices(source))
    group = data.group_column or source.found_group
    groups = group_hashes(source, group) if group else None
    is_cut_by_chance = is_named or rules.holdout.draw == "chance"
    sides = None if is_cut_by_chance else Sides(source, group, seed, rules.holdout.find_groups)
    test = read_test(data, rules, source)
    public, public_classes = read_public(data, rules, source)
    if sides:
        _announce_repeats(sides, test)
    public_rows, private_rows, test_rows = carve(data, source, seed, sides, with_test=test is None)
    test = at_most(test or (source, test_rows), data.test_samples, seed)
    public = at_most(public or (source, public_rows), data.public_samples, seed)

    tokenizer = _tokenizer(encoder, data, public) if source.is_text else None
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
        {site: torch.from_numpy(private_rows)}
        if site
        else share_out(
            data, source, private_rows, groups if rules.holdout.find_groups else None, seed
        )
    )
    clean = Clean(source, inputs, shares, seed)
    noisy = data.noise.labels(clean) if data.noise else clean.labels
    is_checked, verdicts = None, None
    if history.applies_to(data):
        corrector = Corrector(source, noisy, fingerprinter)
        is_data_of = cache(partial(_is_data_of, source=data.source, device=device))
        corrections, verdicts, review_name = history.gather(data, corrector, is_data_of)
        noisy, is_checked = corrector.apply(corrections, review_name)
    clients = holdings(rules.holdout, clean, noisy, sides)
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
        fingerprinter=fingerprinter,
        verdicts=verdicts,
        dropped=np.flatnonzero((noisy < 0).numpy() & (source.y >= 0)).tolist(),
        rules=rules,
        contents=sides.contents if sides else None,
        is_checked=is_checked,
        groups=None if groups is None else torch.from_numpy(groups),
        fold_draws=fold_draws(source, seed, sides),
        test_source=test[0] if test[0] is not source and test[0].is_table else None,
    )
    return _with_encoder(population, encoder, data, size, device) if encoder else population


def _is_data_of(run: Run, source: Place, device: torch.device | None) -> bool:
    """Tell whether a source, read with a stored run's options, has that run's digest."""
    data = replace(FederatedData.from_plain(run.config["data"]), source=source)
    facts = run.data
    history = History(run, is_resumed=True, is_taken_as_unchanged=True)
    try:
        with capture_warnings():
            population = load(
                data, run.config["seed_everything"], facts.get("site"), device, history
            )
            population = population.as_described(Description.from_plain(facts["description"]))
    except UserError:  # It lacks a row, a class or a column that the run had.
        return False
    return population.fingerprint["data.source"] == facts["fingerprint"]["data.source"]


def read_labelled(data: FederatedData, layout: Layout | None = None) -> Source:
    """Read the clients' own data."""
    source = read_part(data, data.source, layout or data.layout)
    if source.labels is not None and not data.classes:
        require_classes(source)
    return source


def _conform(source: Source, schema: Schema, data: FederatedData, layout: Layout) -> Source:
    """Return the source with a stored schema's columns, if inference has found other ones."""
    if source.beside_text and schema.tokenizer and not schema.beside_text:
        texts = (text.rpartition(CELL_END)[2] for text in source.texts)
        return replace(source, x=np.fromiter(texts, object, len(source)), beside_text=None)
    if isinstance(source.x, Records) and not schema.fits(source.x):
        with suppress(UserError):  # It is other data, as the comparison with the run will say.
            return read_labelled(data, replace(layout, expected=schema.columns))
    return source


def load_test(data: FederatedData, schema: Schema, seed: int, device: torch.device) -> Population:
    """What the coordinator of real sites holds: no clients, and at most the test data."""
    source, test = Source("", np.empty(0), None, ()), None
    if data.test is not None:
        layout = schema.layout_like(schema.rules.layout_for(data))
        source = read_part(data, data.test, layout, "test")
        labels = aligned(data, source, schema.classes)[0].y
        rows = at_most((source, np.flatnonzero(labels >= 0)), data.test_samples, seed)[1]
        test = as_trained(source, schema, data.root, rows, device)
        test = test.with_targets(torch.from_numpy(labels)[test.rows])
    classes = tuple(schema.classes)
    return Population(
        source,
        classes,
        {},
        test,
        None,
        (),
        None,
        None,
        Augment(),
        Availability(),
        rules=schema.rules,
    )


def _encoder_size(encoder: Encoder | None, data: FederatedData, source: Source) -> int | None:
    if not encoder or source.is_text or isinstance(source.x, Records):
        return None
    return data.image_size or encoder.native_size


def _with_encoder(
    population: Population,
    encoder: Encoder,
    data: FederatedData,
    size: int | None,
    device: torch.device | None,
) -> Population:
    inputs, name = population.parts[0].inputs, population.source.name
    require(
        inputs.kind == "text" or population.has_bytes,
        f"data.encoder takes texts, or images from 0 to 255 as uint8. {name} has neither.",
    )
    encoder = encoder.for_inputs(inputs.shape, size, not data.finetune)
    population = replace(population, encoder=encoder)
    freeze = partial(encoded, encoder=encoder, root=data.root, device=device)
    return population if data.finetune else population.with_inputs(freeze)


def _announce_repeats(sides: Sides, test: Selection | None) -> None:
    sides.announce()
    if test and (seen := np.isin(content_hashes(test[0])[test[1]], sides.contents).sum()):
        log.warning("%d of %d test samples are also in the training data.", seen, len(test[1]))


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


def _tokenizer(encoder: Encoder | None, data: FederatedData, public: Selection) -> Tokenizer:
    source, rows = public
    if encoder:
        return encoder.tokenizer(data.text)
    if len(rows) == 0 or not source.is_text:
        return Tokenizer(data.text)
    return Tokenizer.from_public(data.text, source.texts[rows])
