"""The exchange that opens a run: clients describe their data, and the server adds it up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt
from typing import Any

import torch

from fedbeat.data.description.agreed import Description, moments, pooled_moments
from fedbeat.data.inputs.tabular import Column, Records, agreed_columns
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.population import Population
from fedbeat.errors import UserError
from fedbeat.settings import plain


def describe_own(population: Population, client: str) -> dict[str, Any]:
    """A client's account. With public data to take the scaling from, it gives no statistics."""
    holdings = population.clients[client]
    inputs, account = holdings.train.inputs, dict[str, Any]()
    raw = getattr(inputs, "raw", inputs)
    if isinstance(inputs, Records):
        account = {"shape": None, "columns": inputs.account(holdings.train.rows)}
    elif not _is_finetuned(population) and not _scales_by_public(population):
        account["moments"] = moments(holdings.train)
    return {
        "kind": inputs.kind,
        "shape": list(inputs.shape),
        "has_bytes": raw.take(holdings.train.rows[:1]).dtype == torch.uint8,
        "classes": list(population.classes),
        "count": len(holdings.train),
        "held_out": len(holdings.holdout),
        "tested": len(holdings.test),
        "has_truth": population.truth is not None,
        **account,
    }


def describe_shared(population: Population, anywhere: bool = False) -> dict[str, Any]:
    """What every client has a copy of: the public data, the tokenizer and the encoder.

    With `anywhere`, it names no local file, and has a digest by which real sites compare it.
    """
    public, tokenizer, encoder = population.public, population.tokenizer, population.encoder
    shared = {
        "edition": population.edition,
        "public_size": len(public or ()),
        "public_labelled": bool(public and public.targets),
        "public_classes": list(population.public_classes),
        "public_moments": moments(public) if public and _scales_by_public(population) else None,
    }
    if anywhere:
        shared["public_data"] = population.fingerprint["data.public"]
        encoder = encoder and replace(encoder, name="")
        if tokenizer is not None:
            text, name = replace(tokenizer.text, glove=None), tokenizer.pretrained and ""
            tokenizer = Tokenizer(text, tokenizer.vocabulary, name)
    return {**shared, "tokenizer": plain(tokenizer), "encoder": plain(encoder)}


def agree(
    accounts: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any], also: Sequence[str] = ()
) -> Description:
    """Put the accounts together. They must be equal in kind, shape, classes and `also`."""
    for key in ("kind", "shape", "has_bytes", "classes", *also):
        _require_equal(key, {client: account[key] for client, account in accounts.items()})
    own = list(accounts.values())
    first, columns = own[0], list[Column]()
    if "columns" in first:
        columns = agreed_columns({client: each["columns"] for client, each in accounts.items()})
        mean, variance = _column_moments(columns, [each["columns"] for each in own])
    elif shared["public_moments"]:
        mean, variance = shared["public_moments"]
    elif "moments" in first:
        mean, variance = pooled_moments([(each["count"], *each["moments"]) for each in own])
    else:  # A fine-tuned encoder scales images itself, from between 0 and 1.
        mean, variance = ([0.0], [255.0**2]) if first["shape"] else ([], [])
    return Description.from_plain(
        {
            **{key: first[key] for key in ("kind", "classes", "has_bytes")},
            **{key: shared[key] for key in ("public_size", "public_labelled", "public_classes")},
            "shape": [len(mean)] if columns else first["shape"],
            "sizes": {client: each["count"] for client, each in accounts.items()},
            "held_out": sum(each["held_out"] for each in own),
            "client_tests": any(each["tested"] for each in own),
            "has_truth": all(each["has_truth"] for each in own),
            "mean": mean,
            "deviation": [sqrt(each) if each > 1e-20 else 1.0 for each in variance],
            "columns": plain(columns),
            **{key: shared[key] for key in ("tokenizer", "encoder", "edition")},
        }
    )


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


def _scales_by_public(population: Population) -> bool:
    """Not through an encoder, whose features differ between machines in their last digits."""
    public = population.public
    return bool(public and not isinstance(public.inputs, Records) and not population.encoder)


def _is_finetuned(population: Population) -> bool:
    return population.encoder is not None and not population.encoder.digest


def _column_moments(
    columns: Sequence[Column], tables: Sequence[Mapping[str, Any]]
) -> tuple[list[float], list[float]]:
    """For each slot. Those of categories stay 0 or 1."""
    means, variances = [], []
    for column in columns:
        mean, variance = [0.0] * column.width, [1.0] * column.width
        if column.categories is None:
            own = (table[column.name] for table in tables)
            mean, variance = pooled_moments([(count, [m], [v]) for count, m, v in own])
        means += mean
        variances += variance
    return means, variances
