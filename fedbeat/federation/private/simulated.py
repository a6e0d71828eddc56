"""A simulation's clients in a private run. They use the code of real sites, but sign nothing."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from fedbeat.data.description import Description
from fedbeat.data.description.exchange import describe_shared, format_of
from fedbeat.data.population import Population
from fedbeat.data.study.schema_file import read_schema
from fedbeat.federation.private.describing import DescriptionResponder, describe_privately
from fedbeat.federation.private.guard import FOLDER, LEDGER, Guard
from fedbeat.federation.private.sums import Sums
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.ledger import Ledger
from fedbeat.seeding import derive_seed


def run_key(config: Mapping[str, Any], population: Population) -> str:
    """Return a key that sets this run's ledger entries apart from other starts in its folder."""
    parts = [config[key] for key in ("seed_everything", "method", "network")]
    parts += [config["trainer"]["privacy"], population.fingerprint["data.source"]]
    return f"{derive_seed(json.dumps(parts, sort_keys=True)):x}"


def create_guards(terms: PrivacyAgreement, run_dir: Path, run: str) -> Callable[[str], Guard]:
    """Return a function that gives each client's guard. All of them share one ledger file."""

    @cache
    def guard_of(name: str) -> Guard:
        return Guard(name, terms, Ledger(run_dir / FOLDER / LEDGER, f"{run} {name}"), run_dir)

    return guard_of


def describe_simulation(
    population: Population, terms: PrivacyAgreement, run_dir: Path, run: str
) -> Description:
    """Describe the data as the coordinator of a private run would, from totals alone."""
    guard_of = create_guards(terms, run_dir, run)
    sums = Sums(terms, DescriptionResponder(guard_of, population.classes, population))
    formats = dict.fromkeys(population.clients, format_of(population))
    study = read_schema(population.rules.study)
    description = describe_privately(sums, formats, describe_shared(population), study)
    return replace(description, has_truth=population.truth is not None)
