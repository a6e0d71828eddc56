"""Who can learn what about a site's data, in plain words, for its record and its report."""

import math
from collections.abc import Mapping
from typing import Any

from fedbeat.privacy.options import TWO_SITES, Privacy

SMALL_COUNTS = (
    "A category or word that fewer than ten rows or groups hold, over all sites, is not named. But "
    "a guessed name can be tested, and a rare number shows to within 3% or better. "
    "That holds for an outcome too, and a time to an event shows to two digits. So a small whole "
    "number shows exactly."
)
RARE_NAMES = "In this run, even a category or value that a single row holds may have been sent."
CHANGING_COHORT = (
    "In this run, a total may have left some clients out, and two totals that differ by one "
    "client can give that one's part away."
)


def who_learns_what(
    privacy: Privacy | None, sites: int | None, description: Mapping[str, Any]
) -> list[str]:
    """Return one paragraph for each party and layer.

    `sites` is None, and the run's plain `description` is empty, if they are not known yet.
    """
    privacy = privacy or Privacy()
    everyone = f"all {sites} sites" if sites else "all sites"
    has_fixed_cohort = description.get("has_fixed_cohort", True)
    if privacy.secure and not has_fixed_cohort:
        coordinator = (
            "The coordinator learns the model and totals over several sites, since sums are "
            "secure. It also learns each site's name, and the names and types of the columns. "
            f"{CHANGING_COHORT}"
        )
    elif privacy.secure:
        coordinator = (
            f"The coordinator learns the model and totals over {everyone}, but no single site's "
            "part, since sums are secure. It also learns each site's name, and the names and types "
            "of the columns. That holds if it follows the protocol"
        )
        helpers = privacy.colluding if sites is None else min(privacy.colluding, sites - 2)
        coordinator += f", even with the help of {helpers} of the sites." if helpers else "."
        coordinator += " What only one site has shows in a total, but not whose it is."
    elif privacy.epsilon:
        coordinator = (
            "The coordinator reads each site's replies one by one, with their noise, since sums "
            "are not secure. It also learns the names and types of the columns."
        )
    else:
        coordinator = (
            "The coordinator reads each site's replies one by one, since sums are not secure: its "
            "number of rows, its counts of labels and values, and its weights or gradients."
        )
    summed = "all sites" if has_fixed_cohort else "the sites that replied"
    others = f"Every site learns the model, the other sites' names, and totals over {summed}."
    if not (privacy.secure or privacy.epsilon):
        others += " It also learns each site's number of rows."
    paragraphs = [coordinator, others] if sites != 1 else [coordinator]
    if sites == 2 or sites is None:
        paragraphs.append(TWO_SITES)
    if privacy.epsilon:
        paragraphs.append(
            "All that is computed from rows has noise, for differential privacy with "
            f"ε = {privacy.epsilon:g} and δ = {privacy.delta:g}. So one row or group can make any "
            f"outcome up to about {math.exp(privacy.epsilon):.3g} times as likely, plus δ. The "
            "larger that factor, the less it protects."
        )
    else:
        rare = SMALL_COUNTS if description.get("hides_rare_names", True) else RARE_NAMES
        paragraphs.append(
            "Totals and the model can still reveal single rows, since there is no differential "
            f"privacy. {rare}"
        )
    if study := description.get("rules", {}).get("study"):
        paragraphs.append(describe_study(study, bool(privacy.epsilon)))
    return paragraphs


def describe_study(study: Mapping[str, Any], has_epsilon: bool) -> str:
    """Say what a declared schema, given as its file's content, makes known."""
    text = "The study's schema is public: all parties know its classes, categories and ranges."
    if study.get("inferred"):
        text += " It was inferred from data"
        text += ", and a person has declared it public." if study.get("public") else "."
    if has_epsilon:
        text += " ε does not cover the schema, nor what it shows of any data that it came from."
    return text
