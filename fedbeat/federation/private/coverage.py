"""Refusing options and data that privacy does not cover, before anything leaves a client."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedbeat.data.auxiliary_sets import read_part
from fedbeat.data.options import FederatedData, PrivateData
from fedbeat.data.population import Population
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.named import NAMES
from fedbeat.data.readers.tables.roles import SET_ASIDE
from fedbeat.data.simulation.availability import Availability
from fedbeat.data.source import Source
from fedbeat.data.study.schema_file import DATE_FORMATS
from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.privacy.options import NON_SECURE_REMEDY, Privacy
from fedbeat.settings import plain

# At a real site, these let one row decide what becomes of others.
ROW_COUPLING_OPTIONS = (
    "noise",
    "drop_duplicates",
    "test_share",
    "public_share",
    "client_test_share",
)
WHOLE_COHORT = (
    "A secure sum holds every client: two totals that differ by one would give that one away."
)


def require_covered_options(privacy: Privacy, options: Aggregation, precision: object) -> None:
    """Refuse the trainer's options that differential privacy or secure sums cannot apply."""
    if privacy.epsilon:
        refused = options.in_use + ["precision"] * (precision != "32-true")
        reason = "Differential privacy sums gradients in float32, with a clip and steps of its own"
    else:
        is_merged = options.merge != "mean"
        refused = ["merge"] * is_merged + ["steps"] * bool(options.steps_with("merge"))
        refused += ["compress"] * bool(options.compress)
        reason = "A secure sum is of whole vectors, and shows no single one to merge"
    remedy = "" if privacy.epsilon else f" Leave that out. {NON_SECURE_REMEDY}"
    flags = ", ".join(f"--trainer.{name}" for name in refused)
    require(not refused, f"{reason}, so {flags} cannot apply.{remedy}")


def require_whole_cohort(privacy: Privacy, method: Any, data: FederatedData) -> None:
    """Refuse the options that would leave a client out of a secure sum."""
    if not privacy.secure:
        return
    # Under ε, of a method's plans only the rounds count.
    remedies = [] if privacy.epsilon else list(_find_exclusions(plain(method), "method"))
    if data.availability != Availability():
        remedies.append("leave out --data.availability")
    if method.asks_single_clients:
        remedies.append(f"use another method than {type(method).__name__}")
    require(not remedies, f"{WHOLE_COHORT} So {', and '.join(remedies)}. {NON_SECURE_REMEDY}")


def require_every_reply(privacy: Privacy | None, min_replies: int, clients: int) -> None:
    """Refuse a `min_replies` that was set to let secure sums go on without some clients."""
    require(
        not (privacy and privacy.secure and 1 < min_replies < clients),
        f"{WHOLE_COHORT} So leave out --trainer.min_replies. {NON_SECURE_REMEDY}",
    )


def _find_exclusions(options: Any, flag: str) -> Iterator[str]:
    """Yield the remedy for each of a method's plain options that leaves clients out."""
    if isinstance(options, list):
        for entry in options:
            yield from _find_exclusions(entry, flag)
    elif isinstance(options, Mapping):
        if options.get("participation", 1) != 1:
            yield f"set --{flag}.participation 1"
        if flag.endswith(".participants") and options.get("weight") == 0:
            yield f"give each of --{flag} a weight above 0"
        for name, value in options.items():
            yield from _find_exclusions(value, flag if name == "init_args" else f"{flag}.{name}")


def restrict_for_privacy(
    data: FederatedData, privacy: Privacy | None, builds_on: Mapping[str, Any]
) -> FederatedData:
    """Return the options to read the data with. `builds_on` has the flags of earlier runs."""
    if not (privacy and privacy.epsilon):
        return data
    for flag, run in builds_on.items():
        require(not run, f"ε would not cover what {run} has learnt. Leave out --{flag}.")
    require(not data.finetune, "ε covers a frozen encoder only. Leave out --data.finetune.")
    require(
        not data.augment.transform,
        "ε does not cover your own transform, whose draws would tie one row to another's position. "
        "Use Augment's shift and flip.",
    )
    # Nothing is held out, since which rows are depends on the others, and no score may leave.
    data = PrivateData(**{**vars(data), "holdout": 0.0})
    if isinstance(data.source, str) and data.source in NAMES:
        return data
    if data.target in ("number", "survival"):
        return data
    hint = "" if data.target else " To predict a number or a time to an event, give --data.target."
    require(
        data.classes,
        f"The names of the {data.target or 'classes'} would leak which of them occur. List all "
        "that could, as in --data.classes '[ill, well]', or under `classes` in a "
        f"--data.schema.{hint}",
    )
    return replace(data, classes=list(map(str, data.classes or ())))


def require_covered_site(data: FederatedData, source: Source) -> None:
    """Refuse a real site's options if they let one row decide what becomes of others."""
    data.study.require_public()
    _require_declared_columns(data, source)
    refused = [name for name in ROW_COUPLING_OPTIONS if getattr(data, name)]
    require(not refused, f"ε does not cover --data.{', --data.'.join(refused)} at a real site.")


def _require_declared_columns(data: FederatedData, source: Source) -> None:
    declared = {name.strip().lower() for name in data.categorical or ()}
    columns = source.records.columns if source.records else ()
    categorical = [column.name for column in columns if column.categories is not None]
    study = data.study
    # A schema's list of columns decides which are used.
    roles = {} if study.columns else source.roles
    unused = [name for name, role in roles.items() if role.endswith(SET_ASIDE)]
    flags = {
        "categorical": categorical if set(categorical) - declared else [],
        "ignore": [*(data.ignore or ()), *unused] if unused else [],
    }
    remedies = [f"--data.{flag} '{json.dumps(names)}'" for flag, names in flags.items() if names]
    formats = {name: column.format for name, column in study.columns.items()}
    orders = {
        str(column.detail)
        for column in columns
        if column.detail in DATE_FORMATS
        and column.detail != (formats.get(column.name) or data.date_order)
    }
    if orders:
        remedies.append(f"--data.date_order {min(orders)}")
    require(
        not remedies,
        "Under differential privacy, no row may decide what a column is. If this is right for "
        f"any data of this kind, say so in a --data.schema, or with {' '.join(remedies)}",
    )


def require_covered_data(data: FederatedData, population: Population) -> None:
    """Refuse data unless the options alone, and no other row, decide how each row is read."""
    source, inputs = population.source, population.parts[0].inputs
    _require_declared_columns(data, source)
    _require_declared_decimal(data, source, population.rules.layout_for(data))
    require(
        not population.checks.is_drawn.any(),
        "ε does not cover learning from checks that `audit --budget` drew: whether a row is drawn "
        "depends on the other rows, and sums over so few would drown in the noise. To mend just "
        f"those rows, delete the column `draw` from {data.corrections}.",
    )
    if inputs.kind == "image":
        require(
            population.has_bytes,
            "ε covers images from 0 to 255 as uint8, whose scale is known without looking.",
        )
        require(
            population.rules.has_fixed_image_shape or not source.is_decoded,
            "Under differential privacy, no image may decide the size. Give --data.image_size.",
        )
    client_rows = [holdings.train.rows for holdings in population.clients.values()]
    if person := source.found_group:
        require(
            all(len(population.units(rows).unique()) == len(rows) for rows in client_rows),
            f"Rows share a value of '{person}', as a patient's visits do, and ε for single rows "
            f"would not protect such a person. Give --data.group_column {shlex.quote(person)}, or "
            "else --data.find_groups false.",
        )
    elif population.groups is not None:
        groups = [population.groups[rows].unique() for rows in client_rows]
        require(
            len(torch.cat(groups).unique()) == sum(map(len, groups)),
            f"ε protects a group at one client, and some of {data.group_column} are at several.",
        )


def _require_declared_decimal(data: FederatedData, source: Source, layout: Layout) -> None:
    """Refuse a table whose cells have decided that the comma is its decimal mark.

    One cell such as 1,5 would otherwise turn every 1.234 in the file into 1234.
    """
    if data.decimal or not source.is_table:
        return
    try:
        as_read, with_points = (
            read_part(data, data.source, replace(layout, decimal=mark)) for mark in (None, ".")
        )
        is_alike = _have_equal_numbers(as_read, with_points)
    except UserError:
        is_alike = False
    require(
        is_alike,
        "Under differential privacy, no row may decide how numbers are read. If data of this "
        "kind has decimal commas, say so with --data.decimal ','",
    )


def _have_equal_numbers(first: Source, second: Source) -> bool:
    """Return whether two readings of a table agree in their outcomes and in their features."""
    values = [
        source.records.values if source.records else np.empty(0) for source in (first, second)
    ]
    return (
        first.classes == second.classes
        and np.array_equal(first.y, second.y)
        and np.array_equal(values[0], values[1], equal_nan=True)
    )
