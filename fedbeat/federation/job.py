"""A run with its data loaded and its stages laid out, before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbeat.blueprint import Blueprint, Buildable
from fedbeat.data.description import Description
from fedbeat.data.description.accounts import describe
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.federation.stage import Method, Stage
from fedbeat.results.run import FORMAT_VERSION
from fedbeat.settings import plain


@dataclass(frozen=True)
class Job:
    seed: int
    config: dict[str, Any]
    population: Population
    description: Description
    stages: Sequence[Stage[Any]]

    @classmethod
    def prepare(
        cls,
        method: Method,
        data: FederatedData,
        network: Buildable | None,
        seed: int,
        trainer: dict[str, Any],
        population: Population,
        description: Description | None = None,
        init_from: str | Path | None = None,
    ) -> "Job":
        """`trainer` holds the trainer's options that the config records."""
        blueprint = None if network is None else Blueprint.of(network).with_defaults()
        method = method.in_edition(data.rules)
        config = config_of(method, data, blueprint, seed, trainer, init_from)
        description = method.reading(description or describe(population), blueprint)
        population = population.as_described(description)
        stages = (method.for_update() if init_from else method).stages(description, blueprint)
        return cls(seed, config, population, description, stages)

    def facts(self) -> dict[str, Any]:
        """The content of `data.json`."""
        return {
            "role": "simulation",
            "fingerprint": self.population.fingerprint,
            "description": plain(self.description),
            **self.population.profile(),
        }


def config_of(
    method: Method,
    data: FederatedData,
    network: Blueprint | None,
    seed: int,
    trainer: dict[str, Any],
    init_from: str | Path | None = None,
) -> dict[str, Any]:
    """The content of `config.yaml`. The network comes with its defaults filled in."""
    options = plain({"method": method, "network": network, "data": data, "trainer": trainer})
    earlier = {"init_from": str(init_from)} if init_from else {}
    return {"format_version": FORMAT_VERSION, "seed_everything": seed, **earlier, **options}
