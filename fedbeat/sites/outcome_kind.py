"""One kind of outcome for all sites. It is settled before any site names a class or a tag.

A small site may take its few measurements for classes, and would otherwise send them as names.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from fedbeat.data.options import FederatedData
from fedbeat.data.readers.outcomes.events import event_code
from fedbeat.errors import require
from fedbeat.sites.consent import object_unless
from fedbeat.targets.target import TargetKind

KINDS = get_args(TargetKind)
# A column that reads as classes may also be read as one of these, which tell no more of it.
KINDS_OF_LABEL = ("number", "labels")


class SiteOutcome(NamedTuple):
    """What a site's data predicts. `names` are its classes or tags, and never values or times."""

    kind: TargetKind
    names: list[str]


def outcome_terms(data: FederatedData) -> dict[str, Any]:
    """Return what the coordinator's options say of the outcome. None leaves it to the sites."""
    kind = data.target or ("classes" if data.classes else None)
    return {"target": kind, "event_value": data.event_value}


def agree_on_kind(kinds_by_site: Mapping[str, str]) -> str:
    """Return the kind that the sites have found. Classes give way, since few rows show no other."""
    others = set(kinds_by_site.values()) - {"classes"}
    findings = ", ".join(f"{kind} at {site}" for site, kind in kinds_by_site.items())
    require(
        len(others) <= 1 and others <= set(KINDS),
        f"The sites predict different things: {findings}. Give the same --data.target everywhere.",
    )
    return others.pop() if others else "classes"


def with_outcome_terms(options: FederatedData, terms: Mapping[str, Any]) -> FederatedData:
    """Return a site's options with the run's kind and event's code. Object if they differ."""
    kind, event = terms.get("target"), terms.get("event_value")
    is_code = event is None or (kind == "survival" and isinstance(event, int | str))
    object_unless(
        kind in (None, *KINDS) and is_code and str(event).isprintable(),
        "The coordinator's outcome is malformed.",
    )
    object_unless(
        None in (kind, options.target) or kind == options.target,
        f"This site has --data.target {options.target}, and the run has {kind}.",
    )
    object_unless(
        None in (event, options.event_value)
        or event_code(event) == event_code(options.event_value),
        "This site has another --data.event_value than the run. Recode it in a --data.mapping.",
    )
    if kind in (None, "classes"):  # Only the site itself may have measurements read as classes.
        return options
    return replace(
        options, target=kind, event_value=options.event_value if event is None else event
    )


def require_no_disclosure(unprompted: SiteOutcome | None, adopted: SiteOutcome) -> None:
    """Object if the coordinator's way of reading the outcome gives away more than the site's.

    Args:
        unprompted: The outcome as the site's own options read it, or None if they could not.
        adopted: The outcome as it is read under the coordinator's terms.
    """
    if unprompted and unprompted.kind == adopted.kind:
        return
    remedy = f"A site that agrees to that joins with --data.target {adopted.kind}."
    object_unless(
        not unprompted or (unprompted.kind == "classes" and adopted.kind in KINDS_OF_LABEL),
        f"The run reads this site's outcome as {adopted.kind}, unlike the site itself. {remedy}",
    )
    has_numbers = any(name.lstrip("-")[:1].isdigit() for name in adopted.names)
    object_unless(
        not (adopted.kind == "labels" and has_numbers),
        f"The run would have this site name its labels, which may be measurements. {remedy}",
    )
