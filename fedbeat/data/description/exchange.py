"""The exchange that opens a run: each client summarises its data, and the server combines that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fedbeat.data.description.cohort import CohortRecorder
from fedbeat.data.description.columns import (
    LEFT_OUT,
    column_types,
    fit_scaling,
    merge_column_types,
    table_fields,
    with_common_categories,
)
from fedbeat.data.description.description import Description
from fedbeat.data.description.moments import moments
from fedbeat.data.description.outcome import agree_on_outcome
from fedbeat.data.description.questions import answer
from fedbeat.data.description.small_counts import MIN_COUNT, Ask
from fedbeat.data.description.sums import sum_nested
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.population import Population
from fedbeat.data.source import natural_order
from fedbeat.data.study.totals import TotalsCollector
from fedbeat.data.verdicts.shares import CheckSums, WrongShare
from fedbeat.errors import UserError, require
from fedbeat.settings import plain

# The entries in which all clients' summaries must be equal.
FORMAT_KEYS = ("kind", "shape", "has_bytes", "target", "event_value", "classes")
MISMATCH_HINTS = {
    "target": " Give the same --data.target everywhere.",
    "event_value": " Give the same --data.event_value everywhere, or recode it in a mapping.",
    "unit": " Convert the outcome with `scale` in a --data.mapping.",
    "shape": " For images, set --data.image_size.",
    "public_data": " If the files are equal, --data.categorical can make their columns' types so.",
}
# The entries of `describe_shared` that are fields of the description.
SHARED_KEYS = ("public_size", "public_labelled", "public_classes", "tokenizer", "encoder")


def describe(population: Population) -> Description:
    """Run the whole exchange in a simulation."""

    def ask(question: Mapping[str, Any]) -> dict[str, Any]:
        return sum_nested(answer(population, name, question) for name in population.clients)

    summaries = {name: summarize_client(population, name) for name in population.clients}
    shared = describe_shared(population)
    description = agree(summaries, shared, ask, hides_rare=population.hides_rare_values)
    return replace(description, rules=population.rules)


def summarize_client(population: Population, client: str) -> dict[str, Any]:
    """Return a client's summary: its format, its size, and `sums` to be added up.

    With public data to take the scaling from, it gives no statistics.
    """
    holdings, records = population.clients[client], population.source.records
    inputs, rows = holdings.train.inputs, holdings.train.rows
    sums: dict[str, Any] = {"held_out": len(holdings.holdout), "tested": len(holdings.test)}
    sums["checks"] = list(population.check_sums(client))
    summary = format_of(population)
    if records:
        summary["types"] = column_types(records, rows.numpy())
    source = population.source
    for name in filter(None, (source.found_group, *source.giveaways)):
        summary["types"][name] = LEFT_OUT
    is_scaled = not (isinstance(inputs, Records) or _is_finetuned(population))
    if is_scaled and not _scales_by_public(population):
        mean, variance = map(np.array, moments(holdings.train))
        sums["powers"] = (len(rows) * np.stack([mean, variance + mean**2])).tolist()
    return {
        "count": len(rows),
        "has_truth": population.truth is not None,
        "sums": sums,
        **summary,
    }


def format_of(population: Population) -> dict[str, Any]:
    """Return how the data is written, with nothing that is counted or measured."""
    inputs, records = population.parts[0].inputs, population.source.records
    return {
        "kind": inputs.kind,
        "shape": None if isinstance(inputs, Records) else list(inputs.shape),
        "has_bytes": population.has_bytes,
        "target": population.source.target,
        "classes": list(population.classes),
        "event_value": population.source.event_code,
        "unit": population.source.unit,
        "types": {
            column.name: [column.type, column.detail]
            for column in (records.columns if records else ())
        },
    }


def describe_shared(population: Population, anywhere: bool = False) -> dict[str, Any]:
    """Describe what every client has a copy of: the public data, the tokenizer and the encoder.

    With `anywhere`, it names no local file, and has a digest by which real sites compare it.
    """
    public, tokenizer, encoder = population.public, population.tokenizer, population.encoder
    shared = {
        "public_size": len(public or ()),
        "public_labelled": bool(public and public.targets),
        "public_classes": list(population.public_classes),
        "public_moments": moments(public) if public and _scales_by_public(population) else None,
    }
    if anywhere:
        shared["public_data"] = _digest_public(population)
        encoder = encoder and replace(encoder, name="")
        if tokenizer is not None:
            text, name = replace(tokenizer.text, glove=None), tokenizer.pretrained and ""
            tokenizer = Tokenizer(
                text, tokenizer.vocabulary, name, joins_marks=tokenizer.joins_marks
            )
    return {**shared, "tokenizer": plain(tokenizer), "encoder": plain(encoder)}


def agree(
    summaries: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    ask: Ask,
    also: Sequence[str] = (),
    hides_rare: bool = True,
) -> Description:
    """Combine the clients' summaries, which must be equal in format and in the keys `also`.

    Without `hides_rare`, a table keeps the categories and columns that few rows hold.
    """
    summaries = with_all_tags(summaries)
    require_alike(summaries, (*FORMAT_KEYS, *also))
    unit = agree_on_unit(summaries)
    first = next(iter(summaries.values()))
    sizes = {client: summary["count"] for client, summary in summaries.items()}
    size = sum(sizes.values())
    total = sum_nested(summary["sums"] for summary in summaries.values())
    types = {client: summary.get("types", {}) for client, summary in summaries.items()}
    columns = merge_column_types(types)
    ask = recorder = CohortRecorder(ask)
    if first["shape"] is None:
        collector = TotalsCollector(ask)
        inputs = _describe_table(columns, size, collector, hides_rare)
        inputs["totals"] = vars(collector.totals)
    else:
        inputs = {"shape": first["shape"], "beside_text": plain(columns)}
        inputs["mean"], inputs["deviation"] = _mean_and_deviation(first, shared, total, size)
        inputs["common_tokens"] = _common_tokens(shared, ask)
    description = Description.from_plain(
        {
            **{key: first[key] for key in ("kind", "classes", "has_bytes")},
            **{key: shared[key] for key in SHARED_KEYS},
            **inputs,
            "outcome": agree_on_outcome(first["target"], first["classes"], ask),
            "outcome_unit": unit,
            "sizes": sizes,
            "held_out": total["held_out"],
            **describe_checks(CheckSums(*total["checks"])),
            "client_tests": total["tested"] > 0,
            "has_truth": all(summary["has_truth"] for summary in summaries.values()),
        }
    )
    return replace(description, cohort=plain(recorder.variables(description.columns, unit)))


def agree_on_unit(summaries: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Return the outcome's unit, which must be the same at all clients whose cells name one."""
    units = {client: summary["unit"] for client, summary in summaries.items() if summary["unit"]}
    if units:
        _require_equal("unit", units)
    return next(iter(units.values()), None)


def with_all_tags(summaries: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Mapping[str, Any]]:
    """Give every summary the tags of all, since a client may lack some."""
    lists = {tuple(summary["classes"]) for summary in summaries.values()}
    if len(lists) == 1 or any(summary["target"] != "labels" for summary in summaries.values()):
        return summaries
    tags = sorted(set().union(*lists), key=natural_order)
    return {client: {**summary, "classes": tags} for client, summary in summaries.items()}


def describe_checks(sums: CheckSums) -> dict[str, Any]:
    """Return the description's fields on checked labels. Rounding hides the order of the sums."""
    noise = {name: value and round(value, 6) for name, value in asdict(WrongShare.of(sums)).items()}
    counts = {"checked": sums.checked, "drawn": sums.drawn, "found_wrong": sums.found}
    return {name: round(count) for name, count in counts.items()} | {"noise": noise}


def _describe_table(
    columns: Sequence[Column], size: int, ask: Ask, hides_rare: bool
) -> dict[str, Any]:
    """Return the schema's fields for a table of `size` training rows."""
    features = fit_scaling(with_common_categories(columns, ask, hides_rare), ask, hides_rare)
    require(
        features,
        f"No column is left to learn from. What fewer than {MIN_COUNT} training rows or groups "
        f"hold is kept private, and there are {size:,} rows. Give more rows, or other columns.",
    )
    kept = {feature.column.name for feature in features}
    withheld = [column.name for column in columns if column.name not in kept]
    return table_fields(features) | {"withheld": withheld}


def require_alike(summaries: Mapping[str, Mapping[str, Any]], keys: Sequence[str]) -> None:
    for key in keys:
        _require_equal(key, {client: summary[key] for client, summary in summaries.items()})


def _common_tokens(shared: Mapping[str, Any], ask: Ask) -> list[int] | None:
    """Return the hashes of words that ten texts hold, or None if tokens are no hashes.

    A vocabulary comes from public data or from a pretrained model, so its words are no secret.
    """
    tokenizer = shared["tokenizer"]
    if not tokenizer or tokenizer["vocabulary"] is not None or tokenizer["pretrained"] is not None:
        return None
    counts = ask({"task": "count_tokens"})
    return sorted(int(token) for token, count in counts.items() if count >= MIN_COUNT)


def _mean_and_deviation(
    summary: Mapping[str, Any], shared: Mapping[str, Any], total: Mapping[str, Any], size: int
) -> tuple[list[float], list[float]]:
    """Return the mean and deviation of each channel or feature, for inputs other than tables."""
    if shared["public_moments"]:
        mean, variance = map(np.array, shared["public_moments"])
    elif "powers" in total:
        mean, square = np.array(total["powers"]) / size
        variance = square - mean**2
    else:  # A fine-tuned encoder scales images itself, from between 0 and 1.
        return ([0.0], [255.0]) if summary["shape"] else ([], [])
    is_constant = variance <= 1e-20 + 1e-14 * mean**2  # The second is the sums' rounding.
    return mean.tolist(), np.sqrt(np.where(is_constant, 1, variance)).tolist()


def _require_equal(key: str, values: Mapping[str, Any]) -> None:
    """Refuse values that differ between clients, and name a client that differs from most."""
    first = next(iter(values.values()))
    if all(value == first for value in values.values()):
        return
    texts = {client: str(value) for client, value in values.items()}
    usual = Counter(texts.values()).most_common(1)[0][0]
    reference = next(client for client, text in texts.items() if text == usual)
    outlier = next(client for client, text in texts.items() if text != usual)
    hint = MISMATCH_HINTS.get(key, "")
    raise UserError(
        f"Client {outlier} has the {key.replace('_', ' ')} {texts[outlier][:200]}, but client "
        f"{reference} has {usual[:200]}. All clients must agree on it.{hint}"
    )


def _digest_public(population: Population) -> str:
    """Return a digest that is the same whichever order a site reads a table's columns in."""
    if population.public and isinstance(records := population.public.inputs, Records):
        columns = sorted(records.columns, key=lambda column: column.name)
        public = replace(population.public, inputs=records.laid_out_as(columns))
        population = replace(population, clients={}, test=None, public=public)
    return population.fingerprint["data.public"]


def _scales_by_public(population: Population) -> bool:
    """Return whether public data gives the scaling. Encoded, it would differ between machines."""
    public = population.public
    return bool(public and not isinstance(public.inputs, Records) and not population.encoder)


def _is_finetuned(population: Population) -> bool:
    return population.encoder is not None and not population.encoder.digest
