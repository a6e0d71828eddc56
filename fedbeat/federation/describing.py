"""The exchange that opens a run: clients describe their data, and the server adds it up."""

from collections.abc import Mapping
from math import sqrt

from fedbeat.data.description import Description, moments, pooled_moments
from fedbeat.data.population import Population
from fedbeat.errors import require
from fedbeat.federation.message import Message


def describe_own(population: Population, client: str) -> Message:
    """A client's account. With public data to take the scaling from, it gives no statistics."""
    holdings = population.clients[client]
    mean, variance = ([], []) if population.public else moments(holdings.train)
    return Message(
        scalars={
            "kind": holdings.train.inputs.kind,
            "shape": list(holdings.train.inputs.shape),
            "classes": list(population.classes),
            "count": len(holdings.train),
            "held_out": len(holdings.holdout),
            "tested": len(holdings.test),
            "has_truth": population.truth is not None,
            "mean": mean,
            "variance": variance,
        }
    )


def agree(accounts: Mapping[str, Message], population: Population) -> Description:
    """Put the accounts together. Of the population, only the public parts are read."""
    own = {client: message.scalars for client, message in accounts.items()}
    reference, first = next(iter(own.items()))
    for client, account in own.items():
        for key in ("kind", "shape", "classes"):
            require(
                account[key] == first[key],
                f"Client {client} has the {key} {account[key]}, but client {reference} has "
                f"{first[key]}. All clients must agree on it.",
            )
    public = population.public
    parts = [(each["count"], each["mean"], each["variance"]) for each in own.values()]
    mean, variance = moments(public) if public else pooled_moments(parts)
    return Description(
        kind=first["kind"],
        shape=first["shape"],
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
    )
