"""From a finished fit to its table: estimates, errors and intervals in the columns' own units."""

from dataclasses import dataclass

import numpy as np

from fedbeat.data.source import format_list
from fedbeat.learners.glm.design import Design, Term
from fedbeat.learners.glm.families import Family
from fedbeat.learners.glm.newton import Iterate, find_settled
from fedbeat.runs.coefficients import Coefficient, Coefficients


@dataclass(frozen=True)
class Cohort:
    """The numbers of rows that are used and left out, of groups (or 0), and of gaps by column."""

    rows: int
    left_out: int
    groups: int
    gaps: dict[str, int]

    @property
    def gap_advice(self) -> str:
        """A sentence on the columns with the most gaps, or nothing without gaps."""
        names = sorted(filter(self.gaps.get, self.gaps), key=lambda name: -self.gaps[name])
        return (
            f"Gaps are in {format_list(names, len(names))}, the most first. To keep those rows, "
            "list the columns in --data.ignore."
        ) * bool(names)


def tabulate(
    family: Family,
    design: Design,
    kept: list[Term],
    cohort: Cohort,
    before: Iterate,
    last: Iterate,
    products: np.ndarray,
) -> Coefficients:
    """Return the table of a fit that has ended with a step from `before` to `last`.

    Args:
        kept: The design's terms that were fitted. The others are collinear.
        products: The sum of the outer products of the groups' scores, [K, K].
    """
    to_units = np.diag([1 / term.spread for term in kept])
    if family.has_intercept:
        to_units[0] -= [term.centre / term.spread for term in kept]
    contrasts = family.spread * np.kron(np.eye(len(family.prefixes)), to_units)
    estimates = contrasts @ last.coefficients
    estimates[0] += family.centre

    root = last.inverse_root()
    if cohort.groups:
        influence, freedom = contrasts @ root @ root.T, cohort.groups - 1
        factor = family.cluster_factor(cohort.rows, cohort.groups, len(root))
        variances = factor * np.abs((influence @ products * influence).sum(1))
    else:
        freedom = cohort.rows - len(root)
        dispersion = family.dispersion(float(last.sums.log_likelihood), freedom)
        variances = dispersion * np.square(contrasts @ root).sum(1)
    errors = np.sqrt(variances)
    margins = family.quantile(freedom) * errors
    numbers = np.c_[estimates, errors, estimates - margins, estimates + margins].tolist()

    fitted = [prefix + term.name for prefix in family.prefixes for term in kept]
    is_settled = find_settled(before, last, contrasts)
    sound = {name: numbers[at] for at, name in enumerate(fitted) if is_settled[at]}
    terms = [term.name for term in design.terms[not family.has_intercept :]]
    names = [prefix + name for prefix in family.prefixes for name in terms]
    collinear = [name for name in terms if family.prefixes[0] + name not in fitted]
    separated = [name for name in fitted if name not in sound]
    return Coefficients(
        f"{family.title}, on {cohort.rows:,} rows.",
        family.ratio,
        [Coefficient(name, *sound.get(name, ())) for name in names],
        [prefix + terms[0] for prefix in family.prefixes if family.has_intercept],
        design.notes + _describe_rows(family, cohort),
        _describe_unsound(collinear, separated),
    )


def _describe_rows(family: Family, cohort: Cohort) -> list[str]:
    gaps = f"Rows with a gap are left out: {cohort.left_out:,}. {cohort.gap_advice}"
    groups = f"Errors are cluster-robust over {cohort.groups:,} groups, {family.correction}."
    return [gaps] * bool(cohort.left_out) + [groups] * bool(cohort.groups)


def _describe_unsound(collinear: list[str], separated: list[str]) -> list[str]:
    return [
        f"{cause}: {format_list(names, len(names))}. {meaning}"
        for cause, names, meaning in (
            (
                "Collinear, and so left out",
                collinear,
                "Each is constant, or follows from earlier terms, which then hold its effect.",
            ),
            (
                "Separation, and so no estimate",
                separated,
                "These terms settle the outcome of some rows, or so nearly that the fit found no "
                "maximum. Merge such categories, or list the column in --data.ignore.",
            ),
        )
        if names
    ]
