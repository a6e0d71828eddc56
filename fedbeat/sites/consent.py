"""What a site agrees to, whatever the coordinator asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedbeat.data.description import Description
from fedbeat.data.description.accounts import format_of
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.data.sides import content_hashes, key_hashes
from fedbeat.data.source import Source
from fedbeat.errors import UserError
from fedbeat.federation.privacy.budget import Budget
from fedbeat.federation.privacy.coverage import require_covered_data, require_covered_site
from fedbeat.federation.privacy.guard import FOLDER, LEDGER, Guard
from fedbeat.federation.privacy.ledger import Ledger
from fedbeat.federation.privacy.options import Privacy
from fedbeat.federation.privacy.terms import Terms
from fedbeat.seeding import derive
from fedbeat.sites.keys import Signer
from fedbeat.sites.site_folder import SiteFolder


class Objection(UserError):
    """A site's refusal of the coordinator's terms. Unlike other errors, it is sent there."""


def object_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Objection(reason)


@dataclass(frozen=True)
class Consent:
    """A site's limits.

    Args:
        limits: Its own `--trainer.privacy`.
        keys: Its folder of keys, if it has one.
        ledger: The file with what all of its runs have spent.
    """

    limits: Privacy | None
    keys: Path | None
    ledger: Path

    def privacy_of(self, asked: Mapping[str, Any] | None) -> Privacy | None:
        """The run's options, if they keep to the limits."""
        privacy = Privacy.of(asked)
        lacking = self.limits.shortfalls(privacy) if self.limits else []
        object_unless(not lacking, f"This site takes part only with {' '.join(lacking)}, or more.")
        return privacy

    def guard(self, privacy: Privacy, sites: Sequence[str], folder: SiteFolder) -> Guard:
        object_unless(
            folder.name in sites and len(set(sites)) == len(sites), "The list of sites is wrong."
        )
        signer = Signer.of(self.keys, sites) if self.keys and privacy.secure else None
        path = self.ledger if privacy.epsilon else folder.path / FOLDER / LEDGER
        limits = self.limits
        limit = Budget(limits.epsilon, limits.delta) if limits and limits.epsilon else None
        ledger = Ledger(path, folder.token)
        shares_noise = limits is None or limits.secure
        terms = Terms(privacy, sites)
        return Guard(folder.name, terms, ledger, folder.path, signer, limit, shares_noise)


def require_affordable(guard: Guard, data: FederatedData, population: Population) -> None:
    """Before the first release: ε must cover this data, and the limit have room for the run."""
    require_covered_site(data, population.source)
    require_covered_data(data, population)
    source = str(Path(str(data.source)).expanduser().resolve())
    guard.ledger.register(source, _marks(guard.name, data, population.source))
    if limit := guard.limit:
        whole = guard.terms.budget.noise_for(1.0), 1.0
        object_unless(
            limit.share_of([*guard.ledger.releases()[1], whole]) <= 1,
            f"With earlier runs on this data, this site would exceed its ε of {limit.epsilon:g}.",
        )


def require_own_terms(own: FederatedData, asked: Mapping[str, Any], protects_groups: bool) -> None:
    """Under ε, the coordinator's options for the data must not weaken what the site meant."""
    object_unless(
        not own.classes or set(map(str, own.classes)) == set(asked["classes"] or ()),
        "This site has declared other --data.classes.",
    )
    object_unless(
        own.group_column or not protects_groups,
        "The run protects groups. Give this site its --data.group_column too.",
    )


def require_own_format(description: Description, population: Population) -> None:
    """Under ε, the bounds on a row's part hold only for a description of this kind of data."""
    own = format_of(population)
    object_unless(
        description.has_epsilon
        and (description.kind, list(description.classes)) == (own["kind"], own["classes"]),
        "The description is not that of this site's data under differential privacy.",
    )


def _marks(site: str, data: FederatedData, source: Source) -> np.ndarray:
    """What a row is known again by: its features, and at a site of this name its group or id."""
    keys = key_hashes(source, data.group_column) ^ np.uint64(derive(site))
    return np.concatenate([content_hashes(source), keys])
