"""What a site agrees to, whatever the coordinator asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedbeat.data.description import Description
from fedbeat.data.description.exchange import format_of
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.errors import UserError, require
from fedbeat.federation.private.coverage import require_covered_data, require_covered_site
from fedbeat.federation.private.guard import Guard
from fedbeat.methods.auto import inputs_need_network
from fedbeat.privacy.accountant import Budget
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.data_identity import identify_data
from fedbeat.privacy.ledger import Ledger
from fedbeat.privacy.options import OPT_OUT, Privacy
from fedbeat.runs.run import Run
from fedbeat.sites.keys import Signer
from fedbeat.sites.site_folder import SiteFolder

NO_MASKS = (
    "This run has no secure sums, so the coordinator would read each site's replies. A site that "
    f"agrees to that joins with {OPT_OUT}."
)


class Objection(UserError):
    """A site's refusal of the coordinator's terms. Unlike other errors, its text is sent back."""


def object_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Objection(reason)


@dataclass(frozen=True)
class Consent:
    """A site's limits.

    Args:
        limits: The site's own `--trainer.privacy`.
        keys: The site's folder of keys, if it has one.
        ledger: The file with the ε that all of the site's runs have spent.
        unmasked_run: The id of the only run that may go on without secure sums, as it began.
    """

    limits: Privacy | None
    keys: Path | None
    ledger: Path
    unmasked_run: str | None = None

    def accept_run(self, run_id: str | None, privacy: Privacy | None) -> None:
        """Object if this run's privacy is weaker than the limits. A new run has no id yet."""
        limits = self.limits
        if limits is None:
            return
        if run_id and run_id == self.unmasked_run:
            limits = replace(limits, secure=False)
        lacking = limits.shortfalls(privacy)
        reason = f"This site takes part only with {' '.join(lacking)}, or more."
        if limits.secure and not (privacy and privacy.secure):
            reason = f"{reason} {NO_MASKS}"
        object_unless(not lacking, reason)

    def make_guard(self, privacy: Privacy, sites: Sequence[str], folder: SiteFolder) -> Guard:
        object_unless(
            folder.name in sites and len(set(sites)) == len(sites), "The list of sites is wrong."
        )
        signer = Signer.of(self.keys, sites) if self.keys and privacy.secure else None
        if privacy.secure:
            _require_expected_cohort(set(sites), folder.cohort, signer)
        limits = self.limits
        budget = Budget(limits.epsilon, limits.delta) if limits and limits.epsilon else None
        ledger = Ledger(self.ledger, folder.token)
        shares_noise = limits is None or limits.secure
        terms = PrivacyAgreement(privacy, sites)
        return Guard(folder.name, terms, ledger, folder.path, signer, budget, shares_noise)


def _require_expected_cohort(
    sites: set[str], earlier: set[str] | None, signer: Signer | None
) -> None:
    """Object to other sites than those of the folder's earlier sums, or else of the roster."""
    if earlier:
        object_unless(
            sites == earlier,
            f"This site has given sums together with {', '.join(sorted(earlier))}. Totals over "
            "other sites would show, by their difference, the part of those that left or came. "
            "Bring back the same sites. Or, if all accept what the two runs reveal, give each "
            "site a new --run_dir.",
        )
    elif signer:
        absent = sorted(signer.public_keys.keys() - sites)
        object_unless(
            not absent,
            f"Secure sums hold the whole roster, and this run lacks {', '.join(absent)}. If that "
            "is meant, confirm a roster of just the run's sites.",
        )


def require_affordable(
    guard: Guard,
    data: FederatedData,
    population: Population,
    is_plain_auto: bool,
    allows_exact_bound: bool,
) -> None:
    """Check, before anything is sent, that ε covers this data and fits within the site's limit.

    `is_plain_auto` says that the method is Auto and is given no network.
    """
    require_covered_site(data, population.source)
    require_covered_data(data, population)
    ledger, run = guard.ledger, Run(guard.run_dir)
    ledger.register(identify_data(guard.name, data, population.source))
    releases, _ = ledger.releases()
    has_begun = (run.path / "data.json").exists() and run.has_epsilon
    require(
        releases or not has_begun,
        f"{ledger.path} lacks what the run in {run.path} has spent. Give the --ledger that the "
        "run began with.",
    )
    kind, budget = format_of(population)["kind"], guard.terms.budget
    is_full_batch = is_plain_auto and not inputs_need_network(kind, population.encoder)
    if guard.limit and not ledger.has_room(budget, guard.limit, is_full_batch, allows_exact_bound):
        epsilon = guard.limit.epsilon
        reason = f"With earlier runs on this data, this site would exceed its ε of {epsilon:g}."
        if len(ledger.group_columns()) > 1:
            reason += (
                " They differ from this run in --data.group_column, and a run that does not "
                "protect a group counts once for each of its rows."
            )
        raise Objection(f"{reason} Give the run a smaller --trainer.privacy.epsilon.")


def require_same_partners(guard: Guard, folders: str) -> None:
    """Refuse to repeat stored replies, which have a share of the noise, beside new shares.

    The mean of the two totals would have less noise than either. `folders` is a digest of the ids
    of all sites' folders.
    """
    privacy = guard.terms.privacy
    if privacy.epsilon and privacy.secure and guard.shares_noise:
        object_unless(
            guard.ledger.keep_partners(folders),
            "This site's folder has shared noise with other folders. Give it a new --run_dir.",
        )


def require_same_guarantee(
    site_options: FederatedData, requested: Mapping[str, Any], protects_groups: bool
) -> None:
    """Under ε, object to data options that would weaken the guarantee which the site meant."""
    object_unless(
        not site_options.classes
        or set(map(str, site_options.classes)) == set(requested["classes"] or ()),
        "This site has declared other --data.classes.",
    )
    object_unless(
        site_options.group_column or not protects_groups,
        "The run protects groups. Give this site its --data.group_column too.",
    )


def require_matching_format(description: Description, population: Population) -> None:
    """Under ε, object to a description of other data: a row's bounds would not hold for it."""
    site_format = format_of(population)
    object_unless(
        description.has_epsilon
        and (description.kind, description.target.kind, list(description.classes))
        == (site_format["kind"], site_format["target"], site_format["classes"]),
        "The description is not that of this site's data under differential privacy.",
    )
