"""Describing the data in a private run. The clients' sizes stay hidden: each is given the mean."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch

from fedbeat.data.description import Description
from fedbeat.data.description.accounts import FACTS, agree, describe_own, require_alike
from fedbeat.data.description.columns import PERSON, agreed_columns
from fedbeat.data.description.questions import answer
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.population import Population
from fedbeat.errors import require
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import DESCRIPTION_STAGE, Call, Visit
from fedbeat.privacy import scaling
from fedbeat.privacy.accountant import Release
from fedbeat.privacy.noise import Bounded, unit_weights
from fedbeat.privacy.options import Withheld
from fedbeat.settings import plain

# The share of the budget for the number of units, and the least and most for each step of scaling.
SIZE_SHARE, SCALING_SHARES = 0.005, (0.01, 0.1)
# The noise that scaling aims at, as a share of all units.
SCALING_ERROR = 0.004
# Bytes are scaled as if their mean and deviation were these.
BYTE_SCALING = 100.0, 75.0


@dataclass
class Opening:
    """The clients' end. A real site knows its classes before it has loaded its data."""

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
            return Message(scalars=_countable(describe_own(population, name)))
        if task == "count_values":
            return Message(scalars=answer(population, name, message.scalars["question"]))
        samples, asked = population.clients[name].train, message.scalars
        if "columns" in asked:
            samples = scaling.select_columns(samples, asked["columns"])
        own = unit_weights(population.units(samples.rows))
        if task == "size":
            return Bounded({"sum": own.double().sum()})
        if task == "magnitudes":
            return Bounded({"sum": scaling.magnitudes(samples, own, asked["is_alike"])})
        ranges = torch.tensor([asked["centres"], asked["reach"]], dtype=torch.float64).flatten(1)
        measure = scaling.offsets if task == "offsets" else scaling.distances
        return Bounded({"sum": measure(samples, own, asked["is_alike"], ranges)})


def holders_of_classes(sums: Sums) -> dict[str, int]:
    """How many sites have each class."""
    return sums.sparse_total(Call(DESCRIPTION_STAGE, "classes", 0, 0), Message(), sums.terms.sites)


def describe_privately(
    sums: Sums, formats: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any]
) -> Description:
    """`formats` are each site's `format_of`. Secure sums alone do without them."""
    if sums.terms.privacy.epsilon:
        size, description = _from_releases(sums, formats, shared)
    else:
        size, description = _from_totals(sums, shared)
    names = sums.terms.sites
    sizes = {name: max(1, (size + at) // len(names)) for at, name in enumerate(names)}
    return replace(description, sizes=sizes, hides_sizes=True)


def _countable(account: Mapping[str, Any]) -> dict[str, Any]:
    """An account in which each fact is a key, so that a sum counts the sites that share it."""
    columns = enumerate(account.get("types", {}).items())
    return {
        "facts": {json.dumps({key: account[key] for key in FACTS}): 1},
        "columns": {name: {"at": at, "types": {json.dumps(own): 1}} for at, (name, own) in columns},
        "count": account["count"],
        "sums": account["sums"],
    }


def _from_totals(sums: Sums, shared: Mapping[str, Any]) -> tuple[int, Description]:
    exchanges, names = count(1), sums.terms.sites

    def total_of(task: str, **scalars: Any) -> dict[str, Any]:
        call = Call(DESCRIPTION_STAGE, task, 0, next(exchanges))
        return sums.sparse_total(call, Message(scalars=scalars), names)

    total = total_of("account")
    columns = dict(sorted(total.get("columns", {}).items(), key=lambda each: each[1]["at"]))
    columns = {name: own for name, own in columns.items() if json.dumps(PERSON) not in own["types"]}
    partial_ones = [
        name for name, own in columns.items() if sum(own["types"].values()) < len(names)
    ]
    require(
        not partial_ones,
        f"Only some clients have the columns {partial_ones} as features. List them all in "
        "--data.features.",
    )
    # Nobody knows who said what, so each variant is given to a nameless client.
    variants = [list(map(json.loads, own["types"])) for own in columns.values()]
    facts = list(map(json.loads, total["facts"]))
    accounts = {
        f"'unknown {number + 1}'": {
            **facts[number % len(facts)],
            "types": {n: own[number % len(own)] for n, own in zip(columns, variants, strict=True)},
            "count": 0 if number else total["count"],
            "sums": None if number else total["sums"],
            "has_truth": False,
        }
        for number in range(max(map(len, [facts, *variants])))
    }
    description = agree(accounts, shared, lambda asked: total_of("count_values", question=asked))
    return total["count"], description


def _from_releases(
    sums: Sums, formats: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any]
) -> tuple[int, Description]:
    terms, releases = sums.terms, list[Release]()
    first = next(iter(formats.values()))
    is_table = first["shape"] is None
    # A sum is by position, so sites whose files differ in their order are told which to use.
    orders = {tuple(each["types"]) for each in formats.values()}
    order = {"columns": list(first["types"])} if len(orders) > 1 and is_table else {}

    def measure(
        share: float, task: str, scalars: dict[str, Any], shape: Sequence[int]
    ) -> tuple[torch.Tensor, float]:
        releases.append([noise := terms.budget.noise_for(share), 1.0])
        call = Call(DESCRIPTION_STAGE, task, 0, len(releases), noise=noise)
        like = {"sum": torch.empty(tuple(shape))}
        total = sums.total(call, Message(scalars=scalars | order), terms.sites, like)[0]
        return total["sum"].double(), terms.total_noise(noise)

    require_alike(formats, FACTS)
    columns = agreed_columns({name: each["types"] for name, each in formats.items()})
    columns = [each if each.categories is None else Column.hashed(each.name) for each in columns]
    counted, error = measure(SIZE_SHARE, "size", {}, ())
    size = round(max(float(counted), error))
    inputs: dict[str, Any] = {"columns": [], "beside_text": plain(columns)}
    if first["kind"] == "image":
        inputs["mean"], inputs["deviation"] = ([each] * first["shape"][0] for each in BYTE_SCALING)
    elif first["kind"] == "vector":
        width = sum(each.categories is None for each in columns) if is_table else first["shape"][0]
        is_alike = shared["encoder"] is not None
        needed = SIZE_SHARE * width * (error / (SCALING_ERROR * size)) ** 2
        share = min(max(needed, SCALING_SHARES[0]), SCALING_SHARES[1] / (1 + 2 * is_alike))
        found = scaling.Scaling(*torch.empty(3, 0))
        if width:
            found = scaling.scaling_of(partial(measure, share), size, width, is_alike)
        inputs = {
            "columns": [],
            "mean": found.centres.tolist(),
            "deviation": found.spreads.tolist(),
        }
        inputs |= _of_table(columns, found) if is_table else {}
    known = ("public_size", "public_labelled", "public_classes", "tokenizer", "encoder")
    content = {key: first[key] for key in FACTS} | {key: shared[key] for key in known}
    return size, Description.from_plain({**content, **inputs, "sizes": {}, "releases": releases})


def _of_table(columns: Sequence[Column], found: scaling.Scaling) -> dict[str, Any]:
    numbers = zip(*(each.tolist() for each in vars(found).values()), strict=True)
    laid_out, mean, deviation = [], list[float](), list[float]()
    for column in columns:
        centre, spread, has_gaps = next(numbers) if column.categories is None else (0, 1, False)
        laid_out.append(replace(column, has_gaps=has_gaps))
        mean, deviation = mean + [centre] * column.width, deviation + [spread] * column.width
    shape = [len(mean) + sum(each.has_gaps for each in laid_out)]
    return {"columns": plain(laid_out), "mean": mean, "deviation": deviation, "shape": shape}
