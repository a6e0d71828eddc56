"""What privacy does not cover is refused here, with the reason, before anything leaves."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.data.readers.named import NAMES
from fedbeat.data.readers.tables.roles import SET_ASIDE
from fedbeat.data.simulation.availability import Availability
from fedbeat.data.source import Source
from fedbeat.errors import require
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.privacy.options import Privacy
from fedbeat.privacy.reading import require_declared_decimal
from fedbeat.settings import plain

# At a real site, these let one row decide what becomes of others.
ENTANGLING = ("noise", "drop_duplicates", "test_share", "public_share", "client_test_share")
WHOLE_COHORT = (
    "A secure sum holds every client: two totals that differ by one would give that one away."
)
OR_OPENLY = "Or run without --trainer.privacy.secure."


def require_covered_options(privacy: Privacy, options: Aggregation, precision: object) -> None:
    if privacy.epsilon:
        refused = options.in_use + ["precision"] * (precision != "32-true")
        reason = "Differential privacy sums gradients in float32, with a clip and steps of its own"
    else:
        is_merged = options.merge != "mean"
        refused = ["merge"] * is_merged + ["steps"] * bool(options.steps_with("merge"))
        refused += ["compress"] * bool(options.compress)
        reason = "A secure sum is of whole vectors, and shows no single one to merge"
    require(not refused, f"{reason}, so --trainer.{', --trainer.'.join(refused)} cannot apply.")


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
    require(not remedies, f"{WHOLE_COHORT} So {', and '.join(remedies)}. {OR_OPENLY}")


def require_every_reply(privacy: Privacy | None, min_replies: int, clients: int) -> None:
    """Refuse a `min_replies` that was set to let secure sums go on without some clients."""
    require(
        not (privacy and privacy.secure and 1 < min_replies < clients),
        f"{WHOLE_COHORT} So leave out --trainer.min_replies. {OR_OPENLY}",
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


def as_covered(
    data: FederatedData, privacy: Privacy | None, builds_on: Mapping[str, Any]
) -> FederatedData:
    """The options to read the data with. `builds_on` has the flags that name earlier runs."""
    if not (privacy and privacy.epsilon):
        return data
    for flag, run in builds_on.items():
        require(not run, f"ε would not cover what {run} has learnt. Leave out --{flag}.")
    require(not data.finetune, "ε covers a frozen encoder only. Leave out --data.finetune.")
    if data.source in NAMES:
        return replace(data, holdout=0.0)
    require(
        data.classes,
        "The names of the classes would leak which of them occur. List all that could, as in "
        "--data.classes '[ill, well]'.",
    )
    # Nothing is held out, since which rows are depends on the others, and no score may leave.
    return replace(data, holdout=0.0, classes=list(map(str, data.classes or ())))


def require_covered_site(data: FederatedData, source: Source) -> None:
    _require_declared_columns(data, source)
    given = [name for name in ENTANGLING if getattr(data, name)]
    require(not given, f"ε does not cover --data.{', --data.'.join(given)} at a real site.")


def _require_declared_columns(data: FederatedData, source: Source) -> None:
    declared = {name.strip().lower() for name in data.categorical or ()}
    columns = source.records.columns if source.records else ()
    categorical = [each.name for each in columns if each.categories is not None]
    unused = [name for name, role in source.roles.items() if role.endswith(SET_ASIDE)]
    flags = {
        "categorical": categorical if set(categorical) - declared else [],
        "ignore": [*(data.ignore or ()), *unused] if unused else [],
    }
    wanted = [f"--data.{flag} '{json.dumps(names)}'" for flag, names in flags.items() if names]
    orders = {each.detail for each in columns if each.type == "date"} & {"day_first", "month_first"}
    if orders - {data.date_order}:
        wanted.append(f"--data.date_order {min(orders - {data.date_order})}")  # type: ignore[type-var]
    require(
        not wanted,
        "Under differential privacy, no row may decide what a column is. If this is right for "
        f"any data of this kind, say so with {' '.join(wanted)}",
    )


def require_covered_data(data: FederatedData, population: Population) -> None:
    """What a row is read as must follow from the options, and not from the other rows."""
    source, inputs = population.source, population.parts[0].inputs
    _require_declared_columns(data, source)
    require_declared_decimal(data, source, population.rules.layout_for(data))
    if inputs.kind == "image":
        require(
            population.has_bytes,
            "ε covers images from 0 to 255 as uint8, whose scale is known without looking.",
        )
        require(
            data.image_size or not source.is_decoded,
            "Under differential privacy, no image may decide the size. Give --data.image_size.",
        )
    if person := source.found_group:
        rows = [holdings.train.rows for holdings in population.clients.values()]
        require(
            all(len(population.units(own).unique()) == len(own) for own in rows),
            f"Rows share a value of '{person}', as a patient's visits do, and ε for single rows "
            f"would not protect such a person. Give --data.group_column {shlex.quote(person)}, or "
            "else --data.find_groups false.",
        )
    elif population.groups is not None:
        own = [population.groups[each.train.rows].unique() for each in population.clients.values()]
        require(
            len(torch.cat(own).unique()) == sum(map(len, own)),
            f"ε protects a group at one client, and some of {data.group_column} are at several.",
        )
