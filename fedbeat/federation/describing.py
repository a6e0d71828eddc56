"""The exchange that opens a run: clients describe their data, and the server adds it up."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

import torch

from fedbeat.data.description import Description, moments, pooled_moments
from fedbeat.data.population import Population
from fedbeat.data.records import Column, Records, agreed_columns
from fedbeat.errors import require
from fedbeat.federation.message import Message


def describe_own(population: Population, client: str) -> Message:
    """A client's account. With public data to take the scaling from, it gives no statistics."""
    holdings = population.clients[client]
    inputs, account = holdings.train.inputs, dict[str, Any]()
    raw = getattr(inputs, "raw", inputs)
    if isinstance(inputs, Records):
        account = {"shape": None, "columns": inputs.account(holdings.train.rows)}
    elif not population.public and not _is_finetuned(population):
        account["moments"] = moments(holdings.train)
    return Message(
        scalars={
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
    )


def agree(accounts: Mapping[str, Message], population: Population) -> Description:
    """Put the accounts together. Of the population, only the public parts are read."""
    own = {client: message.scalars for client, message in accounts.items()}
    reference, first = next(iter(own.items()))
    for client, account in own.items():
        for key in ("kind", "shape", "has_bytes", "classes"):
            require(
                account[key] == first[key],
                f"Client {client} has the {key} {account[key]}, but client {reference} has "
                f"{first[key]}. All clients must agree on it.",
            )
    public = population.public
    columns: list[Column] = []
    if "columns" in first:
        tables = {client: account["columns"] for client, account in own.items()}
        columns = agreed_columns(tables)
        mean, variance = _column_moments(columns, list(tables.values()))
    elif _is_finetuned(population):  # The encoder scales images itself, from between 0 and 1.
        mean, variance = ([0.0], [255.0**2]) if first["shape"] else ([], [])
    elif public:
        mean, variance = moments(public)
    else:
        mean, variance = pooled_moments(
            [(each["count"], *each["moments"]) for each in own.values()]
        )
    return Description(
        kind=first["kind"],
        shape=[len(mean)] if columns else first["shape"],
        classes=first["classes"],
        sizes={client: account["count"] for client, account in own.items()},
        held_out=sum(account["held_out"] for account in own.values()),
        client_tests=any(account["tested"] for account in own.values()),
        has_truth=all(account["has_truth"] for account in own.values()),
        mean=mean,
        deviation=[sqrt(each) if each > 1e-20 else 1.0 for each in variance],
        public_size=len(public) if public else 0,
        public_labelled=bool(public and public.targets),
        public_classes=list(population.public_classes),
        tokenizer=population.tokenizer,
        has_bytes=first["has_bytes"],
        columns=columns,
        encoder=population.encoder,
    )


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
