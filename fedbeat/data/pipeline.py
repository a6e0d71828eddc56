"""Loading the data that the options under `--data` name, as a population of clients."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from fedbeat.data.auxiliary_sets import (
    Selection,
    align_classes,
    read_part,
    read_public,
    read_test,
    subsample,
)
from fedbeat.data.description import Description
from fedbeat.data.inputs.feature_cache import Encoder, compute_features
from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import CELL_END, Tokenizer
from fedbeat.data.options import FederatedData, OpenData, Place
from fedbeat.data.partition import assign_to_clients, draw_folds, split_clients, split_source
from fedbeat.data.population import Population, Truth
from fedbeat.data.preparing import (
    build_inputs,
    decode_images,
    image_shape,
    log_notices,
    prepare_samples,
    require_alike,
)
from fedbeat.data.readers.checks import (
    add_label_notices,
    require_classes,
    skip_rows_without_client,
)
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.named import NAMES
from fedbeat.data.row_hashes import RowKeys, content_hashes, group_hashes
from fedbeat.data.rules import ReadingRules
from fedbeat.data.samples import Samples
from fedbeat.data.schema import Schema
from fedbeat.data.simulation.noise import CleanData
from fedbeat.data.source import Source
from fedbeat.data.study.checking import read_checked, settle_mappings
from fedbeat.data.study.mapping import Mappings
from fedbeat.data.verdicts.checks import Checks
from fedbeat.data.verdicts.corrections import Corrector
from fedbeat.data.verdicts.fingerprints import Fingerprinter
from fedbeat.data.verdicts.history import History
from fedbeat.errors import UserError, require
from fedbeat.notices import Minor, Serious, capture_warnings
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)

# So small a share of test samples among the training data hardly flatters a score.
HARMLESS_OVERLAP = 0.01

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
    rules = ReadingRules.of(data, schema.rules if schema else None).at_site(site)
    rules = rules.with_giveaways(history.giveaways)
    if schema and not data.target:
        rules = rules.with_target(schema.target.kind)
    source = read_labelled(data, rules.layout_for(data), site)
    mappings = settle_mappings(rules.mappings, source)
    rules = replace(rules, mappings=mappings, spellings=source.spellings)
    rules = rules.with_giveaways(source.giveaways).with_target(source.target)
    layout = rules.layout_for(data)
    # A site that comes back must describe its texts as it did before all agreed on the columns.
    if schema and not (site and source.is_text):
        source = _conform(source, schema, data, layout)
    fingerprinter = Fingerprinter(source, layout)
    _require_schema_applies(data, source, is_site=bool(site))
    if source.target == "classes":
        source = source.labelled_as(
            data.study.classes or _select_classes(source, data.classes, site)
        )
    source = skip_rows_without_client(source)
    encoder = Encoder.find(data.encoder, source.is_text, history.run) if data.encoder else None
    encoder_size = _encoder_size(encoder, data, source)
    shape = _choose_image_shape(source, data, rules, schema, encoder_size)
    source, _ = decode_images(source, shape, rules.resampling)
    # Named sets are known to be sound, and are cut in the exact shares that papers use.
    is_named = source.name in NAMES
    source = log_notices(source if is_named else add_label_notices(source))
    group_column = data.group_column or source.found_group
    groups = group_hashes(source, group_column) if group_column else None
    is_cut_by_chance = is_named or rules.holdout.draw == "chance"
    for column in layout.vote_columns:
        source.column(column)  # A missing one is refused now, and not by the audit.
    row_keys = None
    if not is_cut_by_chance:
        row_keys = RowKeys(source, group_column, seed, rules.holdout.find_groups, data.item_column)
    test = read_test(data, rules, source)
    public, public_classes = read_public(data, rules, source)
    if row_keys:
        _log_repeats(row_keys, test)
    public_rows, private_rows, test_rows = split_source(
        data, source, seed, row_keys, with_test=test is None
    )
    test = subsample(test or (source, test_rows), data.test_samples, seed)
    public = subsample(public or (source, public_rows), data.public_samples, seed)

    tokenizer = _build_tokenizer(encoder, data, public, schema) if source.is_text else None
    inputs = build_inputs(source, tokenizer)
    is_frozen = bool(data.encoder) and not data.finetune
    require(
        not data.augment or (inputs.kind == "image" and not is_frozen),
        "data.augment applies to images only, and not through a frozen encoder.",
    )

    def select(other: Source, rows: np.ndarray, labelled: bool = True) -> Samples | None:
        if len(rows) == 0:
            return None
        other_inputs = inputs if other is source else build_inputs(other, tokenizer)
        if not (isinstance(other_inputs, Records) and isinstance(inputs, Records)):
            require_alike(other_inputs, other.name, inputs.kind, inputs.shape)
        targets = (torch.from_numpy(other.y[rows]),) if labelled else ()
        return Samples(other_inputs, torch.from_numpy(rows), targets)

    if site:
        shares = {site: torch.from_numpy(private_rows)}
    else:
        whole_groups = groups if rules.holdout.find_groups else None
        shares = assign_to_clients(data, source, private_rows, whole_groups, seed)
    clean = CleanData(source, inputs, shares, seed, data.encoding)
    require(
        not data.noise or source.target == "classes",
        f"data.noise simulates wrong classes, and the target is '{source.target}'. Leave it out.",
    )
    noisy, transition = data.noise.corrupt(clean) if data.noise else (clean.labels, None)
    checks, verdicts, reviewed = Checks.of(noisy, noisy, {}), None, source
    if history.applies_to(data):
        run_names = () if data.classes or data.study.classes else history.classes
        corrector = Corrector(source, noisy, fingerprinter, run_names)
        is_data_of = cache(partial(_is_data_of, source=data.source, device=device))
        corrections, verdicts, review_name = history.gather(data, corrector, is_data_of)
        corrector = corrector.with_outcomes(corrections)
        checks = corrector.apply(corrections, review_name)
        noisy, reviewed = checks.labels, corrector.source  # Verdicts may have added outcomes.
    clients = split_clients(rules.holdout, clean, noisy, row_keys)
    unknown = {str(absence.client) for absence in data.availability.absences} - set(clients)
    require(not unknown, f"data.availability names unknown clients: {sorted(unknown)}.")
    client_test_rows = torch.cat([client.test.rows for client in clients.values()]).numpy()
    population = Population(
        source=reviewed,
        classes=reviewed.class_names,
        clients=clients,
        test=select(*test) or select(source, client_test_rows),
        public=select(*public, labelled=data.public_labels and public[0].labels is not None),
        public_classes=public_classes,
        truth=Truth(clean.labels, transition) if transition else None,
        tokenizer=tokenizer,
        augment=data.augment,
        availability=data.availability,
        fingerprinter=fingerprinter,
        verdicts=verdicts,
        dropped=np.flatnonzero((noisy < 0).numpy() & (source.y >= 0)).tolist(),
        rules=rules,
        contents=row_keys.contents if row_keys else None,
        checks=checks,
        groups=None if groups is None else torch.from_numpy(groups),
        client_field=getattr(data.split, "field", "client").lower(),
        hides_rare_values=not isinstance(data, OpenData),
        fold_draws=draw_folds(source, seed, row_keys),
        test_source=test[0] if test[0] is not source and test[0].is_table else None,
        test_outcomes=test[0].classes if test[0] is not source else None,
        public_outcomes=public[0].classes if public[0] is not source else None,
    )
    return _with_encoder(population, encoder, data, encoder_size, device) if encoder else population


def _is_data_of(run: Run, source: Place, device: torch.device | None) -> bool:
    """Tell whether a source, read with a stored run's options, has that run's digest."""
    data = replace(FederatedData.from_plain(run.config["data"]), source=source, mapping=None)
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


def read_labelled(
    data: FederatedData, layout: Layout | None = None, site: str | None = None
) -> Source:
    """Read the clients' own data."""
    layout = layout or ReadingRules.of(data).at_site(site).layout_for(data)
    source = read_checked(data, layout, partial(read_part, data, data.source), site)
    if source.target == "labels" and not layout.target and layout.mappings != Mappings():
        return read_labelled(data, replace(layout, target="labels"), site)  # It may rename tags.
    if source.labels is not None and source.target == "classes" and not data.classes:
        require_classes(source, is_certain=data.target == "classes", is_site=bool(site))
    require(
        len(source.tags) <= MAX_CLASSES,
        f"{source.name} has {len(source.tags):,} different labels. List at most {MAX_CLASSES:,} "
        "of them in --data.classes.",
    )
    return source


def _require_schema_applies(data: FederatedData, source: Source, is_site: bool) -> None:
    """Refuse a schema's columns for data that has none, and a simulation without its clients."""
    study = data.study
    require(
        source.is_table or not study.columns,
        f"The schema lists columns, but {source.name} is no table. Keep only its `classes`.",
    )
    require(
        is_site or "client" in source.fields or not study.names_with_role("client"),
        f"{source.name} has no column '{data.client_column}', which names the schema's clients.",
    )


def _conform(source: Source, schema: Schema, data: FederatedData, layout: Layout) -> Source:
    """Return the source with a stored schema's columns, if inference has found other ones."""
    if source.beside_text and schema.tokenizer and not schema.beside_text:
        texts = (text.rpartition(CELL_END)[2] for text in source.texts)
        return replace(source, x=np.fromiter(texts, object, len(source)), beside_text=None)
    if isinstance(source.x, Records) and not schema.is_compatible_with(source.x):
        with suppress(UserError):  # It is other data, as the comparison with the run will say.
            return read_labelled(data, replace(layout, expected=schema.columns))
    return source


def _choose_image_shape(
    source: Source,
    data: FederatedData,
    rules: ReadingRules,
    schema: Schema | None,
    encoder_size: int | None,
) -> Sequence[int] | None:
    """Return the shape to decode images to: a stored run's, a fixed one or an inferred one."""
    if isinstance(source.x, ImageFiles):
        if schema and len(schema.raw_shape) == 3:
            return schema.raw_shape
        if rules.has_fixed_image_shape and data.image_size:
            return 3, data.image_size, data.image_size
    return image_shape(source, data.image_size, encoder_size)


def load_test(data: FederatedData, schema: Schema, seed: int, device: torch.device) -> Population:
    """Load what the coordinator of real sites holds: no clients, and at most the test data."""
    source, test = Source("", np.empty(0), None, ()), None
    if data.test is not None:
        layout = schema.layout_like(schema.rules.layout_for(data))
        source = read_part(data, data.test, layout, "test")
        labelled, rows = subsample(
            align_classes(data, source, schema.classes), data.test_samples, seed
        )
        test = prepare_samples(source, schema, data.root, rows, device)
        labels = torch.from_numpy(labelled.y)[test.rows]
        test = test.with_targets(schema.target.encode(labelled.classes)[labels])
    encoding = None if schema.predicts_classes else schema.target.encode(source.classes)
    return Population(
        source, tuple(schema.classes), {}, test, rules=schema.rules, encoding=encoding
    )


def _encoder_size(encoder: Encoder | None, data: FederatedData, source: Source) -> int | None:
    """Return the side that an image encoder stretches its inputs to, or None without one."""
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
    """Attach the encoder. If it is frozen, replace the inputs by its features."""
    inputs, name = population.parts[0].inputs, population.source.name
    require(
        inputs.kind == "text" or population.has_bytes,
        f"data.encoder takes texts, or images from 0 to 255 as uint8. {name} has neither.",
    )
    encoder = encoder.for_inputs(inputs.shape, size, not data.finetune)
    population = replace(population, encoder=encoder)
    to_features = partial(compute_features, encoder=encoder, root=data.root, device=device)
    return population if data.finetune else population.with_inputs(to_features)


def _log_repeats(row_keys: RowKeys, test: Selection | None) -> None:
    row_keys.log_repeats()
    if test is None:
        return
    test_source, rows = test
    if repeats := np.isin(content_hashes(test_source)[rows], row_keys.contents).sum():
        rank = Serious if repeats > HARMLESS_OVERLAP * len(rows) else Minor
        log.warning(rank(f"{repeats} of {len(rows)} test samples are also in the training data."))


def _select_classes(
    source: Source, requested: list[int | str] | None, site: str | None
) -> list[str]:
    """Return the names of the classes to keep, which `requested` gives by name or position."""
    known = source.classes
    if site:  # It may lack classes that others have, so positions mean nothing here.
        return [str(name) for name in requested or known]
    unknown = [
        name for name in requested or () if name not in known and name not in range(len(known))
    ]
    require(not unknown, f"{source.name} has no class {unknown}. It has: {', '.join(known[:50])}.")
    classes = list(dict.fromkeys(known[c] if isinstance(c, int) else c for c in requested or known))
    require(
        source.labels is None or 2 <= len(classes) <= MAX_CLASSES,
        f"A classifier needs 2 to {MAX_CLASSES:,} classes, and {source.name} has {len(classes):,}.",
    )
    return classes


def _build_tokenizer(
    encoder: Encoder | None, data: FederatedData, public: Selection, schema: Schema | None
) -> Tokenizer:
    source, rows = public
    joins_marks = schema.tokenizer.joins_marks if schema and schema.tokenizer else True
    if encoder:
        return replace(encoder.tokenizer(data.text), joins_marks=joins_marks)
    if len(rows) == 0 or not source.is_text:
        return Tokenizer(data.text, joins_marks=joins_marks)
    return Tokenizer.from_public(data.text, source.texts[rows], joins_marks)
