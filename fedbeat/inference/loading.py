"""A finished run's own data, loaded again where it lies."""

from dataclasses import replace

from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.population import Population
from fedbeat.data.readers.dispatch import is_at_hand
from fedbeat.data.verdicts.history import History
from fedbeat.errors import require
from fedbeat.inference.trained import Trained
from fedbeat.runs.run import Run


def moved_data(run: Run, source: str | None) -> FederatedData:
    """The run's options for its data, which may now be at another `source`."""
    data = FederatedData.from_plain(run.config["data"])
    return replace(data, source=source or data.source)


def own_data(trained: Trained, data: FederatedData | None = None) -> Population:
    """All clients' in a simulation, and one site's own at that site."""
    data = data or FederatedData.from_plain(trained.run.config["data"])
    require(
        is_at_hand(data.source) or str(data.source).startswith("<"),  # `load` explains that one.
        f"The run's data is not at {data.source}. Say where it is now with --data.source.",
    )
    seed, site = trained.run.summary["seed"], trained.run.data.get("site")
    population = load(data, seed, site, history=History(trained.run, is_resumed=True))
    population = population.as_described(trained.description)
    require(
        set(population.clients) <= set(trained.clients) or not trained.is_personal,
        f"{population.source.name} has other clients than those of {trained.run.path}, whose "
        "models are each one client's own.",
    )
    return population


def is_unchanged(trained: Trained, population: Population) -> bool:
    return population.fingerprint["data.source"] == trained.run.data["fingerprint"]["data.source"]
