"""One list of classes or tags for all sites. A class of only one site is taken for a mistake."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from fedbeat.data.source import natural_order
from fedbeat.data.study.codes import INTEGER, guess_spellings
from fedbeat.data.study.mapping import ColumnMapping
from fedbeat.data.study.mapping_file import format_column
from fedbeat.errors import require
from fedbeat.listing import format_list
from fedbeat.notices import Serious

log = logging.getLogger(__name__)

REMEDY = (
    "Recode the labels by --data.mapping at that site, or give the coordinator the list of classes "
    "as --data.classes."
)


def agree_on_classes(
    classes_by_site: Mapping[str, Sequence[str]],
    declared: Sequence[int | str] | None,
    label: str = "label",
) -> list[str]:
    """Return the run's classes. `declared` is `--data.classes`, as names or positions."""
    site_counts = Counter(name for classes in classes_by_site.values() for name in set(classes))
    first = list(next(iter(classes_by_site.values())))
    are_identical = all(list(classes) == first for classes in classes_by_site.values())
    union = first if are_identical else sorted(site_counts, key=natural_order)
    if declared:
        unknown = [key for key in declared if key not in union and key not in range(len(union))]
        require(not unknown, f"No site has the classes {unknown}.")
        return list(dict.fromkeys(union[key] if isinstance(key, int) else key for key in declared))
    findings = []
    for site, classes in classes_by_site.items():
        if exclusive := [repr(name) for name in classes if site_counts[name] == 1]:
            findings.append(f"only site {site} has {format_list(exclusive)}")
    require(
        are_identical or not findings,
        f"The sites disagree on the classes: {'; '.join(findings)}. {REMEDY}"
        + _suggest_spellings(site_counts, label),
    )
    require(len(union) > 1, f"A classifier needs two classes, and the sites have only {union}.")
    _warn_if_no_common_class(site_counts, len(classes_by_site))
    return union


def classes_from_counts(
    site_counts: Mapping[str, int], num_sites: int, label: str = "label"
) -> list[str]:
    """Return the run's classes from how many sites have each, which is all that a sum tells."""
    exclusive = [repr(name) for name, count in site_counts.items() if count == 1]
    require(
        not exclusive,
        f"Only one site has {format_list(exclusive)}. {REMEDY}"
        + _suggest_spellings(site_counts, label),
    )
    names = list(site_counts)
    require(len(names) > 1, f"A classifier needs two classes, and there is only {names}.")
    _warn_if_no_common_class(site_counts, num_sites)
    return sorted(names, key=natural_order)


def unite_tags(site_counts: Mapping[str, int]) -> list[str]:
    """Return all sites' tags. One site alone may have a rare tag, but not another spelling."""
    exclusive = [repr(name) for name, count in site_counts.items() if count == 1]
    finding = f"Only one site has the labels {format_list(exclusive)}."
    spellings = Counter(name.casefold() for name in site_counts)
    variants = [repr(name) for name in site_counts if spellings[name.casefold()] > 1]
    require(
        not set(variants) & set(exclusive),
        f"The sites spell labels differently: {format_list(variants)}. {REMEDY}",
    )
    if exclusive and max(site_counts.values()) > 1:
        log.warning("%s If the others call them otherwise, recode them.", finding)
    return sorted(site_counts, key=natural_order)


def _warn_if_no_common_class(site_counts: Mapping[str, int], num_sites: int) -> None:
    """Name classes that may be the same ones in other words, each at several sites."""
    if max(site_counts.values()) < num_sites:
        names = sorted(site_counts, key=natural_order)
        counts = [f"{name!r} at {site_counts[name]}" for name in names]
        log.warning(
            Serious(
                "No class occurs at all %d sites: %s. If some mean the same, the model will be "
                "wrong. Recode them by --data.mapping at those sites."
            ),
            num_sites,
            format_list(counts),
        )


def _suggest_spellings(site_counts: Mapping[str, int], label: str) -> str:
    """Return a mapping for the classes that only one site has, if they seem to be other ones."""
    names = sorted(site_counts, key=lambda name: (-site_counts[name], natural_order(name)))
    exclusive = [name for name in names if site_counts[name] == 1]
    # Of two sites, each has classes of its own. They are told apart by how they are written.
    for is_odd in (
        lambda _: True,
        INTEGER.fullmatch,
        str.islower,
        str.isupper,
        lambda name: len(name) == 1,
    ):
        own = list(filter(is_odd, exclusive))
        if values := guess_spellings(own, [name for name in names if name not in own]):
            line = format_column(label, ColumnMapping(values=values))
            shown = format_list(values, repr)
            return f"\n\n# Where the file has {shown}:\ncolumns:\n  {line}"
    return ""
