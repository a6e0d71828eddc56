"""Describing the data in a private run. The clients' sizes stay hidden: each is given the mean."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from typing import Any

import torch

from fedbeat.data.description import Description
from fedbeat.data.description.columns import (
    LEFT_OUT,
    ScaledColumn,
    merge_column_types,
    table_fields,
)
from fedbeat.data.description.exchange import (
    FORMAT_KEYS,
    SHARED_KEYS,
    agree,
    agree_on_unit,
    require_alike,
    summarize_client,
)
from fedbeat.data.description.outcome import agree_on_outcome, count_outcomes
from fedbeat.data.description.questions import answer
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.population import Population
from fedbeat.data.study.column_names import describe_partial_columns
from fedbeat.data.study.declared import DeclaredColumn, StudySchema
from fedbeat.errors import UserError
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import DESCRIPTION_STAGE, Call, Visit
from fedbeat.privacy import outcomes, scaling
from fedbeat.privacy.accountant import Release
from fedbeat.privacy.noise import Bounded, unit_weights
from fedbeat.privacy.options import Withheld
from fedbeat.settings import plain

# The share of the budget for the number of units, and the least and most for each step of scaling.
SIZE_SHARE, SCALING_SHARES = 0.005, (0.01, 0.1)
# The least and the most for each count of the values or times that are predicted.
OUTCOME_SHARES = 0.01, 0.04
# The noise that scaling aims at, as a share of all units.
SCALING_ERROR = 0.004
# Bytes are scaled as if their mean and deviation were these.
BYTE_SCALING = 100.0, 75.0


@dataclass
class DescriptionResponder:
    """Answers the server's questions for clients. A site knows its classes before it has data."""

    guard_of: Callable[[str], Guard]
    classes: Sequence[str]
    population: Population | None = None

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        return (self.answer(call, str(visit.recipient), visit.message) for visit in visits)

    def answer(self, call: Call, name: str, message: Message) -> Message:
        return self.guard_of(name).answer(call, message, partial(self._work, call.task, name))

    def _work(self, task: str, name: str, message: Message, order: object) -> Message:
        if task == "classes":
            return Message(scalars=dict.fromkeys(self.classes, 1))
        if (population := self.population) is None:
            raise Withheld(f"was asked for {task} out of turn.")
        if task == "account":
            return Message(scalars=_make_summable(summarize_client(population, name)))
        if task == "count_values":
            return Message(scalars=answer(population, name, message.scalars["question"]))
        samples, scalars = population.clients[name].train, message.scalars
        if "columns" in scalars:
            samples = scaling.select_columns(samples, scalars["columns"])
        weights = unit_weights(population.units(samples.rows))
        if task == "size":
            return Bounded({"sum": weights.double().sum()})
        if task == "outcomes":
            edges = torch.tensor(scalars["edges"], dtype=torch.float64)
            parts = map(torch.from_numpy, population.source.numbers_and_events)
            values, is_uncensored = (part[samples.labels] for part in parts)
            return Bounded({"sum": outcomes.count_between(edges, values, is_uncensored, weights)})
        if task == "magnitudes":
            return Bounded({"sum": scaling.count_magnitudes(samples, weights, scalars["is_alike"])})
        ranges = torch.tensor([scalars["centres"], scalars["reach"]], dtype=torch.float64).flatten(
            1
        )
        measure = scaling.sum_offsets if task == "offsets" else scaling.sum_distances
        return Bounded({"sum": measure(samples, weights, scalars["is_alike"], ranges)})


def holders_of_classes(sums: Sums) -> dict[str, int]:
    """Return how many sites have each class."""
    return sums.sparse_total(Call(DESCRIPTION_STAGE, "classes", 0, 0), Message())


def describe_privately(
    sums: Sums,
    formats: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    study: StudySchema,
) -> Description:
    """Describe the data from totals. Only ε needs `study`, and each site's `format_of`."""
    if sums.terms.privacy.epsilon:
        size, description = _describe_from_releases(sums, formats, shared, study)
    else:
        size, description = _describe_from_totals(sums, shared)
    names = sums.terms.sites
    sizes = {name: max(1, (size + index) // len(names)) for index, name in enumerate(names)}
    return replace(description, sizes=sizes, hides_sizes=True)


def _make_summable(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Make each fact of a client's summary a key, so that a sum counts the sites that share it."""
    columns = enumerate(summary.get("types", {}).items())
    return {
        "facts": {json.dumps({key: summary[key] for key in (*FORMAT_KEYS, "unit")}): 1},
        "columns": {
            name: {"at": index, "types": {json.dumps(kind): 1}} for index, (name, kind) in columns
        },
        "count": summary["count"],
        "sums": summary["sums"],
    }


def _describe_from_totals(sums: Sums, shared: Mapping[str, Any]) -> tuple[int, Description]:
    """Return the number of training rows and the description, from exact secure sums."""
    exchanges, sites = count(1), sums.terms.sites

    def total_of(task: str, **scalars: Any) -> dict[str, Any]:
        call = Call(DESCRIPTION_STAGE, task, 0, next(exchanges))
        return sums.sparse_total(call, Message(scalars=scalars))

    total = total_of("account")
    columns = sorted(total.get("columns", {}).items(), key=lambda entry: entry[1]["at"])
    # By column, how many sites have read it as each type.
    type_counts = {
        name: column["types"]
        for name, column in columns
        if json.dumps(LEFT_OUT) not in column["types"]
    }
    holders = {name: sum(counts.values()) for name, counts in type_counts.items()}
    if unshared := {name: count for name, count in holders.items() if count < len(sites)}:
        places = {name: total["columns"][name]["at"] / count for name, count in unshared.items()}
        raise UserError(describe_partial_columns(unshared, places, len(sites)))
    # Nobody knows who said what, so each variant is given to a nameless client.
    variants = {name: list(map(json.loads, counts)) for name, counts in type_counts.items()}
    formats = list(map(json.loads, total["facts"]))
    summaries = {
        f"'unknown {number + 1}'": {
            **formats[number % len(formats)],
            "types": {name: types[number % len(types)] for name, types in variants.items()},
            "count": 0 if number else total["count"],
            "sums": None if number else total["sums"],
            "has_truth": False,
        }
        for number in range(max(map(len, [formats, *variants.values()])))
    }
    description = agree(summaries, shared, lambda asked: total_of("count_values", question=asked))
    return total["count"], description


def _describe_from_releases(
    sums: Sums,
    formats: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    study: StudySchema,
) -> tuple[int, Description]:
    """Return an estimate of the number of units and the description, from noised sums."""
    terms, releases = sums.terms, list[Release]()
    first = next(iter(formats.values()))
    is_table = first["shape"] is None
    # A sum is by position, so sites whose files differ in their order are told which to use.
    orders = {tuple(site_format["types"]) for site_format in formats.values()}
    order = {"columns": list(first["types"])} if len(orders) > 1 and is_table else {}

    def measure(
        share: float, task: str, scalars: dict[str, Any], shape: Sequence[int]
    ) -> tuple[torch.Tensor, float]:
        noise = terms.budget.noise_for(share)
        releases.append([noise, 1.0])
        call = Call(DESCRIPTION_STAGE, task, 0, len(releases), noise=noise)
        template = {"sum": torch.empty(tuple(shape))}
        total = sums.total(call, Message(scalars=scalars | order), terms.sites, template)
        return total["sum"].double(), terms.total_noise(noise)

    require_alike(formats, FORMAT_KEYS)
    columns = merge_column_types({site: formats[site]["types"] for site in formats})
    declared = {column.name: study.columns.get(column.name, DeclaredColumn()) for column in columns}
    columns = [_with_public_categories(column, declared[column.name]) for column in columns]
    noisy_size, error = measure(SIZE_SHARE, "size", {}, ())
    size = round(max(float(noisy_size), error))
    share_per_column = SIZE_SHARE * (error / (SCALING_ERROR * size)) ** 2
    inputs: dict[str, Any] = {"columns": [], "beside_text": plain(columns)}
    if first["kind"] == "image":
        inputs["mean"], inputs["deviation"] = (
            [value] * first["shape"][0] for value in BYTE_SCALING
        )
    elif first["kind"] == "vector":
        ranges = [declared[column.name].range for column in columns if column.categories is None]
        width = len(ranges) if is_table else first["shape"][0]
        is_alike = shared["encoder"] is not None
        needed = width * share_per_column
        share = min(max(needed, SCALING_SHARES[0]), SCALING_SHARES[1] / (1 + 2 * is_alike))
        estimate = scaling.Scaling(*torch.empty(3, 0))
        if width:
            estimate = scaling.scaling_of(partial(measure, share), size, width, is_alike, ranges)
        inputs = {
            "columns": [],
            "mean": estimate.centres.tolist(),
            "deviation": estimate.spreads.tolist(),
        }
        inputs |= table_fields(_scale_columns(columns, estimate)) if is_table else {}
    share = min(max(share_per_column, OUTCOME_SHARES[0]), OUTCOME_SHARES[1])
    content = {key: first[key] for key in ("kind", "shape", "has_bytes", "classes")}
    content |= {key: shared[key] for key in SHARED_KEYS}
    content["outcome"] = _outcome_from_releases(partial(measure, share), first, study)
    content["outcome_unit"] = agree_on_unit(formats)
    return size, Description.from_plain({**content, **inputs, "sizes": {}, "releases": releases})


def _outcome_from_releases(
    measure: scaling.Measure, data_format: Mapping[str, Any], study: StudySchema
) -> dict[str, Any] | None:
    """Return the schema's `outcome`. Made-up rows answer any question on its values or times."""
    are_times = data_format["event_value"] is not None
    make_up = cache(lambda: outcomes.make_up_outcomes(measure, study.outcome_range, are_times))

    def ask(question: Mapping[str, Any]) -> dict[str, Any]:
        values, is_uncensored = make_up()
        events = is_uncensored if are_times else None
        return count_outcomes(values, question["origin"], events, groups=None)

    return agree_on_outcome(data_format["target"], data_format["classes"], ask)


def _with_public_categories(column: Column, declared: DeclaredColumn) -> Column:
    """Give a column of categories the declared ones. Without any, its names are hashed."""
    if column.categories is None:
        return column
    if declared.categories:
        return Column(column.name, list(declared.categories))
    return Column.hashed(column.name)


def _scale_columns(columns: Sequence[Column], estimate: scaling.Scaling) -> list[ScaledColumn]:
    """Give each numeric column its entry of the estimate, which has none for categories."""
    entries = zip(*(values.tolist() for values in vars(estimate).values()), strict=True)
    features = []
    for column in columns:
        centre, spread, has_gaps = next(entries) if column.categories is None else (0, 1, False)
        features.append(ScaledColumn(replace(column, has_gaps=has_gaps), centre, spread))
    return features
