"""Quiet differences: columns that can be read, but that mean something else at one client."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedbeat.data.description import Description
from fedbeat.data.description.quantiles import Histogram, count_in_bins
from fedbeat.data.description.small_counts import MIN_COUNT, count_holders
from fedbeat.data.description.sums import sum_nested
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.data.source import Source, encode, look_alikes
from fedbeat.data.study.codes import Counts, Kind, find_other_codes
from fedbeat.data.study.conversions import SURE_RATIO, are_other_ages, is_age
from fedbeat.data.study.document import escape_unprintable
from fedbeat.data.study.mapping import Mappings
from fedbeat.data.study.mapping_file import format_column
from fedbeat.data.study.mismatches import Mismatch, MismatchError, format_mismatches
from fedbeat.data.study.totals import Totals, as_codes
from fedbeat.data.study.units import find_other_unit
from fedbeat.notices import Serious
from fedbeat.targets.number import Number

log = logging.getLogger(__name__)

# In a simulation the largest clients are compared, up to so many pairs of a client and a column.
MAX_COMPARISONS, MIN_CLIENTS_COMPARED = 3000, 10
MAX_NOTICES = 10


@dataclass(frozen=True)
class ClientCounts:
    """One client's counts by column, in the form of its answers when the data is described."""

    bins: Mapping[str, Counts]
    categories: Mapping[str, Counts]

    @classmethod
    def of(cls, source: Source, rows: np.ndarray, groups: np.ndarray | None) -> "ClientCounts":
        bins, categories = {}, {}
        records = source.x if isinstance(source.x, Records) else Records((), np.empty((0, 0)))
        for column in records.columns:
            values = records.column(column.name)[1][rows]
            if column.categories is not None:
                counts = count_holders(np.fmax(values, -1).astype(int), groups)
                names = column.categories
                categories[column.name] = {names[i]: n for i, n in counts.items() if i >= 0}
            elif column.type in ("number", "amount") and not column.name.endswith("]"):
                bins[column.name] = count_in_bins(values, 0.0, groups)
        if source.target == "classes":
            counts = count_holders(source.y[rows], None)
            categories[source.label_name] = {source.classes[i]: n for i, n in counts.items()}
        elif source.target != "labels":
            values = source.numbers_and_events[0][source.y[rows]]
            bins[source.label_name] = count_in_bins(values, 0.0, groups)
        return cls(bins, categories)

    def codes(self, name: str) -> Counts:
        return self.categories.get(name) or as_codes(Histogram.of(self.bins.get(name, {}))) or {}


def differences_among_clients(
    data: FederatedData, source: Source, mappings: Mappings
) -> list[Mismatch]:
    """Compare the clients that the data itself names. A simulated split differs on purpose."""
    is_simulated = data.split is not None and getattr(data.split, "field", "").lower() != "client"
    if is_simulated or "client" not in source.fields or source.labels is None:
        return []
    codes, names = encode(source.fields["client"])
    labelled = np.flatnonzero(source.y >= 0)
    sizes = np.bincount(codes[labelled], minlength=len(names))
    num_columns = 1 + len(source.x.columns if isinstance(source.x, Records) else ())
    limit = max(MIN_CLIENTS_COMPARED, MAX_COMPARISONS // num_columns)
    largest = np.sort(np.argsort(-sizes, kind="stable")[:limit])
    clients = {
        names[code]: ClientCounts.of(source, labelled[codes[labelled] == code], None)
        for code in largest
        if names[code] and sizes[code] >= MIN_COUNT
    }
    summed = sum_nested(vars(counts) for counts in clients.values())
    totals = Totals.of(summed.get("bins") or {}, summed.get("categories") or {})
    # Clients with the same codes stand together, so that two of four can differ too.
    sides: dict[tuple[str, frozenset[str]], Counter[str]] = defaultdict(Counter)
    for counts in clients.values():
        for name in totals.codes:
            sides[name, frozenset(own := counts.codes(name))].update(own)
    differences: list[Mismatch] = []
    for client, counts in clients.items():
        side = {name: sides[name, frozenset(counts.codes(name))] for name in totals.codes}
        differences += _compare(client, counts, side, totals, source.label_name, len(clients))
    if not source.is_table:  # No mapping can recode the labels of images or arrays.
        differences = [replace(found, remedy=None, stops=False) for found in differences]
    return without_accepted(differences, mappings)


def check_site(population: Population, schema: Description, totals: Totals, may_stop: bool) -> None:
    """Report how a real site's training rows differ from the totals of all. It sends nothing."""
    num_sites, mappings = len(schema.sizes), population.rules.mappings
    ((site, holdings),) = population.clients.items()
    source, rows = population.source, holdings.train.rows
    counts = ClientCounts.of(source, rows.numpy(), population.groups_of(rows))
    side, label = {name: counts.codes(name) for name in totals.codes}, source.label_name
    differences = list(_compare(site, counts, side, totals, label, num_sites))
    # Classes are not counted, so only their spellings can be compared.
    own, classes = dict.fromkeys(counts.codes(label), 1), dict.fromkeys(schema.classes, 1)
    found = (
        find_other_codes(site, label, "label", own, classes, num_sites)
        if schema.predicts_classes
        else None
    )
    if found and found.remedy and found.remedy.values and source.is_table:
        differences.append(found)
    for group in look_alikes(schema.classes) if source.tags else ():
        finding = f"The labels {' and '.join(map(repr, group))} look alike, but count as different."
        differences.append(Mismatch(site, label, finding, stops=False))
    scales = [(column.name, centre, spread) for column, centre, spread in schema.scales]
    scales = scales if schema.has_epsilon else []
    if isinstance(target := schema.target, Number):
        scales.append((label, target.centre, target.spread))
    differences += _far_from_centres(site, counts, scales)
    report_differences(without_accepted(differences, mappings), mappings, may_stop, True)


def report_differences(
    differences: Sequence[Mismatch], mappings: Mappings, may_stop: bool, is_one_site: bool = False
) -> None:
    """Refuse differences that would make the model wrong or, unless it `may_stop`, warn of them."""
    notices = [difference for difference in differences if not difference.stops]
    for notice in notices[:MAX_NOTICES]:
        line = notice.remedy and format_column(notice.column, notice.remedy)
        log.warning(
            "%s%s",
            escape_unprintable(notice.finding),
            f" Its mapping can say so: `{line}`." if line else "",
        )
    if len(notices) > MAX_NOTICES:
        log.warning("%d more columns differ in such ways.", len(notices) - MAX_NOTICES)
    if stopping := [difference for difference in differences if difference.stops]:
        if may_stop:
            raise MismatchError(stopping, mappings, is_one_site)
        lead = (
            "The run goes on, but its model may be wrong."
            if is_one_site
            else "A new `fit` would stop until these are mapped or accepted."
        )
        log.warning(Serious("%s %s"), lead, format_mismatches(stopping, mappings, is_one_site))


def check_clients(data: FederatedData, population: Population, may_stop: bool) -> None:
    """Report the differences between the clients of a simulation."""
    mappings = population.rules.mappings
    differences = differences_among_clients(data, population.source, mappings)
    report_differences(differences, mappings.for_each(population.clients), may_stop)


def _compare(
    client: str,
    counts: ClientCounts,
    side: Mapping[str, Counts],
    totals: Totals,
    label: str,
    num_clients: int,
) -> Iterator[Mismatch]:
    """Yield a client's differences. `side` has its codes, with those of clients that share them."""
    own = {name: Histogram.of(bins) for name, bins in counts.bins.items() if name in totals.bands}
    others = {name: totals.without(name, histogram) for name, histogram in own.items()}
    has_other_ages = any(
        are_other_ages(own[name].median, others[name].median)
        for name in filter(is_age, own)
        if own[name].counts.sum() and others[name].counts.sum()
    )
    for name in (*counts.bins, *counts.categories):
        found = None
        if name in own:
            found = find_other_unit(client, name, own[name], others[name], has_other_ages)
        elif name in totals.codes and sum(counts.codes(name).values()) >= MIN_COUNT:
            kind: Kind = "number" if name in counts.bins else "category"
            kind = "label" if name == label else kind
            total = totals.codes[name]
            found = find_other_codes(client, name, kind, side[name], total, num_clients)
        if found and name == label and name in counts.bins:  # Outcomes may well differ.
            found = replace(found, stops=False)
        if found:
            yield found


def _far_from_centres(
    site: str, counts: ClientCounts, scales: Sequence[tuple[str, float, float]]
) -> Iterator[Mismatch]:
    """Compare the columns of which only a centre and a spread are known, as under ε."""
    for name, centre, spread in scales:
        at_site = Histogram.of(counts.bins.get(name, {}))
        if len(at_site.edges) >= MIN_COUNT:
            ratio = (abs(at_site.median) + at_site.spread) / (abs(centre) + spread)
            if not 1 / SURE_RATIO < ratio < SURE_RATIO:
                finding = f"The column '{name}' at client {site} is far from the others'."
                yield Mismatch(site, name, f"{finding} Is it in another unit?", stops=False)


def without_accepted(differences: Sequence[Mismatch], mappings: Mappings) -> list[Mismatch]:
    return [found for found in differences if not mappings.of(found.client).accepts(found.column)]
