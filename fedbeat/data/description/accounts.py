"""The exchange that opens a run: clients describe their data, and the server adds it up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedbeat.data.description.agreed import Description
from fedbeat.data.description.columns import (
    PERSON,
    agreed_columns,
    column_types,
    scaled_by_quantiles,
    with_common_categories,
)
from fedbeat.data.description.moments import moments
from fedbeat.data.description.questions import answer
from fedbeat.data.description.small_counts import MIN_COUNT, Ask
from fedbeat.data.description.sums import sum_nested
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.population import Population
from fedbeat.errors import UserError, require
from fedbeat.settings import plain

# What all clients' accounts must have in common.
FACTS = ("kind", "shape", "has_bytes", "classes")


def describe(population: Population) -> Description:
    """The whole exchange in a simulation."""

    def ask(question: Mapping[str, Any]) -> dict[str, Any]:
        return sum_nested(answer(population, name, question) for name in population.clients)

    accounts = {name: describe_own(population, name) for name in population.clients}
    return replace(agree(accounts, describe_shared(population), ask), rules=population.rules)


def describe_own(population: Population, client: str) -> dict[str, Any]:
    """A client's account: facts that all must share, its size, and `sums` to be added up.

    With public data to take the scaling from, it gives no statistics.
    """
    holdings, records = population.clients[client], population.source.records
    inputs, rows = holdings.train.inputs, holdings.train.rows
    sums: dict[str, Any] = {"held_out": len(holdings.holdout), "tested": len(holdings.test)}
    account = format_of(population)
    if records:
        account["types"] = column_types(records, rows.numpy())
        if person := population.source.found_group:
            account["types"][person] = PERSON
    is_scaled = not (isinstance(inputs, Records) or _is_finetuned(population))
    if is_scaled and not _scales_by_public(population):
        mean, variance = map(np.array, moments(holdings.train))
        sums["powers"] = (len(rows) * np.stack([mean, variance + mean**2])).tolist()
    return {
        "count": len(rows),
        "has_truth": population.truth is not None,
        "sums": sums,
        **account,
    }


def format_of(population: Population) -> dict[str, Any]:
    """How the data is written, with nothing that is counted or measured."""
    inputs, records = population.parts[0].inputs, population.source.records
    return {
        "kind": inputs.kind,
        "shape": None if isinstance(inputs, Records) else list(inputs.shape),
        "has_bytes": population.has_bytes,
        "classes": list(population.classes),
        "types": {
            each.name: [each.type, each.detail] for each in (records.columns if records else ())
        },
    }


def describe_shared(population: Population, anywhere: bool = False) -> dict[str, Any]:
    """What every client has a copy of: the public data, the tokenizer and the encoder.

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
            tokenizer = Tokenizer(text, tokenizer.vocabulary, name)
    return {**shared, "tokenizer": plain(tokenizer), "encoder": plain(encoder)}


def agree(
    accounts: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    ask: Ask,
    also: Sequence[str] = (),
) -> Description:
    """Put the accounts together. They must be equal in kind, shape, classes and `also`."""
    require_alike(accounts, (*FACTS, *also))
    own = list(accounts.values())
    first, size = own[0], sum(each["count"] for each in own)
    total = sum_nested(each["sums"] for each in own)
    types = {client: each.get("types", {}) for client, each in accounts.items()}
    columns = agreed_columns(types)
    if first["shape"] is not None:
        mean, deviation = _scaling(first, shared, total, size)
        inputs = {"shape": first["shape"], "columns": [], "beside_text": plain(columns)}
        inputs["common_tokens"] = _common_tokens(shared, ask)
    else:
        scaled = scaled_by_quantiles(with_common_categories(columns, ask), ask)
        require(
            scaled,
            f"No column is left to learn from. What fewer than {MIN_COUNT} training rows or groups "
            f"hold is kept private, and there are {size:,} rows. Give more rows, or other columns.",
        )
        slots = [each for each in scaled for _ in range(each.column.width)]
        mean, deviation = [each.centre for each in slots], [each.spread for each in slots]
        width = len(slots) + sum(each.column.has_gaps for each in scaled)
        inputs = {"shape": [width], "columns": plain([each.column for each in scaled])}
        kept = {each.column.name for each in scaled}
        inputs["withheld"] = [column.name for column in columns if column.name not in kept]
    return Description.from_plain(
        {
            **{key: first[key] for key in ("kind", "classes", "has_bytes")},
            **{key: shared[key] for key in ("public_size", "public_labelled", "public_classes")},
            **{key: shared[key] for key in ("tokenizer", "encoder")},
            **inputs,
            "sizes": {client: each["count"] for client, each in accounts.items()},
            "held_out": total["held_out"],
            "client_tests": total["tested"] > 0,
            "has_truth": all(each["has_truth"] for each in own),
            "mean": mean,
            "deviation": deviation,
        }
    )


def require_alike(accounts: Mapping[str, Mapping[str, Any]], keys: Sequence[str]) -> None:
    for key in keys:
        _require_equal(key, {client: account[key] for client, account in accounts.items()})


def _common_tokens(shared: Mapping[str, Any], ask: Ask) -> list[int] | None:
    """Return the hashes of words that ten texts hold, or None if tokens are no hashes.

    A vocabulary comes from public data or from a pretrained model, so its words are no secret.
    """
    tokenizer = shared["tokenizer"]
    if not tokenizer or tokenizer["vocabulary"] is not None or tokenizer["pretrained"] is not None:
        return None
    counts = ask({"task": "count_tokens"})
    return sorted(int(token) for token, count in counts.items() if count >= MIN_COUNT)


def _scaling(
    account: Mapping[str, Any], shared: Mapping[str, Any], total: Mapping[str, Any], size: int
) -> tuple[list[float], list[float]]:
    """The mean and the deviation of each channel or feature, for inputs other than tables."""
    if shared["public_moments"]:
        mean, variance = map(np.array, shared["public_moments"])
    elif "powers" in total:
        mean, square = np.array(total["powers"]) / size
        variance = square - mean**2
    else:  # A fine-tuned encoder scales images itself, from between 0 and 1.
        return ([0.0], [255.0]) if account["shape"] else ([], [])
    is_constant = variance <= 1e-20 + 1e-14 * mean**2  # The second is the sums' rounding.
    return mean.tolist(), np.sqrt(np.where(is_constant, 1, variance)).tolist()


def _require_equal(key: str, values: Mapping[str, Any]) -> None:
    """Name a client that differs from most."""
    first = next(iter(values.values()))
    if any(each != first for each in values.values()):
        texts = {client: str(each) for client, each in values.items()}
        usual = Counter(texts.values()).most_common(1)[0][0]
        odd, reference = (next(c for c in texts if (texts[c] == usual) is b) for b in (False, True))
        raise UserError(
            f"Client {odd} has the {key.replace('_', ' ')} {texts[odd][:200]}, but client "
            f"{reference} has {usual[:200]}. All clients must agree on it."
            + " For images, set --data.image_size."
            * (key == "shape")
        )


def _digest_public(population: Population) -> str:
    """Return a digest that is the same whichever order a site reads a table's columns in."""
    if population.public and isinstance(records := population.public.inputs, Records):
        columns = sorted(records.columns, key=lambda column: column.name)
        public = replace(population.public, inputs=records.laid_out_as(columns))
        population = replace(population, clients={}, test=None, public=public)
    return population.fingerprint["data.public"]


def _scales_by_public(population: Population) -> bool:
    """Not through an encoder, whose features differ between machines in their last digits."""
    public = population.public
    return bool(public and not isinstance(public.inputs, Records) and not population.encoder)


def _is_finetuned(population: Population) -> bool:
    return population.encoder is not None and not population.encoder.digest
