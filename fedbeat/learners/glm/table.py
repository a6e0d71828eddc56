"""From a finished fit to its table: estimates, errors and intervals in the columns' own units."""

from dataclasses import dataclass

import numpy as np

from fedbeat.learners.glm.design import FEW, Design, Term
from fedbeat.learners.glm.families import Family
from fedbeat.learners.glm.newton import Iterate, find_settled
from fedbeat.listing import format_list
from fedbeat.runs.coefficients import Coefficient, Coefficients


@dataclass(frozen=True)
class Cohort:
    """The rows that are used, and those that are left out.

    Args:
        groups: The number of groups among the used rows, or 0 if no column groups them.
        gaps: The number of gaps in each column.
        rare_rows: How many rows without a gap have too rare a category, in the `rare_columns`.
    """

    rows: int
    groups: int
    rows_with_gaps: int
    gaps: dict[str, int]
    rare_rows: int
    rare_columns: list[str]

    @property
    def gap_notes(self) -> list[str]:
        """A sentence on the rows that gaps have cost, if any."""
        names = sorted(filter(self.gaps.get, self.gaps), key=lambda name: -self.gaps[name])
        if not names:
            return []
        return [
            f"Rows with a gap are left out: {self.rows_with_gaps:,}. Gaps are in "
            f"{format_list(names)}, the most first. To keep those rows, list the columns in "
            "--data.ignore."
        ]

    @property
    def rare_notes(self) -> list[str]:
        """A sentence on the rows that rare categories have cost, if any."""
        if not self.rare_rows:
            return []
        return [
            f"Rows with a category that {FEW} hold are left out: {self.rare_rows:,}. Only "
            "predictions count it as another one. To keep those rows, merge the rare categories of "
            f"{format_list(self.rare_columns)} with like ones."
        ]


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
    terms = [term.name for term in design.terms_for(family.has_intercept)]
    names = [prefix + name for prefix in family.prefixes for name in terms]
    collinear = [name for name in terms if family.prefixes[0] + name not in fitted]
    separated = [name for name in fitted if name not in sound]
    robust = f"Errors are cluster-robust over {cohort.groups:,} groups, {family.correction}."
    return Coefficients(
        f"{family.title}, on {cohort.rows:,} rows.",
        family.ratio,
        [Coefficient(name, *sound.get(name, ())) for name in names],
        [prefix + terms[0] for prefix in family.prefixes if family.has_intercept],
        design.notes + cohort.gap_notes + ([robust] if cohort.groups else []),
        _describe_unsound(collinear, separated) + cohort.rare_notes,
    )


def _describe_unsound(collinear: list[str], separated: list[str]) -> list[str]:
    collinearity = (
        f"Collinear, and so left out: {format_list(collinear)}. Each is constant, or follows "
        "from earlier terms, which then hold its effect."
    )
    separation = (
        f"Separation, and so no estimate: {format_list(separated)}. These terms settle the "
        "outcome of some rows, or so nearly that the fit found no maximum. Merge such categories, "
        "or list the column in --data.ignore."
    )
    return ([collinearity] if collinear else []) + ([separation] if separated else [])
