"""The usual changes of unit, from which the scale of a mapping is guessed."""

import math
import re
from typing import NamedTuple

from fedbeat.targets import unit_ratios

# How far, as a logarithm, a converted median may miss: if the name suits the unit, and if not.
NAMED_TOLERANCE, TOLERANCE, DECIMAL_TOLERANCE = 0.35, 0.06, 0.25
BODY_CELSIUS = 35, 40
AGE, OLDEST_AGE = r"\bage\b", 120
# Between two groups of patients, a typical value is taken to differ by less than these factors:
# as a rule, through growth alone, and at the very most.
SURE_RATIO, GROWTH_RATIO, EXTREME_RATIO = 8.0, 15.0, 80.0


class Conversion(NamedTuple):
    """A change of unit, and a pattern for the names of the columns that it is usual for."""

    scale: float
    shift: float = 0.0
    names: str = "$^"


_ONE_WAY = [
    Conversion(unit_ratios.CHOLESTEROL, names="chol|ldl|hdl"),
    Conversion(unit_ratios.TRIGLYCERIDES, names="trig"),
    Conversion(unit_ratios.CREATININE, names="crea"),
    Conversion(unit_ratios.GLUCOSE, names="gluc|sugar"),
    Conversion(unit_ratios.BILIRUBIN, names="bili"),
    Conversion(unit_ratios.POUNDS_PER_KG, names=r"weight|mass|\bwt\b|\blbs?\b|\bkg\b"),
    Conversion(unit_ratios.CM_PER_INCH, names=r"height|length|waist|\bht\b|\bcm\b"),
    Conversion(10, names="height|length|waist"),
    Conversion(unit_ratios.FEET_PER_METRE, names="height|length|depth|altitude|elevation"),
    Conversion(unit_ratios.KM_PER_MILE, names="dist|speed|mile"),
    Conversion(unit_ratios.MMHG_PER_KPA, names="press|bp|o2"),
    Conversion(1.8, 32, "temp|fever"),
    Conversion(unit_ratios.MONTHS_PER_YEAR, names=r"\bage|month"),
    Conversion(unit_ratios.DAYS_PER_YEAR, names=r"\bage|day"),
    Conversion(unit_ratios.MINUTES_PER_HOUR, names=r"time|duration|\bmin|\bsec"),
]
CONVERSIONS = [*_ONE_WAY, *(Conversion(1 / a, -b / a, names) for a, b, names in _ONE_WAY)]


def usual_conversions(name: str) -> list[Conversion]:
    """Return the changes of unit that are usual for a column of this name."""
    words = name.replace("_", " ")
    return [conversion for conversion in CONVERSIONS if re.search(conversion.names, words)]


def is_age(name: str) -> bool:
    return bool(re.search(AGE, name.replace("_", " ")))


def are_other_ages(age: float, usual_age: float) -> bool:
    """Return whether two typical ages in years are as far apart as children's and adults'."""
    younger, older = sorted((age, usual_age))
    return 2 * younger < older <= OLDEST_AGE


def may_be_other_patients(name: str, value: float, target: float, has_other_ages: bool) -> bool:
    """Return whether two positive typical values that lie apart may still be in one unit.

    A child has 1/2.2 of an adult's weight, and a patient on dialysis ten times the creatinine.
    """
    if is_age(name):
        return max(value, target) <= OLDEST_AGE
    ratio, usual = max(value / target, target / value), usual_conversions(name)
    known = known_conversion(name, value, target)
    if known and known in usual:
        return has_other_ages and ratio < GROWTH_RATIO and not known.shift
    return (has_other_ages or bool(usual)) and ratio < EXTREME_RATIO


def known_conversion(name: str, value: float, target: float) -> Conversion | None:
    """Return a usual change of unit that takes a column's typical value near a positive target."""

    def miss(conversion: Conversion) -> float:
        converted = conversion.scale * value + conversion.shift
        return abs(math.log(converted / target)) if converted > 0 else math.inf

    def is_telling(conversion: Conversion) -> bool:
        """Without a name for it, a small factor or a shift could fit by chance."""
        if conversion.shift:
            return BODY_CELSIUS[0] < min(value, target) < BODY_CELSIUS[1]
        return not 1 / SURE_RATIO < conversion.scale < SURE_RATIO

    named = usual_conversions(name)
    decimal = [Conversion(10.0**power) for power in (-6, -3, -2, -1, 1, 2, 3, 6)]
    for candidates, tolerance in (
        (named, NAMED_TOLERANCE),
        (decimal, DECIMAL_TOLERANCE),
        ([] if named else list(filter(is_telling, CONVERSIONS)), TOLERANCE),
    ):
        if candidates and miss(best := min(candidates, key=miss)) <= tolerance:
            return best
    return None


def typical_of_range(low: float, high: float) -> float:
    """Return a guess at a column's median. A range has more room above that than below it."""
    return math.sqrt(low * high) if low > 0 else 0.4 * high
